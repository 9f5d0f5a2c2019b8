"""The weights that one rank holds, whole or as shards, and what ranks must do with them together."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from loadmaster.config.parallelism import Parallelism
from loadmaster.parallel.collectives import any_rank, gather, sum_gradients, total
from loadmaster.parallel.compat import laid_out_like
from loadmaster.parallel.mesh import Mesh


class RankWeights:
    def __init__(self, model: nn.Module, mesh: Mesh, parallel: Parallelism, device: torch.device) -> None:
        self._model, self._mesh, self._parallel, self._device = model, mesh, parallel, device
        self._all: dict[str, Any] = dict(model.named_parameters())
        self._trained = {name: each for name, each in self._all.items() if each.requires_grad}
        # The optimizer steps plain views of the shards, which spares it DTensor's dispatch on every operation.
        self.stepped: dict[str, nn.Parameter] = {
            name: nn.Parameter(local(each)) if isinstance(each, DTensor) else each
            for name, each in self._trained.items()
            if local(each).numel()
        }
        anywhere = dict.fromkeys(name for names in gather(list(self._trained)) for name in names)
        self._trained_anywhere = list(anywhere)
        frozen = [name for name, each in self._all.items() if name not in anywhere and not is_freed(each)]
        self._holders: dict[str, tuple[int, ...]] = {}
        for rank, names in enumerate(gather([*self._trained, *frozen])):
            self._holders |= {name: (*self._holders.get(name, ()), rank) for name in names}
        # What neither DDP nor FSDP2 reduces is summed by its holders: scalars, a stage's copies, and tied weights.
        whole: dict[tuple[int, ...], list[Tensor]] = {}
        for name, each in self._trained.items():
            if len(self._holders[name]) > 1 and not (isinstance(each, DTensor) or parallel.ddp):
                whole.setdefault(self._holders[name], []).append(each)
        groups = sorted({ranks for own in gather(list(whole)) for ranks in own})
        self._sums = [(mesh.group_of(ranks), whole.get(ranks, [])) for ranks in groups]

    def finish_gradients(self, reached: set[int], divisor: int) -> None:
        """Leave the step's gradients in `stepped`, and empty `reached`. As on one device, an unused weight has none."""
        if not (self._sums or self._parallel.sharded):
            return
        reached |= {
            id(each) for each in self._trained.values() if not isinstance(each, DTensor) and each.grad is not None
        }
        used = any_rank([id(self._trained.get(name)) in reached for name in self._trained_anywhere])
        used[0] |= not any(used)  # As in `Objective`, where a pass that reaches none touches the first.
        reached.clear()
        for group, weights in self._sums:
            sum_gradients(weights, group)
        for name, is_used in zip(self._trained_anywhere, used, strict=True):
            if (weight := self._trained.get(name)) is None or weight.grad is None:
                continue
            gradient, weight.grad = weight.grad, None
            if is_used and name in self.stepped:
                is_averaged = isinstance(weight, DTensor) or divisor == 1
                self.stepped[name].grad = local(gradient) if is_averaged else gradient.div_(divisor)

    def gradient_norm(self) -> Tensor:
        """Compute the norm of the whole model's gradient. In a replica, each part is counted by one rank."""
        mesh = self._mesh
        first = mesh.ranks[mesh.place["replicate"]].min()

        def counts(name: str) -> bool:
            return isinstance(self._all[name], DTensor) or mesh.rank == next(
                rank for rank in self._holders[name] if rank >= first
            )

        gradients = [each.grad for name, each in self.stepped.items() if each.grad is not None and counts(name)]
        norm = nn.utils.get_total_norm(gradients)
        if self._parallel.holds_whole_model:
            return norm
        square = norm.to("cpu" if self._parallel.offload else self._device, torch.float64).square()
        for axis in mesh.axes:
            if axis != "replicate":
                total(square, mesh.group(axis))
        return square.sqrt().float()

    def held_bytes(self) -> int:
        """Count this rank's tensors before the first step, with DDP's buckets."""
        storages = [local(each).untyped_storage() for each in (*self._model.parameters(), *self._model.buffers())]
        buckets = sum(each.nbytes for each in self.stepped.values()) if self._parallel.ddp else 0
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) + buckets

    def placed(self, name: str, part: Tensor) -> Tensor:
        """Give this rank's part of a weight, or of optimizer state of its shape, its place in the whole."""
        weight = self._all[name]
        return laid_out_like(weight.detach(), part) if isinstance(weight, DTensor) and part.ndim else part

    def export(self, wanted: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield whole weights, one at a time, each on exactly one rank."""
        for name in wanted:
            if self._mesh.rank in self._holders[name]:
                whole: Any = self._all[name].detach()
                whole = whole.to(self._device).full_tensor() if isinstance(self._all[name], DTensor) else whole
                if self._mesh.rank == self._holders[name][0]:
                    yield name, whole


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a weight or a gradient."""
    return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor.detach()


def free_storage(weight: Tensor) -> None:
    """Free a weight's memory. It reads as zeros, and keeps the shape, dtype and device that models look at."""
    weight.data = weight.data.new_zeros(()).expand(weight.shape)


def is_freed(weight: Tensor) -> bool:
    return bool(weight.ndim) and not any(weight.stride())
