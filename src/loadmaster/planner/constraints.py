"""Which layouts a job rules out, whatever the machine."""

from loadmaster.config.job import Job
from loadmaster.config.plan import Loop
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.models.quantization import kept_quantization


def layout_constraints(source: ModelSource, job: Job, loop: Loop, media: bool) -> dict[str, str]:
    """The reason for each, and for "offload"."""
    stored = kept_quantization(source)
    with_optimizer = f"{loop.engine} cannot do that with --optimizer {job.optimizer}"
    sharding = ("zero2", "zero3")
    rules = [
        (("pipeline",), loop.stock, "a stock loop cannot train with a pipeline"),
        (("pipeline",), media, "a pipeline takes text only"),
        (sharding, loop.engine == "fsdp" and job.optimizer in {"adamw-8bit", "paged-adamw"}, with_optimizer),
        (sharding, not loop.stock and job.optimizer == "adafactor", "adafactor needs whole matrices"),
        (
            (*sharding, "pipeline"),
            not loop.stock and stored and not stored.get("load_in_4bit"),
            "of quantized weights, only FP8, MXFP4 and the 4-bit ones of bitsandbytes can be loaded in parts",
        ),
        # It would put its own Adam in their place.
        (("offload",), loop.engine == "deepspeed" and job.optimizer in {"adamw-8bit", "adafactor"}, with_optimizer),
    ]
    return {name: reason for names, applies, reason in reversed(rules) if applies for name in names}
