"""Private names of torch that virtual GPUs read. Those that they replace are named where they are patched."""

import functools
from typing import Any

import torch
import torch.utils._device

from loadmaster.tracing.compat import Operator

parse_to = torch._C._nn._parse_to
is_batched = torch._C._functorch.is_batchedtensor  # Under vmap, which transformers builds some masks with.
unbatched = torch._C._functorch.get_unwrapped
is_under_vmap = torch._C._are_functorch_transforms_active
FACTORIES = torch.utils._device._device_constructors()


def default_device() -> Any:
    """Return the device of `with torch.device(...)` or `torch.set_default_device`."""
    return torch.utils._device.CURRENT_DEVICE


def is_composite(operator: Operator) -> bool:
    """Say whether it is only other operators. A few, such as `silu_backward`, also have a kernel of their own."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return operator.namespace == "aten" and has("CompositeImplicitAutograd") and not has("CPU")


def is_faking() -> bool:
    """Say whether a fake mode is on, under which DTensor works out shapes."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def hide_real_gpus() -> None:
    """Start the driver while CUDA_VISIBLE_DEVICES is empty: it reads that once, and keeps the answer."""
    if torch.backends.cuda.is_built():
        torch._C._cuda_getDeviceCount()


def finished_work(boxed: Any, tensors: list[torch.Tensor]) -> Any:
    """Wait for a collective, and give back a work whose result is `tensors`."""
    c10d: Any = torch._C._distributed_c10d
    if (work := c10d.Work.unbox(boxed)) is not None:
        work.wait()
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(tensors)
    return c10d._create_work_from_future(future).boxed()


def group_of(args: tuple[Any, ...]) -> tuple[Any, int]:
    """Find the process group among a collective's arguments, and its place there."""
    place = next(at for at, each in enumerate(args) if isinstance(each, torch.ScriptObject))
    return torch.distributed.ProcessGroup.unbox(args[place]), place
