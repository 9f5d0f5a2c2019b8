"""Running operators for their shapes alone.

A shape-only tensor is an ordinary CPU tensor over address space that is never touched. Small and integer tensors
stay real, so masks, positions and `.item()` work, and a model takes the branches that it takes in training.
"""

import contextlib
import functools
import mmap
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from loadmaster.tracing.compat import Operator, schema
from loadmaster.tracing.ledger import tensors_in

aten = torch.ops.aten

ABOUT_SHAPES = {"_has_compatible_shallow_copy_type", "_unsafe_view", "is_pinned", "is_same_size", "is_set_to"}
_PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}
_INDEXING = {aten.embedding.default, aten.nll_loss_forward.default}
_MAX_REAL_FLOATS = 2**12
_MAX_REAL_INTEGERS = 2**21
_MIN_MAPPED_BYTES = 2**17
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE: a mapping may exceed the RAM.


class UnsupportedError(NotImplementedError):
    """An operator whose output shape depends on data that a shape-only run does not have."""


@dataclass(frozen=True)
class _TensorMeta:
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @functools.cached_property
    def elements(self) -> int:
        spans = ((size - 1) * stride for size, stride in zip(self.size, self.stride, strict=True))
        return 0 if 0 in self.size else 1 + sum(spans)

    @property
    def can_be_real(self) -> bool:
        bulk = self.dtype.is_floating_point or self.dtype.is_complex or self.dtype in {torch.uint8, torch.int8}
        return self.elements <= (_MAX_REAL_FLOATS if bulk else _MAX_REAL_INTEGERS)


def is_shape_only(tensor: Tensor) -> bool:
    return "shape_only" in tensor.untyped_storage().__dict__


def shape_only_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return _shape_only(_TensorMeta(tuple(tensor.shape), tensor.stride(), dtype or tensor.dtype))


def is_small(tensor: Tensor) -> bool:
    """Say whether a tensor is small enough to be real, by its shape alone, which all ranks agree on."""
    return _TensorMeta((tensor.numel(),), (1,), tensor.dtype).can_be_real


def _shape_only(shape: _TensorMeta) -> Tensor:
    size = shape.elements * shape.dtype.itemsize
    if size < _MIN_MAPPED_BYTES:
        tensor = torch.zeros(shape.elements, dtype=shape.dtype)  # Scripts read these, through NumPy.
    else:
        space = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        tensor = torch.frombuffer(space, dtype=shape.dtype)
    tensor.as_strided_(shape.size, shape.stride)
    tensor.untyped_storage().__dict__["shape_only"] = True
    return tensor


def _placeholder(shape: _TensorMeta) -> Tensor:
    """Make the output of an operator that did not run. Small ones are read by models: indices are 0, floats 1."""
    if (shape.dtype.is_floating_point and shape.elements > 1) or not shape.can_be_real:
        return _shape_only(shape)
    tensor = torch.empty_strided(shape.size, shape.stride, dtype=shape.dtype)
    tensor.as_strided((shape.elements,), (1,)).fill_(int(shape.dtype.is_floating_point))
    return tensor


class ShapeOnly:
    """An `execute` for the ledger. Output shapes come from torch's meta kernels, and are remembered."""

    def __init__(self) -> None:
        self._shapes: dict[Any, Any] = {}

    def __call__(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        role = _role(operator)
        if role == "view":
            return operator(*args, **kwargs)
        real = not any(map(is_shape_only, tensors_in([*args, *kwargs.values()])))
        if role == "value" and real:
            return operator(*args, **kwargs)
        if role == "value":
            return True if operator is not aten._local_scalar_dense.default else args[0].new_ones(()).item()
        if role == "in place":
            return operator(*args, **kwargs) if real else _written(operator, args, kwargs)
        if role == "gather" and not real:
            _, output, _, length, rank = args
            return output.narrow(0, length * rank, length), output
        if operator is aten.rand.default and not args[0]:
            return torch.ones(())  # LayerDrop's draw. Memory must hold when no layer is dropped.
        if operator is aten.index.Tensor and args[0].numel():  # A real mask decides the shape.
            args = (args[0], [index for each in args[1] for index in _as_indices(each)])
        if operator in _INDEXING and not is_shape_only(args[1]):
            _check_indices(operator, args)
        shapes = self._predict(operator, args, kwargs)
        if real and (
            shapes is None or all(each.can_be_real for each in tree_leaves(shapes) if isinstance(each, _TensorMeta))
        ):
            with contextlib.suppress(NotImplementedError):  # The CPU lacks some of CUDA's, such as its attention.
                return operator(*args, **kwargs)
        if shapes is None:
            raise UnsupportedError(f"{operator} cannot be run without data")
        if isinstance(shapes, _TensorMeta):  # The usual case, for which pytree's overhead would show.
            result: Any = _placeholder(shapes)
        else:
            result = tree_map_only(_TensorMeta, _placeholder, shapes)
        if operator is aten.topk.default and not is_shape_only(indices := result[1]):  # Route experts evenly.
            choices = args[0].shape[args[2] if len(args) > 2 else -1]
            indices.copy_(torch.arange(indices.numel()).view(indices.shape) % choices)
        if operator.overloadpacket is aten.all and not is_shape_only(result):  # Such as a check that all is finite.
            result.fill_(True)
        return result

    def _predict(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = (operator, _key(args), _key(tuple(kwargs.items())))
        if key not in self._shapes:
            self._shapes[key] = _meta_shapes(operator, args, kwargs)
        return self._shapes[key]


@functools.cache
def _role(operator: Operator) -> str:
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return "view"
    if operator.namespace == "profiler" or operator.overloadpacket.__name__ in ABOUT_SHAPES:
        return "view"  # It touches no data, and must really run.
    if operator.name() == "fsdp::all_gather_copy_in":
        return "gather"  # It returns views of its buffer, which its schema does not say.
    if torch.Tag.data_dependent_output in operator.tags:
        return "value"
    # One that returns nothing has no shape to predict.
    return "in place" if schema(operator).is_mutable or not schema(operator).returns else "pure"


def _written(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return what an operator that writes into its arguments returns."""
    described = schema(operator)
    values = dict(zip((each.name for each in described.arguments), args, strict=False)) | kwargs
    written = [values[each.name] for each in described.arguments if each.is_write and each.name in values]
    resized = any(
        name.startswith("out") and not value.numel() for name, value in kwargs.items() if isinstance(value, Tensor)
    )
    if resized or not all(each.alias_info for each in described.returns):
        raise UnsupportedError(f"{operator} cannot be run without data")
    return None if not described.returns else written[0] if len(described.returns) == 1 else tuple(written)


# What real kernels refuse and meta kernels let through. On a GPU, a bad index is a bare device-side assert.
def _check_dtypes(operator: Operator, args: tuple[Any, ...]) -> None:
    if operator in _PRODUCTS and len(dtypes := {each.dtype for each in args if isinstance(each, Tensor)}) > 1:
        raise RuntimeError(f"mat1 and mat2 must have the same dtype, but got {' and '.join(sorted(map(str, dtypes)))}")
    if operator is aten.nll_loss_forward.default and args[1].dtype not in {torch.int64, torch.uint8}:
        raise RuntimeError(f"expected target dtype to be Long or Byte, but got {args[1].dtype}")


def _check_indices(operator: Operator, args: tuple[Any, ...]) -> None:
    """Refuse an index that is out of range, for an operator in `_INDEXING` whose indices are real."""
    if operator is aten.embedding.default:
        indices, size, what = args[1], len(args[0]), "an embedding of {} rows; resize it, or shorten the sequence"
    else:
        indices, size, what = args[1][args[1] != args[4]], args[0].shape[-1], "a loss over {} classes"
    outside = indices[(indices < 0) | (indices >= size)]
    if outside.numel():
        raise IndexError(f"index {outside[0].item()} is out of range for {what.format(size)}")


def _as_indices(index: Tensor | None) -> list[Tensor | None]:
    if index is None or index.dtype != torch.bool or is_shape_only(index):
        return [index]
    return list(index.nonzero().unbind(1))


def _meta_shapes(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _check_dtypes(operator, args)
    if operator.name() in _WITHOUT_OUTLIERS:
        return tree_map_only(Tensor, _shape_of, _WITHOUT_OUTLIERS[operator.name()](*args))
    grouped = operator is aten._grouped_mm.default  # Its meta kernel accepts only bf16.

    def to_meta(tensor: Tensor) -> Tensor:
        dtype = torch.bfloat16 if grouped and tensor.is_floating_point() else tensor.dtype
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")

    meta_args, meta_kwargs = tree_map_only(Tensor, to_meta, (args, kwargs))
    if any(argument.name == "device" and argument.kwarg_only for argument in schema(operator).arguments):
        meta_kwargs |= {"device": torch.device("meta")}
    try:
        result = operator(*meta_args, **meta_kwargs)
    except (NotImplementedError, RuntimeError) as error:
        needs_data = torch.Tag.dynamic_output_shape in operator.tags or "data-dependent" in str(error)
        if any(map(is_shape_only, tensors_in(args))) and not needs_data:
            raise
        return None
    return tree_map_only(Tensor, _shape_of, result.to(args[0].dtype) if grouped else result)


def _shape_of(tensor: Tensor) -> _TensorMeta:
    return _TensorMeta(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _meta(*size: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(size, dtype=dtype, device="meta")


# bitsandbytes' 8-bit operators set outlier columns aside, and how many depends on the data.
_WITHOUT_OUTLIERS: dict[str, Any] = {
    "bitsandbytes::int8_vectorwise_quant": lambda rows, *_: (
        _meta(*rows.shape, dtype=torch.int8),
        _meta(rows.numel() // rows.shape[-1], dtype=torch.float32),
        None,
    ),
    "bitsandbytes::int8_mixed_scaled_mm": lambda rows, quantized, weight, *_: (
        _meta(*quantized.shape[:-1], len(weight), dtype=rows.dtype),
        _meta(0, dtype=rows.dtype),
    ),
}


def _key(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_key, value)) if isinstance(value, list | tuple) else (type(value), value)
