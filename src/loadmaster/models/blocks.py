"""The repeated blocks of a model, learned from its modules."""

from torch import nn


def find_stacks(model: nn.Module, prefix: str = "") -> dict[str, nn.ModuleList]:
    """Find the outermost module lists, by name. Lists of bare layers hold no blocks."""
    stacks: dict[str, nn.ModuleList] = {}
    for name, child in model.named_children():
        if not isinstance(child, nn.ModuleList):
            stacks |= find_stacks(child, f"{prefix}{name}.")
        elif any(next(block.children(), None) is not None for block in child):
            stacks[prefix + name] = child
    return stacks


def find_blocks(model: nn.Module) -> list[nn.Module]:
    return [block for stack in find_stacks(model).values() for block in stack]
