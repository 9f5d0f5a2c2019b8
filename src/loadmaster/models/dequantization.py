"""Reading FP8 and MXFP4 checkpoints as dense weights, alike on every device.

transformers picks inference kernels for these formats by the GPU, dequantizes only some of them, and cannot then
quantize to NF4. So it is given a config that names no format, and each weight is dequantized as it is read.
"""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from loadmaster.config.errors import InputError
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.models.compat import reading_checkpoint_through

_CHUNK_ELEMENTS = 2**22
_WORK_BYTES_PER_ELEMENT = 10  # The value and its scale in fp32, and the stored byte or its index.
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E8M0_BIAS = 127
# What a weight's name ends in, and what stands there in the name of its scales.
_SCALE_NAMES = (
    ("", "_scale_inv"),
    ("", "_scale"),
    ("weight", "scale"),
    ("weight", "qscale_weight"),
    ("_blocks", "_scales"),
)
# What lies beside a quantized weight and a dense layer has no use for. FP8's zero points are zero.
_UNUSED = ("activation_scale", "input_scale", "input_scale_ub", "qscale_act", "weight_zero_point")


def is_dequantized(source: ModelSource) -> bool:
    """Say whether `train` loads this checkpoint's quantized weights as dense ones."""
    settings = source.quantization
    if settings.get("quant_method") != "compressed-tensors":
        return settings.get("quant_method") in {"mxfp4", "fp8", "mxfp8", "fbgemm_fp8"}
    schemes = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    return (
        settings.get("format") in {"float-quantized", "naive-quantized"}
        and all((each.get("type"), each.get("num_bits")) == ("float", 8) for each in schemes)
        and (settings.get("sparsity_config") or {}).get("format", "dense") == "dense"
        and not settings.get("transform_config")
        and not source.config.model_type.startswith("llama4")  # Its experts are stored apart, for other modules.
    )


def dequantizing_bytes(model: nn.Module) -> int:
    """Return the most device memory that dequantizing takes beside the weight that it fills."""
    return _WORK_BYTES_PER_ELEMENT * min(_CHUNK_ELEMENTS, max(each.numel() for each in model.parameters()))


@contextlib.contextmanager
def dequantizing(source: ModelSource) -> Iterator[dict[str, Any]]:
    """Yield the options with which `from_pretrained`, inside the block, reads FP8 and MXFP4 weights as dense ones."""
    if not is_dequantized(source):
        yield {}
        return
    config = copy.deepcopy(source.config)
    for each in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        getattr(each, "__dict__", {}).pop("quantization_config", None)
    with reading_checkpoint_through(lambda stored: _dense_view(stored, source)):
        yield {"config": config}


def _dense_view(stored: Mapping[str, Any], source: ModelSource) -> dict[str, Any]:
    """Return the checkpoint with one unread dense weight in place of each quantized one and its scales."""
    settings = source.quantization
    groups = (settings.get("config_groups") or {}).values()
    blocks = [settings.get("weight_block_size"), *(each["weights"].get("block_structure") for each in groups)]
    block = next(filter(None, blocks), (128, 128))
    dense = dict(stored)
    for name, values in stored.items():
        packed_experts = name.endswith("_blocks")
        if not (packed_experts or _stored_dtype(values) in {"F8_E4M3", "F8_E5M2", "I8"}):
            continue
        candidates = [name.removesuffix(end) + other for end, other in _SCALE_NAMES if name.endswith(end)]
        scales = next((each for each in candidates if each in stored), None)
        if scales is None:
            raise InputError(
                f"{source.name} stores {name} quantized, but has no scales for it: looked for {', '.join(candidates)}.",
                "give the model's 16-bit checkpoint.",
            )
        del dense[name], dense[scales]
        for leaf in _UNUSED:
            dense.pop(f"{name.rpartition('.')[0]}.{leaf}", None)
        dense[name.removesuffix("_blocks")] = _DenseWeight(values, stored[scales], block, packed_experts)
    return dense


def _stored_dtype(values: Any) -> str | None:
    """Return safetensors' name for a tensor's dtype, without reading it."""
    codes = {torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.int8: "I8"}
    return codes.get(values.dtype) if isinstance(values, Tensor) else values.get_dtype()


@dataclass(frozen=True)
class _DenseWeight:
    """Stands for a tensor of a checkpoint, which `from_pretrained` reads as `tensor[...].to(device, dtype)`."""

    values: Any  # FP8, or bytes of two FP4 values each.
    scales: Any  # One for the tensor, or for each row, column or block.
    block: Sequence[int]
    packed_experts: bool  # gpt-oss: [experts, outputs, groups, 16 bytes], for a weight of [experts, inputs, outputs].

    def __getitem__(self, everything: Any) -> "_DenseWeight":
        assert everything is ..., everything
        return self

    def to(self, device: Any, dtype: torch.dtype) -> Tensor:
        """Dequantize on `device`, a few rows at a time."""
        values, scales = self.values[...], self.scales[...]
        values = values.flatten(-2) if self.packed_experts else values
        *leading, rows, columns = values.shape
        columns *= 1 if values.is_floating_point() else 2
        shape = (columns, rows) if self.packed_experts else (rows, columns)
        dense = torch.empty(*leading, *shape, dtype=dtype, device=device)
        matrices = dense.view(-1, *shape).mT if self.packed_experts else dense.view(-1, *shape)
        if scales.numel() == 1:
            scales = scales.reshape(1, 1).expand(*leading, 1, 1)
        elif scales.ndim < values.ndim:
            scales = scales.reshape(*leading, -1, 1)
        values, scales = (each.reshape(-1, *each.shape[-2:]) for each in (values, scales))
        height, width = map(_block_length, (rows, columns), scales.shape[1:], self.block)
        step = max(1, _CHUNK_ELEMENTS // columns)
        for matrix, own_values, own_scales in zip(matrices, values, scales, strict=True):
            factors = _decode_scales(own_scales.to(dense.device))
            for start in range(0, rows, step):
                chunk = _decode_values(own_values[start : start + step].to(dense.device))
                by_row = factors[torch.arange(start, start + len(chunk), device=dense.device) // height]
                chunk *= by_row.repeat_interleave(width, dim=1)[:, :columns]
                matrix[start : start + step] = chunk
                del chunk
        return dense


def _block_length(size: int, blocks: int, stated: int) -> int:
    """Find a block's length. The config's block may leave a shorter one at the end. Any other must divide the size."""
    if math.ceil(size / stated) == blocks:
        return min(stated, size)
    if size % blocks:
        raise InputError(
            f"a quantized weight has {blocks} scales along {size} values, which fits no block of {stated}.",
            "mend the block size in config.json's quantization_config, or give the model's 16-bit checkpoint.",
        )
    return size // blocks


def _decode_values(stored: Tensor) -> Tensor:
    if stored.is_floating_point():
        return stored.float()
    fp4 = [*_FP4_MAGNITUDES, *(-each for each in _FP4_MAGNITUDES)]
    pairs = torch.tensor([(low, high) for high in fp4 for low in fp4], dtype=torch.float32, device=stored.device)
    return pairs.index_select(0, stored.view(torch.uint8).flatten().int()).view(len(stored), -1)


def _decode_scales(stored: Tensor) -> Tensor:
    """Decode scales to fp32. A scale of one byte is an exponent of two."""
    return (stored.view(torch.uint8).float() - _E8M0_BIAS).exp2() if stored.itemsize == 1 else stored.float()
