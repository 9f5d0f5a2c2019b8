"""What crosses between stages: tensors of any shapes, announced on the host before they travel."""

import pickle
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loadmaster.parallel.compat import tree_leaves, tree_map_only

_HEADER_BYTES = 4096


@dataclass(frozen=True)
class _Slot:
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


def tensors_of(payload: Any) -> list[Tensor]:
    return [each for each in tree_leaves(payload) if isinstance(each, Tensor)]


def blank_header() -> Tensor:
    return torch.zeros(_HEADER_BYTES, dtype=torch.uint8)


def header_of(payload: Any) -> Tensor:
    """Its nesting and shapes, as a host tensor of fixed size."""
    slots = tree_map_only(Tensor, lambda each: _Slot(tuple(each.shape), each.dtype, each.requires_grad), payload)
    text, header = bytearray(pickle.dumps(slots)), blank_header()
    header[: len(text)] = torch.frombuffer(text, dtype=torch.uint8)
    return header


def room_for(header: Tensor, device: torch.device) -> Any:
    """An empty parcel to receive into. Labels come from this run's own ranks."""
    return tree_map_only(
        _Slot,
        lambda slot: torch.empty(slot.shape, dtype=slot.dtype, device=device, requires_grad=slot.requires_grad),
        pickle.loads(header.numpy().tobytes()),
    )
