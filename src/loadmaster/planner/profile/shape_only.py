"""The model that `train` would load, with shape-only weights and only one block of each kind."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from loadmaster.config.precision import Precision
from loadmaster.kernels.compat import set_attention
from loadmaster.models.adapters import adapter_shapes
from loadmaster.models.compat import kept_in_fp32, peft_without_bitsandbytes, unquantized_modules
from loadmaster.models.dequantization import dequantizing_bytes, is_dequantized
from loadmaster.models.quantization import kept_quantization, stored_bits
from loadmaster.models.results import ResultFormat, full_format, stored_dtypes
from loadmaster.models.skeleton import find_stacks
from loadmaster.models.vocabulary import grow
from loadmaster.planner.profile.config import TraceConfig
from loadmaster.tracing.shape_only import shape_only_like
from loadmaster.tracing.stand_ins import Linear4bit, Linear8bit, flash_stand_in


@dataclass(frozen=True, eq=False)
class Slot:
    """One block's place in the model."""

    name: str
    module: nn.Module
    stands_in: nn.Module  # The block that runs in its place; itself if it runs.
    ends_stack: bool


def thin_out(model: nn.Module, keep_all: bool = False) -> list[Slot]:
    """Skip each block that is like an earlier one.

    The first and last of a stack always run and stand for no other: their inputs' gradients differ.
    """
    config = model.config.get_text_config(decoder=True)  # type: ignore[union-attr,operator]
    slots = []
    for name, stack in find_stacks(model).items():
        kinds = getattr(config, "layer_types", None) or ()
        latest = _BlockOutput()
        running: dict[Any, nn.Module] = {}
        for index, block in enumerate(stack):
            last = index == len(stack) - 1
            kind = (kinds[index] if len(kinds) == len(stack) else None, _signature(block))
            stands_in = block if keep_all or last or index == 0 else running.setdefault(kind, block)
            if stands_in is block:
                latest.watch(block, last)
            else:
                _skip(block, latest)
            slots.append(Slot(f"{name}.{index}", block, stands_in, last))
    return slots


def _signature(block: nn.Module) -> tuple[Any, ...]:
    """Describe a block by its modules' classes, shapes and switches, but not their numbers."""
    return tuple(
        (
            type(module),
            tuple(weight.shape for weight in module.parameters(recurse=False)),
            tuple(value for value in vars(module).values() if value is None or isinstance(value, bool | str)),
        )
        for module in block.modules()
    )


class _BlockOutput:
    """A block's output, held for the skipped blocks after it, and no longer than the model would."""

    def __init__(self) -> None:
        self.output: Any = None

    def watch(self, block: nn.Module, last: bool) -> None:
        block.register_forward_pre_hook(lambda *_: setattr(self, "output", None))
        if not last:
            block.register_forward_hook(lambda _, arguments, output: setattr(self, "output", output))


def _skip(block: nn.Module, latest: _BlockOutput) -> None:
    """Take away a block's weights and its work. It keeps its class and attributes, which models look at."""
    parts = [*block.named_children(), *block.named_parameters(recurse=False), *block.named_buffers(recurse=False)]
    for name, part in parts:
        delattr(block, name)
        vars(block)[name] = part
    block.__class__ = type(type(block).__name__, (type(block),), {"forward": lambda *_, **__: latest.output})


class ResultSize(NamedTuple):
    """The size of the saved result: `fixed_bytes`, and `copies` times the bytes of the trained weights."""

    fixed_bytes: int
    copies: int
    narrowed: bool  # Its weights are cast one at a time, and meet in files.


@dataclass(frozen=True)
class ShapeOnlyModel:
    model: Any
    slots: list[Slot]
    owners: dict[str, list[torch.Tensor]]  # The tensors outside the blocks, by their names in a device map.
    staging_bytes: int
    quantized: bool
    result: ResultSize


def build_shape_only(config: TraceConfig, precision: Precision, keep_all: bool) -> ShapeOnlyModel:
    job, spec = config.job, config.spec(precision)
    options = {"attn_implementation": config.attention} if config.attention in {"sdpa", "eager"} else {}
    model = spec.on_meta(**options)
    if config.attention and not options:
        set_attention(model.config, flash_stand_in())
    rows = config.token_rows
    with torch.device("meta"):
        copied_bytes = grow(model, rows.needed)
    result = _size_of_model(model, full_format(config.source, job, precision).dtype) if job.method == "full" else None
    slots = thin_out(model, keep_all)
    stored = kept_quantization(config.source)
    quantized = job.method == "qlora" or bool(stored_bits(stored))
    staging_bytes = dequantizing_bytes(model) if is_dequantized(config.source) else 0
    staging_bytes += _quantize(model, precision.compute, stored) if quantized else 0
    # A stock QLoRA script calls prepare_model_for_kbit_training, which upcasts all that is not quantized.
    upcast = quantized and (config.script.upcast if config.script else config.stock)
    _fill_shape_only(model, [""] if upcast else kept_in_fp32(model, spec.dtype))
    owners = _owners(model, slots)
    if result is None:

        def fill_adapter(adapted: Any) -> Iterable[str]:
            with torch.device("cpu"):
                _fill_shape_only(adapted, [], only_trainable=precision.trainable)
            return adapter_shapes(job.adapter) if job.adapter else ()

        with peft_without_bitsandbytes(), torch.device("meta"):
            model = spec.for_training(model.requires_grad_(False), rows, fill_adapter)
        form = ResultFormat.of(model)
        copies = 2 if form.aliases else 1
        result = ResultSize(copies * sum(model.get_parameter(name).nbytes for name in form.frozen), copies, False)
    return ShapeOnlyModel(model.train(), slots, owners, max(staging_bytes, copied_bytes), quantized, result)


def _size_of_model(model: Any, dtype: torch.dtype | None) -> ResultSize:
    if dtype is None:
        return ResultSize(0, 1, False)
    dtypes = stored_dtypes(model, dtype)
    return ResultSize(sum(each.numel() * dtypes[name].itemsize for name, each in model.named_parameters()), 0, True)


def _quantize(model: Any, compute: torch.dtype, settings: dict[str, Any]) -> int:
    """Put in quantized stand-ins, NF4 without `settings`, and return the bytes of the largest weight they replace."""
    left_out = unquantized_modules(model, settings.get("llm_int8_skip_modules"))
    compute = getattr(torch, settings.get("bnb_4bit_compute_dtype") or "", compute)
    nested = settings.get("bnb_4bit_use_double_quant", True)
    layer = Linear8bit if stored_bits(settings) == 8 else functools.partial(Linear4bit, compute=compute, nested=nested)
    largest = 0
    for name, module in list(model.named_modules()):
        if type(module) in {nn.Linear, Conv1D} and not any(f".{each}." in f".{name}." for each in left_out):
            outputs, inputs = module.weight.T.shape if isinstance(module, Conv1D) else module.weight.shape
            largest = max(largest, module.weight.nbytes)
            with torch.device("meta"):
                model.set_submodule(name, layer(inputs, outputs, module.bias))
    return largest


def _fill_shape_only(model: nn.Module, in_fp32: list[str], only_trainable: torch.dtype | None = None) -> None:
    """Give each tensor a shape-only body. Tied weights stay tied."""
    bodies: dict[torch.Tensor, torch.Tensor] = {}
    for prefix, module in model.named_modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if only_trainable and not (tensor.requires_grad or tensor.is_meta):
                continue
            if tensor not in bodies:
                is_weight = isinstance(tensor, nn.Parameter)
                upcast = tensor.is_floating_point() and any(re.search(each, f"{prefix}.{name}") for each in in_fp32)
                body = shape_only_like(tensor, torch.float32 if upcast else only_trainable if is_weight else None)
                bodies[tensor] = nn.Parameter(body, tensor.requires_grad) if is_weight else body
            setattr(module, name, bodies[tensor])


def _owners(model: nn.Module, slots: list[Slot]) -> dict[str, list[torch.Tensor]]:
    blocks = tuple(f"{slot.name}." for slot in slots)
    owners = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        tensors = dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])
        if not tensors or f"{prefix}.".startswith(blocks):
            continue
        if next(module.children(), None) is None:
            owners[prefix] = list(tensors.values())
        else:
            owners |= {f"{prefix}.{name}".lstrip("."): [tensor] for name, tensor in tensors.items()}
    return owners
