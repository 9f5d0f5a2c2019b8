"""The engine: one rank's model under any parallel degrees. Every rank calls each method together."""

import contextlib
import copy
import functools
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from loadmaster.config.errors import Log
from loadmaster.config.parallelism import DATA_AXES, MESH_AXES, Parallelism
from loadmaster.data.batching.collation import MicroBatch, dummy_batch
from loadmaster.data.batching.division import Batching
from loadmaster.data.batching.feed import Feed, Share
from loadmaster.data.store import Examples
from loadmaster.models.builder import ModelSpec
from loadmaster.models.skeleton import find_stacks
from loadmaster.parallel.collectives import total
from loadmaster.parallel.compat import after_each_weight, is_tied, tree_map_only
from loadmaster.parallel.device_map.dispatch import head_device, load_split, split_model
from loadmaster.parallel.mesh import Mesh, ParallelModel, Passes, RankContext, Root, Transform
from loadmaster.parallel.weights import RankWeights

# In the order in which they apply, each with when it does. By name, since torch's engines are slow to import.
_TRANSFORMS: dict[str, Callable[[Parallelism], bool]] = {
    "fsdp:FullySharded": lambda parallel: parallel.sharded,
    "ddp:DataParallel": lambda parallel: parallel.ddp,
    "pipeline.schedule:Pipeline": lambda parallel: parallel.staged,  # Its hooks must run after FSDP2's.
}


class Engine:
    """A rank's parallel model, made in three steps: build it, `load` the model, and `apply` the transforms."""

    def __init__(self, context: RankContext) -> None:
        self.context, self.parallel, self.device = context, context.plan.parallel, context.device
        self.mesh = Mesh(self.parallel, context.rank, context.device)
        names = (name for name, applies in _TRANSFORMS.items() if applies(self.parallel))
        self._transforms: list[Transform] = [
            pkgutil.resolve_name(f"{__package__}.{name}")(context, self.mesh) for name in names
        ]
        # DDP and FSDP2 average the ranks' gradients.
        self.gradient_divisor = self.parallel.data_ranks if self.parallel.ddp or self.parallel.sharded else 1

    def load(self, spec: ModelSpec, log: Log) -> Any:
        """Load this rank's part of the model, one weight at a time."""
        on_gpus, places = self.device.type == "cuda", self.context.plan.device_map
        device_map = (
            {name: place if on_gpus else "cpu" for name, place in places.items()} if places else {"": self.device}
        )
        with contextlib.nullcontext() if self.parallel.holds_whole_model else after_each_weight(self._keep):
            self.model = spec.pretrained(functools.partial(load_split, device_map=device_map), log)
        if places:
            split_model(self.model)  # Again, since an adapter may have wrapped the head.
            self.device = head_device(self.model)  # Batches lie where the loss is taken.
        return self.model

    def _keep(self, model: Any, name: str) -> None:
        path, _, leaf = name.rpartition(".")
        module, job = model.get_submodule(path), self.context.job
        # The embedding and the head stay whole until loading ends, since an adapter may bring its own.
        stays = is_tied(model, name) or module in (model.get_input_embeddings(), model.get_output_embeddings())
        stays |= bool(job.add_tokens or job.adapter) and isinstance(module, nn.Embedding)  # Gemma has a second table.
        if isinstance(weight := getattr(module, leaf, None), nn.Parameter) and not stays:
            for transform in self._transforms:
                transform.keep(name, weight)

    def apply(self, objective: Any, batching: Batching) -> None:
        """Parallelize the loaded model. `objective` is a `tasks.Objective` on it."""
        self.objective, self.batching = objective, batching
        if not self.parallel.holds_whole_model:
            drop_layers_inside(self.model)
        root = Root(self.model)
        self.parallel_model = ParallelModel(self.model, root, root, _run_in_turn)
        for transform in self._transforms:
            transform.apply(self.parallel_model)
        self.model.eval()
        with torch.no_grad():
            for transform in self._transforms:
                transform.settle(lambda: self.score([dummy_batch(self.model.config, batching.packed)]))
        self.model.train()
        self.weights = RankWeights(self.model, self.mesh, self.parallel, self.device)
        self.parameters = self.weights.stepped

    def feed(self, examples: Examples) -> Feed:
        """Give this rank its part of each step. Ranks that differ in no data axis, as stages do, get the same."""
        mesh, devices = self.mesh, self.context.plan.devices
        along_data = tuple(slice(None) if axis in DATA_AXES else mesh.place[axis] for axis in MESH_AXES)
        readers = mesh.ranks[along_data].flatten().tolist()
        number, shares = readers.index(self.context.rank), [devices[rank].share for rank in readers]
        return Feed(examples, self.batching, number, shares, self.parallel.sharded, self.objective.task.count)

    def accumulate(self, share: Share, loss_scale: Tensor, after_pass: Callable[[], None]) -> Tensor:
        """Leave the reduced gradient in `parameters`, and return the loss summed over all ranks."""

        def loss(place: int) -> Tensor:
            return self.objective(share.micro_batches[place], loss_scale) * (place < share.counted)

        def micro_step(last: bool) -> contextlib.AbstractContextManager[None]:
            return _all_of(transform.micro_step(last) for transform in self._transforms)

        model = self.parallel_model
        losses = model.schedule(
            Passes(share.micro_batches, loss, model.training_root, micro_step, loss_scale, after_pass)
        )
        self.weights.finish_gradients(model.reached, self.gradient_divisor)
        summed = sum((each.to(self.device) for each in losses), torch.zeros((), device=self.device))
        return total(summed) if self.parallel.distributed else summed

    def score(self, batches: Sequence[MicroBatch]) -> list[dict[str, Tensor]]:
        """Return each batch's summed metrics. Of the ranks that share a batch, all but one have none."""
        model = self.parallel_model
        with _all_of(transform.inference(None) for transform in self._transforms):
            results = model.schedule(Passes(batches, lambda place: self.objective.metrics(batches[place]), model.root))
        return results or [{} for _ in batches]

    def generate(self, **inputs: Any) -> Tensor:
        with _all_of(each.inference(inputs) for each in self._transforms), self.context.precision.autocast(self.device):
            return self.parallel_model.root(lambda: self.model.generate(**inputs))


def _run_in_turn(passes: Passes) -> list[Any]:
    results = []
    for place in range(len(passes.batches)):
        with passes.micro_step(place == len(passes.batches) - 1):
            result = passes.root(functools.partial(passes.compute, place))
            if passes.loss_scale is not None:
                result.backward(passes.loss_scale.to(result.device))
        results.append(tree_map_only(Tensor, Tensor.detach, result))
        passes.after_pass()
    return results


@contextlib.contextmanager
def _all_of(contexts: Iterable[contextlib.AbstractContextManager[object]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for each in contexts:
            stack.enter_context(each)
        yield


def drop_layers_inside(model: nn.Module) -> None:
    """Move LayerDrop into the blocks. A model does not call a dropped block, which other ranks would wait at.

    So the block is always called, and with the same chance answers with its input.
    """
    for name, stack in find_stacks(model).items():
        owner: Any = model.get_submodule(name.rpartition(".")[0])
        chance = vars(owner).get("layerdrop")
        if not chance and (chance := getattr(vars(owner).get("config"), "layerdrop", 0)):
            owner.config = copy.copy(owner.config)  # The one that is saved keeps its setting.
            owner.config.layerdrop = 0.0
        if chance:
            owner.layerdrop = 0.0
            for block in stack:
                block.forward = functools.partial(_Droppable(chance), block, block.forward)


class _Droppable:
    def __init__(self, chance: float) -> None:
        self._chance = chance

    def __call__(
        self, block: nn.Module, forward: Callable[..., Any], hidden: Tensor, *others: Any, **named: Any
    ) -> Any:
        if not (block.training and torch.rand(()) < self._chance):
            return forward(hidden, *others, **named)
        # Only a real call shows whether the block answers with a tensor or a tuple. A tuple's rest is unused.
        if not hasattr(self, "_extras"):
            with torch.no_grad(), torch.random.fork_rng([hidden.device] if hidden.is_cuda else []):
                answer = forward(hidden, *others, **named)
            self._extras = None if isinstance(answer, Tensor) else (None,) * (len(answer) - 1)
        return hidden.clone() if self._extras is None else (hidden.clone(), *self._extras)
