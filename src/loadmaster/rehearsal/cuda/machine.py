"""Switching virtual GPUs on for a while."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
from transformers import PreTrainedModel

from loadmaster.config.devices import AMPERE, Device
from loadmaster.parallel.device_map.compat import function_modes, leave_mode
from loadmaster.rehearsal.cuda import internals
from loadmaster.rehearsal.cuda.api import patch_cuda_api
from loadmaster.rehearsal.cuda.functions import VirtualFunctionMode
from loadmaster.rehearsal.cuda.gpus import VirtualGpus
from loadmaster.rehearsal.cuda.operators import VirtualDispatchMode
from loadmaster.rehearsal.patching import Patches, overridden
from loadmaster.tracing.compat import modes_disabled
from loadmaster.tracing.stand_ins import flash_stand_in


@contextlib.contextmanager
def virtual_machine(devices: Sequence[Device], shape_only: bool) -> Iterator[VirtualGpus]:
    """Switch virtual GPUs on. Unless `shape_only`, operators do their real arithmetic on the CPU."""
    gpus = VirtualGpus(devices, shape_only)
    functions, operators = VirtualFunctionMode(gpus), VirtualDispatchMode(gpus)
    with Patches() as patches:
        patches.enter_context(mock.patch.dict(os.environ, USE_HUB_KERNELS="NO"))  # They are CUDA binaries.
        _prepare_bitsandbytes(patches)
        patch_cuda_api(patches, gpus)
        internals.keep_modes_on(patches, gpus, functions)
        internals.mirror_autocast(patches)
        internals.group_by_virtual_device(patches)
        internals.copy_between_gpus(patches, gpus)
        internals.follow_storages(patches, gpus)
        patches.set(torch, "compile", _uncompiled)
        patches.wrap(PreTrainedModel, "_check_and_adjust_attn_implementation", functools.partial(_without_flash, gpus))
        _forget_devices()
        patches.callback(_forget_devices)
        with functions, operators:
            yield gpus


@contextlib.contextmanager
def suspended(gpus: VirtualGpus) -> Iterator[None]:
    """Run on the plain CPU for a while, unseen. It is for code that never touches a GPU, such as the planner."""
    (functions,) = (mode for mode in function_modes() if isinstance(mode, VirtualFunctionMode))
    with overridden(gpus, "suspended", True), leave_mode(functions), modes_disabled():
        yield


def _without_flash(gpus: VirtualGpus, real: Any, model: Any, name: str | None, *args: Any, **options: Any) -> Any:
    if name and "flash" in name and not gpus.suspended:
        if min(gpu.spec.capability or 0 for gpu in gpus.visible) < AMPERE:
            raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
        name = flash_stand_in() if gpus.shape_only else None
    return real(model, name, *args, **options)


def _uncompiled(model: Any = None, **_: Any) -> Any:
    return _uncompiled if model is None else model


def _prepare_bitsandbytes(patches: Patches) -> None:
    """Import bitsandbytes while there is no CUDA, so that it loads its CPU kernels."""
    if find_spec("bitsandbytes") is None:
        return
    # On some CPUs its import would fetch a kernel from the hub, and log that it could not.
    with (
        mock.patch("logging.Logger.warning"),
        mock.patch("kernels.get_kernel", side_effect=ImportError) if find_spec("kernels") else contextlib.nullcontext(),
    ):
        from bitsandbytes import functional

    def unpaged(*shape: int, dtype: torch.dtype, device: Any) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    patches.set(functional, "get_paged", unpaged)
    patches.set(functional, "fill", lambda tensor, value, **_: tensor.fill_(value))


def _forget_devices() -> None:
    """Clear the caches in which transformers and accelerate remember the devices that they first found."""
    for name in ("transformers.utils.import_utils", "accelerate.utils.imports", "accelerate.utils.environment"):
        for value in list(vars(sys.modules[name]).values()) if name in sys.modules else ():
            getattr(value, "cache_clear", lambda: None)()
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
