"""The repeated blocks of a model, learned from its modules."""

from torch import nn


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost module lists, in order. Lists of bare layers hold no blocks."""
    blocks: list[nn.Module] = []
    for child in model.children():
        if isinstance(child, nn.ModuleList):
            blocks += [block for block in child if next(block.children(), None) is not None]
        else:
            blocks += find_blocks(child)
    return blocks
