"""Finding what is wrong with where a model lies, and keeping libraries from moving one that lies well."""

import os
from collections.abc import Iterator
from typing import Any

import torch

from loadmaster.config.errors import Finding, listing
from loadmaster.parallel.device_map.compat import make_trainer_use_current_device
from loadmaster.parallel.device_map.dispatch import describe, own_tensors
from loadmaster.parallel.device_map.extension import base_of
from loadmaster.parallel.device_map.hooks import gpus_of, is_guarded

_MEND = "call loadmaster.mend(model), or load it with loadmaster.load."


def check_placement(model: Any) -> list[Finding]:
    """Find what would go wrong in training a model that lies where a hand-written or automatic map put it."""
    base = base_of(model)
    return [*_offloaded(base), *_cut_blocks(base), *_parted_ties(base), *_unguarded(base)]


def _offloaded(model: Any) -> Iterator[Finding]:
    if names := [name for name, weight in model.named_parameters() if weight.is_meta]:
        yield Finding(
            code="out-of-memory",
            severity="error",
            message=f"{len(names)} weights are offloaded, which works only for inference: {listing(names, 3)}.",
            fix="load the model with loadmaster.load, which says what would fit on the GPUs.",
        )


def _cut_blocks(model: Any) -> Iterator[Finding]:
    for name, tensors in own_tensors(model).items():
        if len(devices := {str(tensor.device) for tensor in tensors if not tensor.is_meta}) > 1:
            message = (
                f"{name} is cut in two, over {' and '.join(sorted(devices))}, so its own sums meet on two devices."
            )
            yield Finding(code="device-mismatch", severity="error", message=message, fix=_MEND, module=name)


def _parted_ties(model: Any) -> Iterator[Finding]:
    """Find tied weights that the map puts apart. Only the map shows them, since a weight lies in one place."""
    asked = getattr(model, "hf_device_map", None) or {}
    homes: dict[torch.Tensor, tuple[str, Any]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False) if not is_guarded(model) else ():
        owner = max((each for each in asked if f"{name}.".startswith(f"{each}.") or not each), key=len, default=None)
        first, home = homes.setdefault(weight, (name, asked.get(owner)))
        if home != asked.get(owner):
            message = f"{name} is tied to {first}, but the map has them on devices {asked.get(owner)} and {home}."
            yield Finding(code="device-mismatch", severity="error", message=message, fix=_MEND, module=name)


def _unguarded(model: Any) -> Iterator[Finding]:
    gpus = sorted(map(str, gpus_of(model)))
    if len(gpus) > 1 and not is_guarded(model):
        hooked = any(hasattr(module, "_hf_hook") for module in model.modules())
        what = (
            "only its modules' inputs follow it: what it combines between them, and a trainer's token count, may not"
            if hooked
            else "nothing carries its activations from one to the next"
        )
        message = f"The model lies on {', '.join(gpus)}, and {what}."
        yield Finding(code="device-mismatch", severity="warning" if hooked else "error", message=message, fix=_MEND)


def settle(model: Any, as_rank: bool) -> None:
    """Write the `hf_device_map` that makes Trainer and accelerate leave the model where it is, and send it batches.

    They read nothing else, and only count its entries and its distinct values. Batches go to the current device.
    """
    base = base_of(model)
    gpus = gpus_of(base)
    if len(gpus) > 1 and as_rank:
        # With more, accelerate refuses a model under DDP. With this switch, it gives DDP no device of its own.
        base.hf_device_map = {"": torch.cuda.current_device()}
        os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"
    elif len(gpus) == 1 and not as_rank and torch.cuda.device_count() > 1:
        # Two entries keep accelerate from moving it. Two values keep Trainer from wrapping it in DataParallel,
        # and accelerate from refusing a quantized one on a GPU other than the first.
        home = next(iter(gpus)).index
        base.hf_device_map = dict.fromkeys(describe(base, apart=[name for name, _ in base.named_children()]), home)
        base.hf_device_map[""] = f"cuda:{home}"
    elif len(gpus) == 1 and (not as_rank or "LOCAL_RANK" in os.environ):  # Else Trainer knows of no rank's GPU.
        vars(base).pop("hf_device_map", None)
    entrance = next(base.parameters()).device
    if entrance.type != "cuda" or (as_rank and torch.cuda.current_device() in {gpu.index for gpu in gpus}):
        return
    torch.cuda.set_device(entrance)
    if entrance.index and not as_rank:
        make_trainer_use_current_device()
