"""From a traced pass and a traced optimizer step to the model's units and their weights."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from loadmaster.config.job import Job
from loadmaster.config.precision import Precision
from loadmaster.data.batching.division import Batching
from loadmaster.kernels.optimizer import Update
from loadmaster.planner.cost.profile import Parameters, Structure, Tie, UpdateCost, Weights
from loadmaster.planner.profile.batches import Media
from loadmaster.planner.profile.recorder import Recorder
from loadmaster.planner.profile.shape_only import ShapeOnlyModel
from loadmaster.tracing.ledger import Execute
from loadmaster.tracing.shape_only import shape_only_like

_MIN_8BIT_ELEMENTS = 4096
# State bytes of bitsandbytes' optimizers, which are not traced since importing it starts CUDA.
_STATE_BYTES = {
    "adamw-8bit": lambda count: 8 * count if count < _MIN_8BIT_ELEMENTS else 2 * (count + 4 * -(-count // 256)),
    "paged-adamw": lambda count: 8 * count,
}


def trace_update(
    parameters: list[nn.Parameter], job: Job, precision: Precision, execute: Execute, block_bytes: int
) -> tuple[dict[Tensor, int], UpdateCost]:
    """Trace a step of all weights and one of the largest alone, which show whether scratch grows with the model."""
    traced = replace(job, optimizer="adamw") if job.optimizer in _STATE_BYTES else job

    def step(chosen: list[nn.Parameter]) -> tuple[Update, int, float]:
        update = Update(chosen, traced, 1, precision, torch.device("cpu"))
        for parameter in chosen:
            parameter.grad = shape_only_like(parameter)
        with Recorder(execute, block_bytes) as recorder:
            update.scaler.scale(torch.ones(()))
            update.apply(1)
        return update, recorder.peak_bytes - recorder.live_bytes, recorder.units[0].forward.work[2]

    largest = max(parameters, key=lambda each: each.nbytes)
    _, alone, _ = step([largest])
    update, together, moved_bytes = step(parameters)
    state_bytes: dict[Tensor, int]
    state: Any = update.optimizer.state
    if job.optimizer in _STATE_BYTES:
        state_bytes = {each: _STATE_BYTES[job.optimizer](each.numel()) for each in parameters}
    else:
        state_bytes = {
            each: sum(value.nbytes for value in state[each].values() if isinstance(value, Tensor))
            for each in parameters
        }
    total = sum(each.nbytes for each in parameters)
    return state_bytes, UpdateCost(
        largest.nbytes,
        scratch_bytes=alone,
        scratch_share=max(together - alone, 0) / max(total - largest.nbytes, 1),
        moved_share=moved_bytes / total,
        paged=job.optimizer == "paged-adamw",
    )


def describe(
    built: ShapeOnlyModel,
    recorder: Recorder,
    state_bytes: dict[Tensor, int],
    update: UpdateCost,
    batching: Batching,
    optimizations: tuple[str, ...],
    chunk_rows: int,
    media: Media,
) -> Structure:
    units, slots = recorder.units, built.slots

    def sizes(tensors: Iterable[Tensor]) -> list[int]:
        rows = [
            (0, each.numel(), recorder.rounded(each.nbytes), state_bytes[each])
            if each.requires_grad
            else (recorder.rounded(each.nbytes), 0, 0, 0)
            for each in tensors
        ]
        return [sum(column) for column in zip(*rows, (0, 0, 0, 0), strict=True)]

    def users(tensors: list[Tensor]) -> list[int]:
        storages = {id(each.untyped_storage()) for each in tensors}
        return [place for place, unit in enumerate(units) if storages & unit.read] or [0]

    table = np.zeros((len(units), 4))
    modules: list[list[str]] = [[] for _ in units]
    # A block that never runs, such as one of an unused tower, lies with the first unit.
    places = {unit.slot: place for place, unit in reversed(list(enumerate(units)))}
    in_blocks = {slot.stands_in: _tensors(slot.stands_in) for slot in slots}
    block_sizes = {block: sizes(tensors) for block, tensors in in_blocks.items()}
    for slot in slots:
        table[places.get(slot, 0)] += block_sizes[slot.stands_in]
        modules[places.get(slot, 0)].append(slot.name)
    ties = []
    counted = {tensor for tensors in in_blocks.values() for tensor in tensors}
    for tensor in _tensors(built.model):
        if tensor not in counted:
            using = users([tensor])
            table[using[0]] += sizes([tensor])
            if len(using) > 1 and isinstance(tensor, nn.Parameter):
                ties.append(Tie(using, Weights(*np.array(sizes([tensor]), dtype=np.float64))))
    for name, tensors in built.owners.items():
        modules[users(tensors)[0]].append(name)
    everything = [each for slot in slots for each in in_blocks[slot.stands_in]]
    experts = [each for each in everything if each.ndim > 2 and not each.requires_grad]
    everything += [each for each in _tensors(built.model) if each not in counted]
    kinds = Counter(
        (each.nbytes, len(each), each.requires_grad)
        for each in everything
        if isinstance(each, nn.Parameter) and each.ndim and each.numel()
    )
    order, weights = {slot: place for place, slot in enumerate(slots)}, Weights(*table.T)
    return Structure(
        names=[_name(place, units) for place in range(len(units))],
        modules=modules,
        is_block=np.array([unit.slot is not None for unit in units]),
        block_order=np.array([order[unit.slot] if unit.slot else len(slots) for unit in units]),
        weights=weights,
        ties=ties,
        parameters=[Parameters(number, *kind) for kind, number in kinds.items()],
        staging_bytes=built.staging_bytes,
        result_bytes=built.result.fixed_bytes + built.result.copies * weights.trainable_bytes.sum(),
        result_is_cast=built.result.narrowed,
        quantized=built.quantized,
        update=update,
        batching=batching,
        optimizations=optimizations,
        unquantized_bytes=sum(each.nbytes for each in experts) if built.quantized else 0,
        chunk_rows=chunk_rows,
        block_classes=sorted({type(block).__name__ for block in in_blocks}),
        inputs=media.description,
        media_tokens=media.tokens,
    )


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _name(place: int, units: list[Any]) -> str:
    if slot := units[place].slot:
        return slot.name
    return "embedding" if place == 0 else "head" if place == len(units) - 1 else "between stacks"
