"""`zero2` and `zero3` on FSDP2. With several replicas, the shards lie inside each node."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from loadmaster.config.errors import InputError, RunError
from loadmaster.data.batching.collation import MicroBatch
from loadmaster.data.batching.feed import Share
from loadmaster.models.blocks import find_blocks
from loadmaster.models.lora import cast_trainable
from loadmaster.parallel.collectives import any_rank, joint_norm, sum_gradients, total
from loadmaster.parallel.compat import before_reduction, laid_out_like
from loadmaster.parallel.engine import RankContext
from loadmaster.parallel.host import HostGather, HostReduction
from loadmaster.parallel.mixed_precision import widen_outside_products
from loadmaster.parallel.partial import PartialEngine, free_storage, is_freed


class _Root(nn.Module):
    """Holds what lies outside the blocks gathered for the whole of any work, since the loss uses the head last."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class Sharded(PartialEngine):
    lockstep = True

    def __init__(self, context: RankContext) -> None:
        plan, ranks = context.plan, len(context.plan.devices)
        self._size, self._place = ranks // plan.replicas, context.rank % (ranks // plan.replicas)
        shape = {"replicas": plan.replicas, "shards": self._size} if plan.replicas > 1 else {"shards": ranks}
        self._mesh = init_device_mesh(context.device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
        self._slices: dict[int, Tensor] = {}  # By the id of their weight, until it is sharded.
        self._reached: set[int] = set()  # The ids of the weights that this rank has had a gradient for in this step.
        self._reduced = False
        super().__init__(context)
        self.gradient_divisor = ranks
        self._groups = self._shard()
        self._root = self._groups[-1]
        self._weights: dict[str, Any] = dict(self.model.named_parameters())
        self._trained = {name: each for name, each in self._weights.items() if each.requires_grad}
        # The optimizer steps plain views of the shards, which spares it DTensor's dispatch on every operation.
        self.parameters = {
            name: nn.Parameter(self.local(each)) for name, each in self._trained.items() if self.local(each).numel()
        }
        self.check_causal()

    def take(self, name: str, weight: nn.Parameter) -> None:
        if weight.ndim:
            _store_as_floats(weight)
            own = weight.data[self._rows(weight)]
            self._slices[id(weight)] = own.to("cpu" if self.context.plan.offload else own.device, copy=True)
            free_storage(weight)

    def _rows(self, weight: Tensor) -> slice:
        """Those that FSDP2 gives this rank."""
        each = -(-len(weight) // self._size)
        return slice(self._place * each, (self._place + 1) * each)

    def _shard(self) -> list[Any]:
        plan, precision = self.context.plan, self.objective.precision
        cast_trainable(self.model, precision.trainable)  # A group's gradients share one buffer.
        options: dict[str, Any] = {
            "mesh": self._mesh,
            "offload_policy": CPUOffloadPolicy(self.context.device.type == "cuda") if plan.offload else OffloadPolicy(),
            "ignored_params": {each for each in self.model.parameters() if not each.ndim},  # Scalars have no rows.
        }
        casts = precision.mixed and self.context.job.method == "full"
        if casts:  # Gathering does autocast's cast, and moves half the bytes.
            options["mp_policy"] = MixedPrecisionPolicy(precision.compute, precision.trainable, None, False)
        groups: list[Any] = [*self._blocks(), _Root(self.model)]
        for group in groups:
            whole = [each for each in group.parameters() if each.ndim and not isinstance(each, DTensor)]
            for weight in whole:
                if id(weight) in self._slices:
                    self._restore(weight)
            regathers = plan.layout == "zero3" and group is not groups[-1]
            fully_shard(group, reshard_after_forward=regathers, **options)
            for weight in whole:  # FSDP2 has put shards in their place.
                free_storage(weight)
            before_reduction(group, self._complete)
            if self.context.device.type == "cpu":
                group.set_custom_all_gather(HostGather())
                group.set_custom_reduce_scatter(HostReduction())
        if casts:
            widen_outside_products(self.model)
        if self.context.media:
            # Else the first block is reduced early where a tower's gradient passes through it, and late elsewhere.
            groups[0].register_forward_pre_hook(_needing_gradient, prepend=True, with_kwargs=True)
        return groups

    def _blocks(self) -> list[nn.Module]:
        """Those that every rank runs in every pass, and that share no weight. An image tower is not among them."""
        base, everywhere = self.base, find_blocks(self.model)
        blocks = everywhere if base.config.is_encoder_decoder else find_blocks(base.get_decoder()) or everywhere
        uses = collections.Counter(id(each) for _, each in self.model.named_parameters(remove_duplicate=False))
        return [block for block in blocks if all(uses[id(each)] == 1 for each in block.parameters())]

    def _restore(self, weight: nn.Parameter) -> None:
        """FSDP2 keeps only this rank's rows, so the others need no values."""
        if not is_freed(weight) and weight.numel() > 1 and not weight.requires_grad:
            raise InputError(
                f"--adapter {self.context.job.adapter} rewrites the base weights when it is added, which a shard cannot.",
                "convert it to a plain LoRA adapter, or use --layout pipeline.",
            )
        weight.data = torch.empty_like(weight.data, memory_format=torch.contiguous_format)
        weight.data[self._rows(weight)] = self._slices.pop(id(weight))

    def _complete(self, shard: nn.Parameter, gathered: nn.Parameter) -> None:
        """FSDP2 reduces the gradients that a rank has, so all must have the same, whichever experts they used."""
        self._reduced = True
        if gathered.grad is not None:
            self._reached.add(id(shard))
        elif shard.requires_grad:
            gathered.grad = torch.zeros(gathered.shape, dtype=gathered.dtype, device=gathered.device)

    def accumulate(self, share: Share, weight: Tensor, after_pass: Callable[[], None]) -> Tensor:
        self._reduced = False
        summed = super().accumulate(share, weight, after_pass)
        if not self._reduced:  # Else the step would seem to have reached no weight.
            raise RunError(
                f"FSDP2 of torch {torch.__version__} reduces gradients in a way that this release does not know.",
                "upgrade loadmaster, or use --layout ddp or pipeline.",
            )
        scalars = [each for each in self._trained.values() if not each.ndim]
        self._reached |= {id(each) for each in scalars if each.grad is not None}
        sum_gradients(scalars, None)
        reached = any_rank([id(each) in self._reached for each in self._trained.values()])
        reached[0] |= not any(reached)  # As in `Objective`, where a pass that reaches none touches the first.
        for (name, each), used in zip(self._trained.items(), reached, strict=True):
            if used and name in self.parameters:  # One device would not step a weight that the step never used.
                self.parameters[name].grad = self.local(each.grad) if each.ndim else each.grad / self.gradient_divisor
            each.grad = None
        self._reached.clear()
        return total(summed)

    @contextlib.contextmanager
    def micro_step(self, last: bool) -> Iterator[None]:
        self._root.set_requires_all_reduce(last)  # Between replicas.
        if self.context.plan.layout == "zero2":
            self._root.set_reshard_after_backward(last)  # So it gathers once a step.
        yield

    def loss(self, batch: MicroBatch, weight: Tensor) -> Tensor:
        return self._root(lambda: self.objective(batch, weight))

    def gradient_norm(self) -> Tensor:
        own = [each for each in self.parameters.values() if each.ndim or not self._place]
        device = torch.device("cpu") if self.context.plan.offload else self.context.device  # Where it is needed.
        return joint_norm(own, device, self._mesh.get_group("shards"))

    def score(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        return self._without_training(lambda: super(Sharded, self).score(batches))

    def generate(self, **inputs: Any) -> Tensor:
        return self._without_training(lambda: super(Sharded, self).generate(**inputs, synced_gpus=True))

    def _without_training(self, work: Callable[[], Any]) -> Any:
        result = self._root(work)
        for group in self._groups:
            group.reshard()
        return result

    def local(self, tensor: Tensor) -> Tensor:
        return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor.detach()

    def placed(self, name: str, part: Tensor) -> Tensor:
        return laid_out_like(self._weights[name].detach(), part) if part.ndim else part

    def export(self, wanted: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        for name in wanted:
            whole = self._weights[name].detach().to(self.context.device)
            whole = whole.full_tensor() if isinstance(whole, DTensor) else whole
            if dist.get_rank() == 0:
                yield name, whole


def _needing_gradient(block: nn.Module, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
    def needing(hidden: Tensor) -> Tensor:
        return hidden if hidden.requires_grad or not torch.is_grad_enabled() else hidden.detach().requires_grad_()

    if given and isinstance(given[0], Tensor):
        return (needing(given[0]), *given[1:]), named
    return given, {name: needing(each) if name == "hidden_states" else each for name, each in named.items()}


def _store_as_floats(weight: Any) -> None:
    """FSDP2 shards floats only, and bitsandbytes reads 4-bit weights as bytes, whatever dtype holds them.

    On CUDA, a copy of 16-bit floats goes through fp32, which rewrites the bytes that spell a NaN.
    """
    if getattr(weight, "quant_state", None) is not None:
        weight.data = weight.data.view(-1).view(torch.float32).view(-1, 1)
        weight.quant_storage = weight.module.quant_storage = torch.float32
