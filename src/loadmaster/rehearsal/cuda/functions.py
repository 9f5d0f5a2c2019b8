"""The function mode, above autograd: Python sees `cuda:N`, while torch itself is given the CPU."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from loadmaster.parallel.device_map.compat import function_modes
from loadmaster.rehearsal.cuda import compat
from loadmaster.rehearsal.cuda.gpus import HOST, UNPLACED, VirtualGpus, device_name, ordinal_of
from loadmaster.tracing.compat import functions_disabled, modes_disabled
from loadmaster.tracing.cuda import LikeCuda, differs_on_cuda
from loadmaster.tracing.shape_only import is_shape_only

_CPU = torch.device("cpu")
Arguments = tuple[Any, ...]
Options = dict[str, Any]


def located(tensor: Tensor) -> int:
    with functions_disabled():
        return ordinal_of(tensor)


class _Copy(torch.autograd.Function):
    """A copy between devices. Its gradient travels back."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gpus: VirtualGpus, ordinal: int, dtype: torch.dtype) -> Tensor:
        ctx.origin = gpus, ordinal_of(tensor), tensor.dtype
        with gpus.allocating_on(ordinal):
            return torch.ops.aten._to_copy.default(tensor, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        with functions_disabled():
            return _Copy.apply(gradient, *ctx.origin), None, None, None


def move(gpus: VirtualGpus, tensor: Tensor, ordinal: int, dtype: torch.dtype | None = None) -> Tensor:
    with functions_disabled():
        if ordinal_of(tensor) == UNPLACED:
            gpus.put(tensor.untyped_storage(), ordinal)
        if ordinal_of(tensor) == ordinal:
            return tensor.to(dtype or tensor.dtype)
        if compat.is_under_vmap():  # It takes no custom function, and masks need no gradient.
            with gpus.allocating_on(ordinal):
                return torch.ops.aten._to_copy.default(tensor, dtype=dtype or tensor.dtype)
        return _Copy.apply(tensor, gpus, ordinal, dtype or tensor.dtype)


def _is_pinned(tensor: Tensor) -> bool:
    with functions_disabled():
        return bool(tensor.untyped_storage().__dict__.get("pinned"))


def _as_device(device: Any) -> Any:
    """Turn a bare number into a CUDA device, which a CPU build of torch does not do."""
    return torch.device("cuda", device) if type(device) is int else device


class VirtualFunctionMode(TorchFunctionMode):
    def __init__(self, gpus: VirtualGpus) -> None:
        super().__init__()
        self._gpus = gpus
        self._like_cuda = [LikeCuda(gpu.spec.capability or 0) for gpu in gpus.gpus]
        self._handlers: dict[Any, Callable[[Any, Arguments, Options], Any]] = {
            Tensor.device.__get__: lambda func, args, _: self._device_of(args[0]),
            Tensor.is_cuda.__get__: lambda func, args, _: located(args[0]) >= 0,  # type: ignore[attr-defined]
            Tensor.is_cpu.__get__: lambda func, args, _: located(args[0]) < 0 and func(*args),  # type: ignore[attr-defined]
            Tensor.get_device: lambda func, args, _: max(located(args[0]), HOST),
            Tensor.to: self._to,
            Tensor.type_as: self._to,
            Tensor.cpu: lambda func, args, _: self._to(func, (args[0], _CPU), {}),
            Tensor.cuda: self._cuda,
            Tensor.type: self._type,
            Tensor.__repr__: self._repr,
            Tensor.pin_memory: self._pin,
            Tensor.is_pinned: lambda func, args, _: _is_pinned(args[0]),
            Tensor.tolist: self._to_list,
            torch.nn.functional.binary_cross_entropy: self._binary_cross_entropy,
            **dict.fromkeys((torch.isfinite, Tensor.isfinite), self._is_finite),
            torch.device: lambda func, args, options: func(*map(_as_device, args[:1]), *args[1:], **options),
            torch.histc: lambda func, args, options: func(args[0].double(), *args[1:], **options).to(args[0].dtype),
            compat.parse_to: self._parse_to,
            **dict.fromkeys((Tensor.numpy, Tensor.__array__), self._numpy),
            **dict.fromkeys((Tensor.__deepcopy__, Tensor.new), self._from_storage),
            **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor), self._from_data),
        }

    def ensured(self) -> contextlib.AbstractContextManager[Any]:
        """Enter this mode unless it is on. It is off inside each call that it handles, so in a whole backward pass."""
        return contextlib.nullcontext() if self._gpus.suspended or self in function_modes() else self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PLAIN:
            return func(*args, **kwargs) if kwargs else func(*args)
        gpus, options = self._gpus, kwargs or {}
        thread = gpus.thread
        before, thread.arguments = (thread.wanted, thread.arguments, thread.pinning), args
        try:
            if options.get("pin_memory"):
                options, thread.pinning = options | {"pin_memory": False}, True
            if handler := self._handlers.get(func):
                return handler(func, args, options)
            device = options.get("device")
            if device is None and func in compat.FACTORIES:
                device = compat.default_device()
            if device is not None:
                thread.wanted = gpus.ordinal(device)
                if thread.wanted >= 0:
                    options = options | {"device": _CPU}
            elif gpus.shape_only and differs_on_cuda(func):
                first = args[0] if args else next(iter(options.values()))
                if isinstance(first, Tensor) and (ordinal := located(first)) >= 0:
                    return self._like_cuda[gpus.visible[ordinal].spec.index].call(func, args, options)
            return func(*args, **options)
        finally:
            thread.wanted, thread.arguments, thread.pinning = before

    def _device_of(self, tensor: Tensor) -> torch.device:
        with functions_disabled():
            return torch.device("cuda", ordinal) if (ordinal := ordinal_of(tensor)) >= 0 else tensor.device

    def _parse_to(self, func: Any, args: Arguments, options: Options) -> Any:
        if args and isinstance(args[0], Tensor):
            args = (self._device_of(args[0]), args[0].dtype, *args[1:])
        options = {name: _as_device(value) if name == "device" else value for name, value in options.items()}
        return compat.parse_to(*map(_as_device, args[:1]), *args[1:], **options)

    def _to(self, func: Any, args: Arguments, options: Options) -> Tensor:
        tensor, *target = args
        if len(target) == 1 and not options and type(target[0]) is torch.dtype:
            return Tensor.to(tensor, target[0])
        options = dict(options)
        copy = target.pop() if len(target) == 4 else options.pop("copy", False)
        with functions_disabled():
            device, dtype, non_blocking, memory_format = self._parse_to(func, tuple(target), options)
            if device is not None and device.type != "meta":
                ordinal, device = self._gpus.ordinal(device), _CPU if tensor.is_meta else None
                if not tensor.is_meta and ordinal_of(tensor) != ordinal:
                    return self._across(tensor, ordinal, dtype, non_blocking)
        layout = {"memory_format": memory_format} if memory_format else {}
        return Tensor.to(tensor, device=device, dtype=dtype, copy=copy, **layout)

    def _across(self, tensor: Tensor, ordinal: int, dtype: torch.dtype | None, non_blocking: bool) -> Tensor:
        """Copy between devices. A non-blocking copy to the host is pinned; a blocking one is converted on the host."""
        gpus = self._gpus
        if HOST in {ordinal_of(tensor), ordinal} and ordinal_of(tensor) != UNPLACED and not non_blocking:
            gpus.wait()
            if ordinal != HOST and dtype not in {None, tensor.dtype}:
                gpus.host.touch(tensor.numel() * (dtype or tensor.dtype).itemsize)
        with gpus.pinning(non_blocking):
            if not hasattr(tensor, "__tensor_flatten__"):
                return move(gpus, tensor, ordinal, dtype)
            with gpus.allocating_on(ordinal):
                return torch.ops.aten._to_copy.default(tensor, dtype=dtype)

    def _to_list(self, func: Any, args: Arguments, options: Options) -> Any:
        if located(args[0]) >= 0:
            self._gpus.wait()
        return func(*args)

    def _cuda(self, func: Any, args: Arguments, options: Options) -> Tensor:
        ordinal = self._gpus.ordinal(args[1] if len(args) > 1 else options.get("device"))
        return self._to(
            func, (args[0], ordinal), {"non_blocking": any(args[2:3]) or options.get("non_blocking", False)}
        )

    def _from_data(self, func: Any, args: Arguments, options: Options) -> Tensor:
        """Make a tensor from data on the host, and move it: these functions fill it behind the dispatcher."""
        device = options.get("device")
        if device is None:
            like = args[0] if isinstance(args[0], Tensor) else None
            device = compat.default_device() if like is None else self._device_of(like)
        if device is None and self._gpus.thread.pinning:
            return func(*args, **options).clone()
        if device is None or str(device) == "meta":
            return func(*args, **options)
        if func is not Tensor.new_tensor and isinstance(args[0], Tensor):
            tensor = func(*args, **options | {"device": None})
            return move(self._gpus, tensor, self._gpus.ordinal(device))
        plain = {name: value for name, value in options.items() if name != "requires_grad"}
        with self._gpus.allocating_on(HOST):
            tensor = func(*args, **plain | {"device": _CPU})
        if (ordinal := self._gpus.ordinal(device)) >= 0:
            self._gpus.wait()
        return move(self._gpus, tensor, ordinal).requires_grad_(options.get("requires_grad", False))

    def _from_storage(self, func: Any, args: Arguments, options: Options) -> Tensor:
        with self._gpus.allocating_on(HOST):
            tensor = func(*args, **options)
        with functions_disabled():
            if ordinal_of(args[0]) >= 0 > ordinal_of(tensor):
                self._gpus.put(tensor.untyped_storage(), ordinal_of(args[0]))
        return tensor

    def _pin(self, func: Any, args: Arguments, options: Options) -> Tensor:
        if located(args[0]) >= 0:
            raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
        with self._gpus.pinning():
            return args[0] if _is_pinned(args[0]) else args[0].clone()

    def _binary_cross_entropy(self, func: Any, args: Arguments, options: Options) -> Tensor:
        if located(args[0]) >= 0 and torch.is_autocast_enabled("cuda"):
            raise RuntimeError("binary_cross_entropy and BCELoss are unsafe to autocast; use the ones with logits")
        return func(*args, **options)

    def _is_finite(self, func: Any, args: Arguments, options: Options) -> Tensor:
        if not self._gpus.shape_only:
            return func(*args, **options)
        return torch.ones(args[0].shape, dtype=torch.bool)  # It goes where the call's argument is.

    def _type(self, func: Any, args: Arguments, options: Options) -> Any:
        result = func(*args, **options)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) and located(args[0]) >= 0 else result

    def _numpy(self, func: Any, args: Arguments, options: Options) -> Any:
        if (ordinal := located(args[0])) >= 0 and not options.get("force"):
            raise TypeError(
                f"can't convert {device_name(ordinal)} device type tensor to numpy. "
                "Use Tensor.cpu() to copy the tensor to host memory first."
            )
        with modes_disabled():
            return func(*args, **options)

    def _repr(self, func: Any, args: Arguments, options: Options) -> str:
        (tensor,) = args
        with functions_disabled(), modes_disabled():
            ordinal = ordinal_of(tensor)
            shape_only = type(tensor) in {Tensor, torch.nn.Parameter} and tensor.is_cpu and is_shape_only(tensor)
            text = f"tensor(..., size={tuple(tensor.shape)})" if shape_only else func(tensor, **options)
        return text if ordinal < 0 else f"{text[:-1]}, device='{device_name(ordinal)}')"


# The most frequent calls, none of which allocates or depends on the device.
_PLAIN = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "requires_grad", "grad", "data", "T")),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "view", "transpose", "is_floating_point")),
}
