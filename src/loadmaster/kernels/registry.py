"""The optimizations that a plan names, and applying them to a model."""

from collections.abc import Collection
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from loadmaster.kernels import gated, lora, norm, onednn, rotary
from loadmaster.kernels.attention import AttentionKernel, attention_kernel, check_attention
from loadmaster.kernels.checks import Checks, KernelTarget
from loadmaster.kernels.compat import attention_name

# Each module has `find`, which lists the layers that it can replace and needs no weights; `check`; and `apply`.
KERNELS: dict[str, Any] = {
    "onednn": onednn,
    "fused-lora": lora,
    "fused-gated": gated,
    "fused-rotary": rotary,
    "fused-norm": norm,
}
PACKING, CHUNKED_LOSS, PACKED_ATTENTION, COMPILE = "packing", "chunked-loss", "packed-attention", "compile"
OPTIMIZATIONS = (PACKING, CHUNKED_LOSS, *KERNELS, PACKED_ATTENTION, COMPILE)


def apply_kernels(model: Any, names: Collection[str], target: KernelTarget, checks: Checks | None = None) -> list[str]:
    """Replace the layers that the named kernels take, and return the names of those that took any.

    With `checks`, each is first held against the plain path, and one that fails is left out.
    """
    applied = []
    for name, kernel in KERNELS.items():
        layers = kernel.find(model, target) if name in names else None
        if layers and (not checks or checks.passes(name, partial(kernel.check, layers, target, checks.device))):
            kernel.apply(layers, target)
            applied.append(name)
    return applied


def packed_kernel(
    model: Any, names: Collection[str], target: KernelTarget, checks: Checks | None = None
) -> AttentionKernel:
    """Choose the attention kernel for packed rows. "stock" is the model's own, one document at a time."""
    kernel = attention_kernel(target.capability, target.precision.compute)
    if kernel == "stock" or not {PACKING, PACKED_ATTENTION} <= set(names) or attention_name(model.config) != "sdpa":
        return "stock"
    check = partial(check_attention, kernel, model.config, target.precision.compute)
    return kernel if not checks or checks.passes(PACKED_ATTENTION, lambda: check(checks.device)) else "stock"


def checkpointed_blocks(recompute: str | int, blocks: int) -> int:
    """Count the blocks that a value of --recompute runs again."""
    return {"none": 0, "all": blocks}[recompute] if isinstance(recompute, str) else min(recompute, blocks)


def apply_checkpointing(blocks: list[nn.Module], recompute: str | int) -> None:
    """Checkpoint the first blocks, since they run again when the later ones' activations are gone."""
    for place, block in enumerate(blocks):
        vars(block).pop("forward", None)
        if place < checkpointed_blocks(recompute, len(blocks)):
            # The re-entrant kind marks parameters ready twice under DDP, and loses a router's gradient.
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
