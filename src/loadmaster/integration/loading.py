"""`load` and `device_map`."""

import os
import sys
from dataclasses import replace
from typing import Any

import torch

from loadmaster.config.errors import InputError, Log, visible
from loadmaster.config.job import Job
from loadmaster.config.options import PathLike
from loadmaster.config.plan import Overrides
from loadmaster.hardware.selection import Hardware
from loadmaster.integration.adapters import keep_adapters_home
from loadmaster.integration.arguments import (
    HARDWARE_OPTIONS,
    OVERRIDE_OPTIONS,
    check_layout,
    drop_or_refuse,
    read_device_map,
    read_max_memory,
)
from loadmaster.integration.launcher import detect_launcher, find_own_gpus
from loadmaster.integration.load_options import read_load_options
from loadmaster.integration.mending import check_placement, settle
from loadmaster.integration.placement import Decision, LoadRequest, check_sharded, decide
from loadmaster.models.quantization import keep_trainable_format
from loadmaster.parallel.device_map.chunked_loss import use_chunked_loss
from loadmaster.parallel.device_map.compat import comparing_across_devices
from loadmaster.parallel.device_map.dispatch import load_split, split_model


def say(line: str) -> None:
    print(f"loadmaster: {visible(line)}", file=sys.stderr, flush=True)


def device_map(model: PathLike, job: Job | None = None, **options: Any) -> dict[str, Any] | None:
    """Choose the map alone, for a script's own `from_pretrained`. It is None under FSDP and ZeRO-3, which take none.

    `options` are those of `load`, and `devices` may also describe a machine. `mend` makes the cuts safe.
    """
    chunked_loss = options.pop("chunked_loss", False)
    request = _read_request(os.fspath(model), job, chunked_loss, options, returns_logits=True)
    decision = _decide(request)
    return dict(decision.device_map) if decision else None


def load(model: PathLike, job: Job | None = None, *, chunked_loss: bool = False, **options: Any) -> Any:
    """Load the base model as `from_pretrained` does, placed for training in the way that this process was started.

    `job`, `micro_batch` and `recompute` say what the script will do, so that there is room for it. `devices`
    and `reserve` choose among the GPUs. With `chunked_loss`, training builds no full logits unless they are
    read. Other `options` are those of `from_pretrained`, `device_map` among them. Before any weights are
    downloaded, it raises `InputError` for one that cannot be honoured, and `LoadmasterError` if the job will not fit.
    """
    request = _read_request(os.fspath(model), job, chunked_loss, options, returns_logits=False)
    load_options, launcher, log = request.load_options, request.launcher, _logger(request)
    if request.gpus.machine.described:
        raise InputError(
            f"devices={options['devices']!r} describes a machine, but a model loads on this one.",
            "name local GPUs, as in devices='0,2', or run the script with `loadmaster rehearse --devices`.",
        )
    auto_class, name = load_options.source.auto_class(media=True), load_options.source.name
    decision, by_hand = _decide(request), _is_split_by_hand(request)
    if decision and launcher.local_rank is None and request.gpus.machine.devices[0].is_gpu:
        torch.cuda.set_device(next(iter(decision.device_map.values())))  # Loading starts a context on the current GPU.
    if decision is None:
        loaded = auto_class.from_pretrained(name, **load_options.options)
    elif launcher.shards_weights or by_hand:
        with comparing_across_devices():
            loaded = auto_class.from_pretrained(name, device_map=dict(decision.device_map), **load_options.options)
    else:
        loaded = load_split(auto_class, name, decision.device_map, **load_options.options)
    placed = loaded[0] if load_options.options.get("output_loading_info") else loaded
    if by_hand:
        mend(placed)
    if getattr(placed, "is_loaded_in_4bit", False):
        keep_trainable_format(placed)
    if decision and not launcher.shards_weights:
        settle(placed, as_rank=launcher.local_rank is not None)
    if decision and decision.recomputes and placed.supports_gradient_checkpointing:
        placed.activation_checkpointing_enable({"use_reentrant": False})
    if load_options.chunked_loss and launcher.shards_weights:
        log("the chunked loss needs the whole head after the forward pass, so under sharding it is off.")
    elif load_options.chunked_loss:
        use_chunked_loss(placed, say)
    keep_adapters_home(placed)
    return loaded


def mend(model: Any) -> Any:
    """Make cut blocks whole and every cut safe, in place. All else stays on the GPU that it was given."""
    faults = [finding for finding in check_placement(model) if finding.severity == "error"]
    settle(split_model(model), as_rank=detect_launcher(os.environ).local_rank is not None)
    if faults:
        say(f"mended: {faults[0].message}" + (f" Also {len(faults) - 1} more." if len(faults) > 1 else ""))
    keep_adapters_home(model)
    return model


def _read_request(
    model: str, job: Job | None, chunked_loss: bool, options: dict[str, Any], returns_logits: bool
) -> LoadRequest:
    options = drop_or_refuse(options)
    hardware = Hardware(**{name: options.pop(name) for name in HARDWARE_OPTIONS if name in options})
    overrides = Overrides(**{name: options.pop(name) for name in OVERRIDE_OPTIONS if name in options})
    max_memory = read_max_memory(options.pop("max_memory", None))
    launcher = detect_launcher(os.environ, overrides.preset.sharded)
    strategy, written = read_device_map(options.pop("device_map", None), launcher)
    named = {device.index for device in (written or {}).values() if device.type == "cuda"}
    if len(named) > 1 and (hardware.reserve or max_memory):
        raise InputError(
            f"{'reserve' if hardware.reserve else 'max_memory'} limits a GPU's share, but device_map has fixed that.",
            "give one of them.",
        )
    if written and not named:  # Then no GPU is looked at.
        if hardware.devices not in {None, ("cpu",)}:
            raise InputError(
                f"device_map names no GPU, but devices={','.join(hardware.devices or ())!r}.", "give one of them."
            )
        hardware = replace(hardware, devices=("cpu",))
    own = find_own_gpus(launcher, hardware, max_memory, named)
    gpus = tuple(device for device in own.machine.devices if device.is_gpu)
    if not gpus and len(own.machine.devices) > 1:
        raise InputError(
            f"devices asks for {len(own.machine.devices)} CPU workers, which a model cannot start for its script.",
            "give devices='cpu'.",
        )
    check_layout(overrides.layout, launcher, len(gpus), strategy, written)
    if own.machine.described:
        launcher = replace(launcher, local_rank=None, ranks=1)
    elif launcher.local_rank is not None and gpus:
        torch.cuda.set_device(own.ordinals[gpus[0].index])  # Whatever says just "cuda" then means this rank's GPU.
    if gpus and overrides.layout and not (overrides.preset.sharded or overrides.preset.device_mapped):
        one = gpus[0] if launcher.local_rank is not None else max(gpus, key=lambda gpu: gpu.free_bytes)
        own = replace(own, machine=replace(own.machine, devices=(one,)), common_bytes=None)
    load_options = read_load_options(model, job, chunked_loss, options, launcher, own.machine.devices)
    request = LoadRequest(
        load_options=load_options,
        overrides=overrides,
        launcher=launcher,
        gpus=own,
        returns_logits=returns_logits,
        strategy=strategy,
        written=written,
    )
    log = _logger(request)
    if not gpus and (hardware.reserve or max_memory or strategy):
        log("no GPU is used, so there is nothing for device_map to spread, or for reserve and max_memory to limit.")
    elif max_memory.get("cpu") or max_memory.get("disk"):
        log("max_memory's room on the CPU and the disk stays unused: offloaded weights cannot be trained through.")
    if options.get("kernel_config") is not None and not load_options.hub_kernels:
        log("USE_HUB_KERNELS turns hub kernels off, those of kernel_config too.")
    if load_options.job.adapter:
        log(f"the job's adapter only sets the room for LoRA. loadmaster.load_adapter loads {load_options.job.adapter}.")
    if load_options.job.add_tokens:
        log("the job's add_tokens only sets the room for their rows. Add them to the tokenizer and model yourself.")
    return request


def _decide(request: LoadRequest) -> Decision | None:
    """Choose the map, or None where an engine places the weights."""
    launcher, device, written = request.launcher, request.gpus.machine.devices[0], request.written
    log = _logger(request)
    if not device.is_gpu:
        return None if launcher.shards_weights and not written else Decision(written or {"": "cpu"})
    if written and _is_split_by_hand(request):
        log("placed as device_map says, so the job, micro_batch and recompute are not checked against the GPUs.")
        return Decision(written)
    if not launcher.engine:
        return decide(request, log)
    check_sharded(request)
    if request.strategy:
        done = "shards the model evenly" if launcher.shards_weights else "keeps the whole model on each rank's own GPU"
        log(f"device_map={request.strategy!r}: {launcher.engine} {done}.")
    return None if launcher.shards_weights and not written else Decision({"": request.gpus.ordinals[device.index]})


def _is_split_by_hand(request: LoadRequest) -> bool:
    return len(set((request.written or {}).values())) > 1


def _logger(request: LoadRequest) -> Log:
    return (lambda _: None) if request.launcher.local_rank else say
