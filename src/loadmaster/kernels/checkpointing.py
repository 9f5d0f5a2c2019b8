"""Trading time for memory: a recomputed block keeps only its inputs for the backward pass."""

import functools

from torch import nn
from torch.utils.checkpoint import checkpoint

from loadmaster.models.blocks import find_blocks


def apply_checkpointing(model: nn.Module, recompute: str | int) -> None:
    """The first blocks are chosen, as they run again when the later ones' activations are gone."""
    count = {"none": 0, "all": None}[recompute] if isinstance(recompute, str) else recompute
    for place, block in enumerate(find_blocks(model)):
        vars(block).pop("forward", None)
        if count is None or place < count:
            # The re-entrant kind marks parameters ready twice under DDP, and loses a router's gradient.
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
