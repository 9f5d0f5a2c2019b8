"""Examples as the tensors of one forward pass."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from loadmaster.data.encoding import IGNORED, Ids
from loadmaster.data.media.processing import Tensors, non_token_inputs

DUMMY_LENGTHS = (7, 5)
_BACKGROUND = ThreadPoolExecutor(1)


class MediaPrefetch:
    """One micro-batch's media, processed one micro-batch ahead: a whole step's could take gigabytes of host memory.

    Taking them starts on the next one's, and they can be taken again for a retry.
    """

    def __init__(self, process: Callable[[], list[Tensors]], following: "MediaPrefetch | None") -> None:
        self._process, self._following = process, following
        self._started: Future[list[Tensors]] | None = None

    def start(self) -> "Future[list[Tensors]]":
        self._started = self._started or _BACKGROUND.submit(self._process)
        return self._started

    def take(self) -> list[Tensors]:
        started, self._started = self.start(), None
        if self._following:
            self._following.start()
        return started.result()


@dataclass(frozen=True)
class MicroBatch:
    inputs: dict[str, torch.Tensor]  # The model's keyword arguments, labels included.
    positions: torch.Tensor  # [labelled]: where in the flattened output each label is predicted.
    targets: torch.Tensor  # [labelled]
    documents: tuple[int, ...] = ()  # The lengths of a packed row's examples.
    padded: bool = False  # Whether any of the inputs is padding.
    media: bool = False  # Whether the inputs include images or clips.
    pending: MediaPrefetch | None = None  # Those, until `cast` or `to` puts them among the inputs.

    def cast(self, dtype: torch.dtype) -> "MicroBatch":
        """Cast pixels and spectra to the dtype that the model computes in."""
        batch = with_media(self, self.pending.take()) if self.pending else self
        inputs = {name: each.to(dtype) if each.is_floating_point() else each for name, each in batch.inputs.items()}
        return replace(batch, inputs=inputs)

    def to(self, device: torch.device) -> "MicroBatch":
        if self.pending:
            return with_media(self, self.pending.take()).to(device)
        if device.type == "cpu":
            return self

        def move(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.pin_memory().to(device, non_blocking=True)  # From pageable memory, it would wait.

        inputs = {name: move(tensor) for name, tensor in self.inputs.items()}
        return replace(self, inputs=inputs, positions=move(self.positions), targets=move(self.targets))


def pack(examples: Sequence[tuple[Ids, Ids]]) -> MicroBatch:
    """Pack examples into one unpadded row. No example's first token is labelled, so none predicts its neighbour."""
    ids = np.concatenate([inputs for inputs, _ in examples])[None]
    labels = np.concatenate([labels for _, labels in examples])[None]
    documents = tuple(len(inputs) for inputs, _ in examples)
    inputs: dict[str, NDArray[np.integer]] = {
        "input_ids": ids,
        "labels": labels,
        "position_ids": np.concatenate([np.arange(length) for length in documents])[None],
        # Without a mask, transformers reads the positions back from the device to look for documents.
        "attention_mask": np.ones_like(ids),
    }
    return replace(_micro_batch(inputs, shifted=True), documents=documents)


def pad(examples: Sequence[tuple[Ids, Ids]], pad_id: int, encoder_decoder: bool) -> MicroBatch:
    inputs = {
        "input_ids": _padded([inputs for inputs, _ in examples], pad_id),
        "labels": _padded([labels for _, labels in examples], IGNORED),
        "attention_mask": _padded([np.ones_like(inputs) for inputs, _ in examples], 0),
    }
    return replace(_micro_batch(inputs, shifted=not encoder_decoder), padded=not inputs["attention_mask"].all())


def dummy_batch(config: Any, packed: bool, lengths: Sequence[int] = DUMMY_LENGTHS) -> MicroBatch:
    """Build a micro-batch to try a model on. Its ids avoid the ends of the vocabulary, where special tokens lie."""
    vocabulary, random = config.get_text_config(decoder=True).vocab_size, np.random.default_rng(0)
    rows = [random.integers(vocabulary // 4, vocabulary // 2, length, dtype=np.int32) for length in lengths]
    examples = [(ids, ids if config.is_encoder_decoder else np.insert(ids[1:], 0, IGNORED)) for ids in rows]
    return pack(examples) if packed else pad(examples, 0, config.is_encoder_decoder)


def with_media(batch: MicroBatch, media: Sequence[Tensors]) -> MicroBatch:
    """Add the media: join the examples' tensors on their first axis and zero-pad the others, as processors do."""
    inputs = dict(batch.inputs) if any("input_ids" in each for each in media) else {"labels": batch.inputs["labels"]}
    media = [non_token_inputs(each, batch.inputs["input_ids"].shape[1]) for each in media]
    for name in dict.fromkeys(name for each in media for name in each):
        tensors = [torch.atleast_1d(each[name]) for each in media if name in each]
        largest = np.max([each.shape for each in tensors], axis=0)
        gaps = [[int(side) for gap in (largest - each.shape)[:0:-1] for side in (0, gap)] for each in tensors]
        inputs[name] = torch.cat([torch.nn.functional.pad(*each) for each in zip(tensors, gaps, strict=True)])
    return replace(batch, inputs=inputs, media=True, pending=None)


def _padded(rows: Sequence[Ids], filler: int) -> NDArray[np.int64]:
    padded = np.full((len(rows), max(map(len, rows))), filler, dtype=np.int64)
    for line, row in zip(padded, rows, strict=True):
        line[: len(row)] = row
    return padded


def _micro_batch(arrays: Mapping[str, NDArray[np.integer]], shifted: bool) -> MicroBatch:
    inputs = {name: torch.from_numpy(array.astype(np.int64)) for name, array in arrays.items()}
    labels = inputs["labels"].flatten()
    labelled = (labels != IGNORED).nonzero().flatten()
    return MicroBatch(inputs, labelled - int(shifted), labels[labelled])
