"""Sharding on FSDP2. Under a pipeline, each stage shards its own blocks, and holds the embedding or the head whole."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from loadmaster.config.errors import InputError, RunError
from loadmaster.models.lora import cast_trainable
from loadmaster.models.skeleton import find_blocks
from loadmaster.parallel.compat import before_reduction, handed_back
from loadmaster.parallel.device_map.extension import base_of
from loadmaster.parallel.mesh import Mesh, ParallelModel, RankContext, Transform
from loadmaster.parallel.mixed_precision import widen_outside_products
from loadmaster.parallel.weights import free_storage, is_freed


class FullySharded(Transform):
    def __init__(self, context: RankContext, mesh: Mesh) -> None:
        super().__init__(context, mesh)
        self._parallel, stages = context.plan.parallel, context.plan.stages
        self._own = tuple(f"{name}." for name in stages if stages[name] == mesh.place["pipeline"]) if stages else ("",)
        self._slices: dict[int, Tensor] = {}  # By the id of their weight, until it is sharded.
        self._reduced = False

    def keep(self, name: str, weight: nn.Parameter) -> None:
        if weight.ndim and name.startswith(self._own):
            _store_as_floats(weight)
            own = weight.data[self._rows(weight)]
            self._slices[id(weight)] = own.to("cpu" if self._parallel.offload else own.device, copy=True)
            free_storage(weight)

    def _rows(self, weight: Tensor) -> slice:
        """Return the rows that FSDP2 gives this rank."""
        each, place = -(-len(weight) // self._parallel.shard), self.mesh.place["shard"]
        return slice(place * each, (place + 1) * each)

    def apply(self, parallel: ParallelModel) -> None:
        context, model, precision = self.context, parallel.model, self.context.precision
        cast_trainable(model, precision.trainable)  # A group's gradients share one buffer.
        # Scalars have no rows to divide.
        own = {id(each) for name, each in base_of(model).named_parameters() if each.ndim and name.startswith(self._own)}
        offload_policy = CPUOffloadPolicy(context.device.type == "cuda") if self._parallel.offload else OffloadPolicy()
        options: dict[str, Any] = {
            "mesh": self.mesh.submesh("replicate", "shard"),
            "offload_policy": offload_policy,
            "ignored_params": {each for each in model.parameters() if id(each) not in own},
        }
        self._trains = any(each.requires_grad for each in model.parameters() if id(each) in own)
        casts = precision.mixed and context.job.method == "full"
        if casts:  # Gathering does autocast's cast, and moves half the bytes.
            options["mp_policy"] = MixedPrecisionPolicy(precision.compute, precision.trainable, None, False)
        blocks = [block for block in _blocks(model) if any(id(each) in own for each in block.parameters())]
        # The root holds what lies outside the blocks, gathered for the whole of a pass.
        self._groups: list[Any] = [*blocks, parallel.root]
        for group in self._groups:
            whole = [each for each in group.parameters() if id(each) in own and not isinstance(each, DTensor)]
            for weight in whole:
                if id(weight) in self._slices:
                    self._restore(weight)
            reshards = self._parallel.reshard_after_forward and group is not parallel.root
            fully_shard(group, reshard_after_forward=reshards, **options)
            for weight in whole:  # FSDP2 has put shards in their place.
                free_storage(weight)
            before_reduction(group, functools.partial(self._complete, parallel.reached))
            if context.device.type == "cpu":
                group.set_custom_all_gather(HostGather())
                group.set_custom_reduce_scatter(HostReduction())
        if casts:
            widen_outside_products(model)
        if context.media:
            # Else the first block is reduced early where a tower's gradient passes through it, and late elsewhere.
            self._groups[0].register_forward_pre_hook(_needing_gradient, prepend=True, with_kwargs=True)

    def _restore(self, weight: nn.Parameter) -> None:
        """Give a weight its storage back, with values only in this rank's rows, since FSDP2 keeps no others."""
        if not is_freed(weight) and weight.numel() > 1 and not weight.requires_grad:
            raise InputError(
                f"--adapter {self.context.job.adapter} rewrites the base weights as it is added, which a shard cannot.",
                "convert it to a plain LoRA adapter, or use --layout pipeline.",
            )
        weight.data = torch.empty_like(weight.data, memory_format=torch.contiguous_format)
        weight.data[self._rows(weight)] = self._slices.pop(id(weight))

    def _complete(self, reached: set[int], shard: nn.Parameter, gathered: nn.Parameter) -> None:
        """Fill in zero gradients. FSDP2 reduces those that a rank has, so all need the same, whatever experts ran."""
        self._reduced = True
        if gathered.grad is not None:
            reached.add(id(shard))
        elif shard.requires_grad:
            gathered.grad = torch.zeros(gathered.shape, dtype=gathered.dtype, device=gathered.device)

    @contextlib.contextmanager
    def micro_step(self, last: bool) -> Iterator[None]:
        root = self._groups[-1]
        root.set_requires_all_reduce(last)  # Between replicas.
        if not self._parallel.reshard_after_forward:
            root.set_reshard_after_backward(last)  # So it gathers once a step.
        yield
        if last and self._trains and not self._reduced:  # Else the step would seem to have reached no weight.
            raise RunError(
                f"FSDP2 of torch {torch.__version__} reduces gradients in a way that this release does not know.",
                "upgrade loadmaster, or use --layout ddp or pipeline.",
            )
        if last and not self._trains:
            self._reshard()  # A stage with nothing to train has had no backward pass to do it.

    @contextlib.contextmanager
    def inference(self, generation: dict[str, Any] | None) -> Iterator[None]:
        if generation is not None:
            generation["synced_gpus"] = True
        yield
        self._reshard()

    def _reshard(self) -> None:
        for group in self._groups:
            group.reshard()


def _blocks(model: Any) -> list[nn.Module]:
    """List the blocks that every rank runs in every pass, and that share no weight. An image tower's do not."""
    base, everywhere = base_of(model), find_blocks(model)
    blocks = everywhere if base.config.is_encoder_decoder else find_blocks(base.get_decoder()) or everywhere
    uses = collections.Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    return [block for block in blocks if all(uses[id(each)] == 1 for each in block.parameters())]


def _needing_gradient(block: nn.Module, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
    def needing(hidden: Tensor) -> Tensor:
        return hidden if hidden.requires_grad or not torch.is_grad_enabled() else hidden.detach().requires_grad_()

    if given and isinstance(given[0], Tensor):
        return (needing(given[0]), *given[1:]), named
    return given, {name: needing(each) if name == "hidden_states" else each for name, each in named.items()}


def _store_as_floats(weight: Any) -> None:
    """View a 4-bit weight as fp32. FSDP2 shards only floats, and bitsandbytes reads the bytes whatever the dtype.

    On CUDA, a copy of 16-bit floats goes through fp32, which rewrites the bytes that spell a NaN.
    """
    if getattr(weight, "quant_state", None) is not None:
        weight.data = weight.data.view(-1).view(torch.float32).view(-1, 1)
        weight.quant_storage = weight.module.quant_storage = torch.float32


class HostGather:
    """FSDP2's all-gather for CPU workers, in place."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        """Broadcast each rank's part from where it lies. gloo's own gather would go through a second buffer."""
        with handed_back(output_tensor):
            for work in [
                dist.broadcast(part, group=group, group_src=rank, async_op=True)
                for rank, part in enumerate(output_tensor.chunk(group.size()))
            ]:
                work.wait()  # type: ignore[union-attr]  # It is None only outside the group.
            del work


class HostReduction(HostGather):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any) -> None:  # type: ignore[override]
        """All-reduce in FSDP2's own buffer, which is there to spend. gloo would scatter from a copy of the whole."""
        with handed_back(input_tensor):
            dist.all_reduce(input_tensor, op, group)
        output_tensor.copy_(input_tensor.chunk(group.size())[group.rank()])
