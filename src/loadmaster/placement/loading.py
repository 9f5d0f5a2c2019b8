"""One rank's model, ready to train."""

from collections.abc import Callable
from typing import Any

import torch

from loadmaster.errors import InputError, listing
from loadmaster.job import Job
from loadmaster.models.dequantization import dequantizing
from loadmaster.models.lora import add_lora, cast_trainable
from loadmaster.models.precision import Precision
from loadmaster.models.quantization import keep_trainable_format, kept_quantization, nf4_config
from loadmaster.models.source import open_source
from loadmaster.placement.splitting import DeviceMap, load_split


def load_for_training(
    name: str,
    job: Job,
    precision: Precision,
    device: torch.device | DeviceMap,
    tell: Callable[[str], None],
    media: bool = False,
) -> Any:
    source = open_source(name, job.trust_remote_code)
    quantize = job.method == "qlora" and not kept_quantization(source)
    torch.manual_seed(job.seed)  # Weights that the checkpoint lacks are drawn alike on every rank.
    with dequantizing(source) as options:
        model, loading = load_split(
            source.auto_class(media),
            name,
            {"": device} if isinstance(device, torch.device) else device,
            dtype=precision.trainable if job.method == "full" else precision.compute,
            trust_remote_code=job.trust_remote_code,
            output_loading_info=True,
            **({"quantization_config": nf4_config(precision.compute)} if quantize else {}),
            **options,
        )
    if missing := sorted(loading["missing_keys"]):
        tell(f"the checkpoint lacks {len(missing)} weights, which start at random: {listing(missing, 4)}.")
    if getattr(model, "is_loaded_in_4bit", False):
        keep_trainable_format(model)
    if job.method != "full":
        torch.manual_seed(job.seed)
        model = _continue_adapter(model, job) if job.adapter else add_lora(model, job)
        cast_trainable(model, precision.trainable)
    return model.train()


def _continue_adapter(model: Any, job: Job) -> Any:
    mismatch = f"--adapter {job.adapter} does not fit {model.name_or_path}"
    fix = "give the model that the adapter was trained on."
    wrapped = add_lora(model, job)
    try:
        # Without torch_device, every rank would read the adapter onto the first GPU.
        loaded = wrapped.load_adapter(job.adapter, "default", is_trainable=True, torch_device="cpu")
    except torch.OutOfMemoryError:
        raise
    except (ValueError, RuntimeError) as error:
        raise InputError(f"{mismatch}: {' '.join(str(error).split())[:300]}", fix) from None
    if strays := [*loaded.missing_keys, *loaded.unexpected_keys]:
        raise InputError(f"{mismatch}: {len(strays)} tensors have no partner, such as {strays[0]}.", fix)
    return wrapped
