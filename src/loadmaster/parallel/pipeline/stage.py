"""One stage of an unmodified model.

Every stage runs the model's own forward pass, so masks and positions are made as ever. The blocks of earlier stages
answer with what was received, and the pass ends after the stage's last block.
"""

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from loadmaster.config.fallback import ShortcutError
from loadmaster.parallel.compat import tree_leaves, tree_map_only
from loadmaster.parallel.weights import free_storage

_ENCODER = "encoder's output"

Crossing = dict[str, Any]  # By stack, the output of its latest block; and the encoder's, once that has finished.


class _EndOfStage(Exception):
    pass


class Stage:
    def __init__(self, model: Any, stages: Mapping[str, int], number: int) -> None:
        """Keep one stage. `stages` gives each block's, in the order in which they run. One with none is the head."""
        self.model, self.stages, self.number = model, stages, number
        self.blocks = {name: model.get_submodule(name) for name in stages}
        self.generation: Any = None  # A `PipelineGeneration`, while it runs the blocks in its own way.
        self._entry = next((name for name in reversed(list(stages)) if stages[name] < number), None)
        self._exit: str | None = None
        self._crossing: Crossing = {}
        self._inside = False  # Whether the pass has come to this stage's own part.
        for name, block in self.blocks.items():
            block.forward = functools.partial(self._block, name, block.forward)
            if stages[name] == number:
                block.register_forward_hook(functools.partial(self._after_block, name))
            else:
                for weight in block.parameters():
                    release(weight)
        if model.config.is_encoder_decoder:
            encoder = model.get_encoder()
            encoder.forward = functools.update_wrapper(
                functools.partial(self._encoder, encoder.forward), encoder.forward
            )
            self.encoder_blocks = [name for name, block in self.blocks.items() if block in set(encoder.modules())]

    def run(self, work: Callable[[], Any], received: Crossing, last: bool) -> Any:
        """Run this stage's part. Return what `work` does on the last stage, and else what crosses to the next."""
        self._crossing = tree_map_only(Tensor, torch.clone, received)  # A block may change its input in place.
        self._inside = self._entry is None
        self._exit = None if last else [name for name, stage in self.stages.items() if stage == self.number][-1]
        try:
            return work()
        except _EndOfStage:
            return self._crossing
        finally:
            self._crossing = {}

    @contextlib.contextmanager
    def noting_reads(self) -> Iterator[set[str]]:
        """Collect the names of the weights that this stage's own part of the enclosed passes reads."""
        names, read = {id(weight): name for name, weight in self.model.named_parameters()}, set[str]()
        with _Reading(lambda tensors: read.update(names.get(id(each), "") for each in tensors if self._inside)):
            yield read

    def release_unread(self, reads: Sequence[set[str]]) -> None:
        """Free what this stage does not read, by all stages' `reads`. The first keeps what none does, as a tower."""
        in_blocks = {id(weight) for block in self.blocks.values() for weight in block.parameters()}
        for name, weight in self.model.named_parameters():
            keepers = [number for number, read in enumerate(reads) if name in read] or [0]
            # A quantized layer's kernel cannot run on a freed weight, and its output is ignored only afterwards.
            if self.number not in keepers and id(weight) not in in_blocks and type(weight) is nn.Parameter:
                release(weight)

    def _block(self, name: str, forward: Callable[..., Any], *given: Any, **named: Any) -> Any:
        if self.generation:
            return self.generation.block(name, forward, given, named)
        if self.stages[name] >= self.number:
            return forward(*given, **named)
        self._inside = name == self._entry
        if (stack := name.rpartition(".")[0]) not in self._crossing:
            raise ShortcutError(f"{name} runs after the end of its stage")
        return self._crossing[stack]

    def _after_block(self, name: str, block: nn.Module, given: Any, output: Any) -> None:
        if not self.generation:
            self._crossing[name.rpartition(".")[0]] = output
            if name == self._exit:
                raise _EndOfStage

    def _encoder(self, forward: Callable[..., Any], *given: Any, **named: Any) -> Any:
        if self.generation:
            return self.generation.encoder_output(forward(*given, **named))
        if _ENCODER not in self._crossing:
            self._crossing = {_ENCODER: forward(*given, **named)}
        return self._crossing[_ENCODER]


def release(weight: Any) -> None:
    free_storage(weight.requires_grad_(False))
    if getattr(weight, "quant_state", None) is not None:
        weight.quant_state = weight.module.quant_state = None


class _Reading(TorchFunctionMode):
    """A mode that notes the weights that each operation reads. Asking for a dtype or a shape is no reading."""

    def __init__(self, note: Callable[[list[Tensor]], object]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if any(isinstance(each, torch.Tensor) for each in tree_leaves(result)):
            self._note([each for each in tree_leaves((args, kwargs)) if isinstance(each, nn.Parameter)])
        return result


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
    """Describe a payload's nesting and shapes, as a host tensor of fixed size."""
    slots = tree_map_only(Tensor, lambda each: _Slot(tuple(each.shape), each.dtype, each.requires_grad), payload)
    text, header = bytearray(pickle.dumps(slots)), blank_header()
    header[: len(text)] = torch.frombuffer(text, dtype=torch.uint8)
    return header


def empty_payload(header: Tensor, device: torch.device) -> Any:
    """Build an empty payload to receive into. Headers come from this run's own ranks."""
    return tree_map_only(
        _Slot,
        lambda slot: torch.empty(slot.shape, dtype=slot.dtype, device=device, requires_grad=slot.requires_grad),
        pickle.loads(header.numpy().tobytes()),
    )
