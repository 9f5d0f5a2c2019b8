"""Checking the arguments of `load`: each is honoured or refused, before any weights are downloaded."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import torch
from accelerate.utils import convert_file_size_to_int

from loadmaster.config.errors import InputError, excerpt, listing, suggestion
from loadmaster.config.job import Job
from loadmaster.config.parallelism import Parallelism
from loadmaster.config.plan import Loop, Overrides
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.hardware.selection import Hardware
from loadmaster.integration.launcher import Launcher
from loadmaster.models.skeleton import build_on_meta

HARDWARE_OPTIONS = ("devices", "reserve")
OVERRIDE_OPTIONS = ("micro_batch", "recompute", "layout")
UNEVEN_STRATEGIES = ("balanced_low_0", "sequential")
_EVEN_STRATEGIES = ("auto", "balanced")
_OWN = (*HARDWARE_OPTIONS, *OVERRIDE_OPTIONS, "chunked_loss", "upcast", "device_map", "max_memory", "torch_dtype")

# The arguments of from_pretrained that it honours itself. The first say where to find the config too.
HUB_ARGUMENTS = frozenset({
    "cache_dir", "code_revision", "force_download", "gguf_file", "local_files_only", "proxies", "revision",
    "subfolder", "token",
})  # fmt: skip
FORWARDED_ARGUMENTS = HUB_ARGUMENTS | {
    "adapter_kwargs", "adapter_name", "allow_all_kernels", "attn_implementation", "config", "disable_mmap", "dtype",
    "experts_implementation", "fusion_config", "generation_config", "ignore_mismatched_sizes", "kernel_config",
    "kernels_mode", "key_mapping", "low_cpu_mem_usage", "output_loading_info", "quantization_config", "tqdm_class",
    "trust_remote_code", "use_kernels", "use_safetensors", "variant", "weights_only",
}  # fmt: skip

_OFFLOAD_FIX = "load says what would fit on the GPUs, and FSDP or ZeRO-3 can offload in training."
# Names, the cause and the fix. None and False ask for nothing, and pass.
_REFUSALS = (
    (
        ("num_labels", "id2label", "label2id", "problem_type"),
        "asks for a classification head, but load serves only models that write text",
        "load it with AutoModelForSequenceClassification.from_pretrained, and call loadmaster.mend(model).",
    ),
    (
        ("offload_folder", "offload_buffers", "offload_state_dict"),
        "is for offloading weights to the CPU or the disk, which works only for inference",
        f"leave it out: {_OFFLOAD_FIX}",
    ),
    (
        ("tp_plan", "tp_size", "device_mesh", "distributed_config"),
        "has transformers distribute the model, but load places it itself",
        "leave it out, or call from_pretrained.",
    ),
    (("state_dict",), "replaces the weights that load is to read", "call model.load_state_dict after load."),
    (
        ("load_in_4bit", "load_in_8bit"),
        "is a field of the quantization config",
        "pass it in quantization_config=BitsAndBytesConfig(...), or use Job(method='qlora').",
    ),
    (("from_tf", "from_flax"), "reads a format that transformers 5 has dropped", "convert the model to safetensors."),
    (("mirror",), "has no effect in transformers 5", "set HF_ENDPOINT."),
)
REFUSED_ARGUMENTS = {name: (cause, fix) for names, cause, fix in _REFUSALS for name in names}

WrittenMap = dict[str, torch.device]


def drop_or_refuse(options: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse the arguments that `load` never serves, and return the others."""
    for name in sorted(({field.name for field in fields(Job)} - {"trust_remote_code"}) & options.keys()):
        raise InputError(f"{name} is a field of the job.", f"pass loadmaster.Job({name}=...) after the model.")
    for name, (cause, fix) in REFUSED_ARGUMENTS.items():
        if (value := options.get(name)) is not None and value is not False:
            raise InputError(f"{name}={excerpt(value)} {cause}.", fix)
    if options.get("kernel_config") is not None and options.get("use_kernels") is False:
        raise InputError(
            "kernel_config chooses hub kernels, but use_kernels=False turns them off.", "give one of them."
        )
    return {name: value for name, value in options.items() if name not in REFUSED_ARGUMENTS}


def check_model_arguments(source: ModelSource, arguments: Mapping[str, Any]) -> None:
    """Refuse what is left for the model's constructor, unless that takes it."""
    for name, value in arguments.items():
        try:
            build_on_meta(source, torch.float32, media=True, **{name: value})
        except InputError:
            build_on_meta(source, torch.float32, media=True)  # If the fault is the config's, this raises it.
            raise _unknown_argument(name, source) from None


def _unknown_argument(name: str, source: ModelSource) -> InputError:
    if name in {field.name for group in (Hardware, Overrides, Loop) for field in fields(group)}:
        return InputError(
            f"{name} is an option of `loadmaster plan`, but with load the script and its launcher decide that.",
            f"leave it out. load takes {listing((*HARDWARE_OPTIONS, *OVERRIDE_OPTIONS))}.",
        )
    if name in vars(source.config):
        return InputError(f"{name} cannot override a config object.", f"set config.{name} before load.")
    return InputError(
        f"{name} is no argument of load or from_pretrained, and no field of a {source.config.model_type} config."
        + suggestion(name, [*_OWN, *sorted(FORWARDED_ARGUMENTS), *vars(source.config)]),
        "correct it, or leave it out.",
    )


def read_max_memory(max_memory: Any) -> dict[int | str, int]:
    """Convert from_pretrained's `max_memory` to bytes."""
    fix = "give sizes by CUDA's numbers, as in max_memory={0: '20GiB', 1: '20GiB'}."
    if not isinstance(max_memory or {}, Mapping):
        raise InputError(f"max_memory cannot be {excerpt(max_memory)}.", fix)
    limits = {}
    for key, value in (max_memory or {}).items():
        if not isinstance(key, int) and key not in {"cpu", "disk"}:
            raise InputError(f"max_memory names the device {key!r}.", fix)
        try:
            limits[key] = convert_file_size_to_int(int(value) if isinstance(value, float) else value)
        except (ValueError, AttributeError):
            raise InputError(f"max_memory gives {key!r} the size {excerpt(value)}.", fix) from None
    return limits


def read_device_map(value: Any, launcher: Launcher) -> tuple[str | None, WrittenMap | None]:
    """Parse from_pretrained's `device_map` into a strategy's name or a written map."""
    if value is None:
        return None, None
    if isinstance(value, str) and value in (*_EVEN_STRATEGIES, *UNEVEN_STRATEGIES):
        if value in UNEVEN_STRATEGIES and (launcher.local_rank is not None or launcher.engine):
            raise InputError(
                f"device_map={value!r} spreads one process's model unevenly, "
                f"but under {launcher.engine or 'a launcher'} every rank trains on its own GPU.",
                "leave it out, and keep room on a GPU with reserve='0:4GiB'; or start the script with plain python.",
            )
        return value, None
    entries = value if isinstance(value, Mapping) and value else {"": value}
    written = {name: _device(each, launcher) for name, each in entries.items()}
    devices = set(written.values())
    if len(devices) > 1 and torch.device("cpu") in devices:
        raise _offloading("the CPU")
    if launcher.engine == "deepspeed" and launcher.shards_weights:
        raise InputError(
            f"device_map={excerpt(value)} places weights that ZeRO-3 shards as they load.", "leave it out."
        )
    if launcher.engine and len(devices) > 1:
        raise InputError(
            f"device_map names {listing(sorted(map(str, devices)))}, but under {launcher.engine} a rank has one GPU.",
            "leave it out.",
        )
    return None, written


def _device(value: Any, launcher: Launcher) -> torch.device:
    if value in ("disk", "meta", torch.device("meta")):
        raise _offloading("the disk" if value == "disk" else "the meta device")
    try:
        device = torch.device("cuda", value) if isinstance(value, int) else torch.device(value)
    except (RuntimeError, TypeError):
        raise InputError(
            f"device_map cannot be {excerpt(value)}.",
            f"give one of {listing((*_EVEN_STRATEGIES, *UNEVEN_STRATEGIES))}, a device, or a dict of devices.",
        ) from None
    if device.type == "cuda" and device.index is None:  # The rank's own, as from_pretrained has it.
        return torch.device("cuda", (launcher.local_rank or 0) % max(torch.cuda.device_count(), 1))
    return device


def _offloading(place: str) -> InputError:
    return InputError(
        f"device_map puts weights on {place}, where they cannot be trained through.", f"leave it out: {_OFFLOAD_FIX}"
    )


def check_layout(
    layout: str | None, launcher: Launcher, gpus: int, strategy: str | None, written: WrittenMap | None
) -> None:
    """Refuse a `layout` that the launcher, this process's `gpus` or the `device_map` rules out."""
    if layout is None:
        return
    preset = Parallelism(layout)
    if preset.staged or (preset.ddp and launcher.local_rank is None):
        raise InputError(
            f"layout={layout!r} needs processes that a model cannot start for its script.",
            "leave it out, and start the script with `loadmaster launch`.",
        )
    other_stage = launcher.engine == "deepspeed" and preset.zero_stage == (2 if launcher.shards_weights else 3)
    if other_stage or (launcher.engine and (preset.ddp or preset.device_mapped)):
        stage = f" at stage {3 if launcher.shards_weights else '1 or 2'}" if launcher.engine == "deepspeed" else ""
        raise InputError(
            f"layout={layout!r}, but this process was started with {launcher.engine}{stage}.",
            "leave layout out, or change the launcher's config.",
        )
    used = len(set(written.values())) if written else None
    if used and not preset.sharded and (used > 1) != preset.device_mapped:
        raise InputError(f"layout={layout!r}, but device_map names {used} of the devices.", "give one of them.")
    if not preset.distributed and strategy in UNEVEN_STRATEGIES:
        raise InputError(f"layout={layout!r} and device_map={strategy!r} both choose the GPUs.", "give one of them.")
    if preset.device_mapped and gpus < 2:
        raise InputError(
            f"layout='split' needs two or more GPUs for each process, but this one has {gpus}.",
            "leave it out, or start fewer processes than half the GPUs." if launcher.ranks > 1 else "leave it out.",
        )
