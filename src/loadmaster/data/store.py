"""Tokenized examples on disk. Ranks map the same files, so the machine holds one copy at most."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from loadmaster.data.encoding import IGNORED, Encoded, Ids

# One row per example. From `start` bytes into the token file lie its inputs, its labels and its reference.
_FIELDS = ("start", "inputs", "labels", "labelled", "reference_bytes")
_ROW = np.dtype([(name, np.int64) for name in _FIELDS])
_ID_BYTES = 4

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class StoredSplit:
    """Some of the rows of a token file."""

    tokens: str
    rows: str
    examples: int


def write_tokens(path: Path, examples: Iterable[Encoded]) -> NDArray[np.void]:
    """Write the token file, and return its rows."""
    rows = array("q")
    with path.open("wb") as file:
        for example in examples:
            reference = example.reference.encode()
            labelled = int(np.count_nonzero(example.labels != IGNORED))
            rows.extend((file.tell(), len(example.inputs), len(example.labels), labelled, len(reference)))
            alignment = bytes(-len(reference) % _ID_BYTES)
            file.write(example.inputs.tobytes() + example.labels.tobytes() + reference + alignment)
    return np.frombuffer(rows, dtype=_ROW)


class Examples:
    def __init__(self, split: StoredSplit) -> None:
        self._bytes = np.memmap(split.tokens, dtype=np.uint8, mode="r")
        self._rows = np.load(split.rows, mmap_mode="r")
        self.input_lengths: Indices = self._rows["inputs"]
        self.label_lengths: Indices = self._rows["labels"]
        self.labelled: Indices = self._rows["labelled"]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Ids, Ids]:
        """The inputs and the labels."""
        start, inputs, labels, _, _ = self._rows[index].item()
        ids = np.frombuffer(self._bytes, dtype=np.int32, count=inputs + labels, offset=start)
        return ids[:inputs], ids[inputs:]

    def generation_limit(self, max_length: int) -> int:
        """The most tokens to generate. It comes from the data alone, so scores do not depend on the plan."""
        return min(max_length - 1, 2 * int(self.label_lengths.max()))

    def reference(self, index: int) -> str:
        start, inputs, labels, _, size = self._rows[index].item()
        start += (inputs + labels) * _ID_BYTES
        return self._bytes[start : start + size].tobytes().decode()
