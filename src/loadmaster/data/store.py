"""Tokenized examples on disk. Ranks map the same files, so the machine holds one copy at most."""

import hashlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from loadmaster.data.encoding import IGNORED, Encoded, Ids

# One row per example. From `start` bytes into the token file lie its inputs, its labels and its reference.
_FIELDS = ("start", "inputs", "labels", "labelled", "reference_bytes", "digest")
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
            content = example.inputs.tobytes() + example.labels.tobytes() + reference
            digest = int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)
            rows.extend((file.tell(), len(example.inputs), len(example.labels), labelled, len(reference), digest))
            file.write(content + bytes(-len(reference) % _ID_BYTES))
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

    @property
    def digest(self) -> str:
        """Of what the model will see, in order. It does not depend on where or how the data was saved."""
        return hashlib.sha256(np.stack([self.input_lengths, self._rows["digest"]]).tobytes()).hexdigest()

    def __getitem__(self, index: int) -> tuple[Ids, Ids]:
        """The inputs and the labels."""
        start, inputs, labels, *_ = self._rows[index].item()
        ids = np.frombuffer(self._bytes, dtype=np.int32, count=inputs + labels, offset=start)
        return ids[:inputs], ids[inputs:]

    def generation_limit(self, max_length: int) -> int:
        """The most tokens to generate. It comes from the data alone, so scores do not depend on the plan."""
        return min(max_length - 1, 2 * int(self.label_lengths.max()))

    def reference(self, index: int) -> str:
        start, inputs, labels, _, size, *_ = self._rows[index].item()
        start += (inputs + labels) * _ID_BYTES
        return self._bytes[start : start + size].tobytes().decode()
