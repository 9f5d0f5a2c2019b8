"""Tokenized examples on disk. Ranks map the same files, so the machine holds one copy at most."""

import functools
import hashlib
import struct
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadmaster.config.errors import RunError, first_line, listing
from loadmaster.config.pretrained.tokenizer import load_processor
from loadmaster.data.encoding import IGNORED, Encoded, Ids
from loadmaster.data.media.attachments import decode
from loadmaster.data.media.processing import ProcessorCall, Tensors, process, sampling_rate

# One row per sequence. From `start` bytes into the token file lie its inputs, its labels, its reference
# and its processor's call.
_FIELDS = ("start", "inputs", "labels", "labelled", "reference_bytes", "media_bytes", "media_size", "digest")
_ROW = np.dtype([(name, np.int64) for name in _FIELDS] + [("continues", np.bool_), ("window", np.bool_)])
_PACKED_ROW = struct.Struct(f"={len(_FIELDS)}q??")
_ID_BYTES = 4
_PROCESSING_THREADS = 4
_LONGEST_FORCED_START = 4  # A speech model's start, language, task and timestamp tokens.

Indices = NDArray[np.int64]
Rows = NDArray[np.void]


@dataclass(frozen=True)
class StoredSplit:
    """Some of the rows of a token file."""

    tokens: str
    rows: str
    examples: int
    processor: str | None = None  # Its folder, if the model is to be loaded with its towers.
    trust_remote_code: bool = False
    positions: int | None = None  # Past which the model cannot run.


def write_tokens(path: Path, sequences: Iterable[Encoded]) -> Rows:
    """Write the token file, and return its rows."""
    rows, start = bytearray(), 0
    with path.open("wb") as file:
        for each in sequences:
            reference = each.reference.encode()
            labelled = int(np.count_nonzero(each.labels != IGNORED))
            content = each.inputs.tobytes() + each.labels.tobytes() + reference
            digest = int.from_bytes(hashlib.sha256(content + each.media_digest).digest()[:8], signed=True)
            sizes = len(each.inputs), len(each.labels), labelled, len(reference), len(each.media), each.media_size
            rows += _PACKED_ROW.pack(start, *sizes, digest, each.continues, each.window)
            start += file.write(content + each.media + bytes(-(len(reference) + len(each.media)) % _ID_BYTES))
    return np.frombuffer(rows, dtype=_ROW)


def example_bounds(rows: Rows) -> Indices:
    """Find where each example's sequences start, and where the last one's end."""
    return np.append(np.flatnonzero(~rows["continues"]), len(rows))


def count_examples(rows: Rows) -> int:
    return int(np.count_nonzero(~rows["continues"]))


def example_digests(rows: Rows) -> Indices:
    """Hash each example's tokens and labels."""
    return np.add.reduceat(rows["digest"], example_bounds(rows)[:-1])


def select_examples(rows: Rows, chosen: NDArray[np.bool_]) -> Rows:
    """Keep the rows of the examples that are marked."""
    return rows[np.repeat(chosen, np.diff(example_bounds(rows)))]


def sequences_of(bounds: Indices, examples: Indices) -> Indices:
    """List the sequences of the given examples, in their order."""
    counts = bounds[examples + 1] - bounds[examples]
    return np.repeat(bounds[examples] + counts - np.cumsum(counts), counts) + np.arange(counts.sum())


class Examples:
    """A split, indexed by sequence. An example is several sequences where a chat template rewrites its history."""

    def __init__(self, split: StoredSplit) -> None:
        self.split = split
        self._bytes = np.memmap(split.tokens, dtype=np.uint8, mode="r")
        self._rows = np.load(split.rows, mmap_mode="r")
        self.input_lengths: Indices = self._rows["inputs"]
        self.label_lengths: Indices = self._rows["labels"]
        self.labelled: Indices = self._rows["labelled"]
        self.media_sizes: Indices = self._rows["media_size"]  # 0 for an example of text alone.

    def __len__(self) -> int:
        return len(self._rows)

    @functools.cached_property
    def bounds(self) -> Indices:
        return example_bounds(self._rows)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of what the model will see, in order. It does not depend on where or how the data was saved."""
        digest = hashlib.sha256(np.stack([self.input_lengths, self._rows["digest"]]).tobytes())
        digest.update(np.flatnonzero(self._rows["continues"]).tobytes())
        return digest.hexdigest()

    def lost_share(self, length: int, windows_too: bool) -> float:
        """Compute the share of the labelled tokens past `length`. A document's windows would only be shorter."""
        cut = (self.label_lengths > length) & (windows_too | ~self._rows["window"])
        lost = sum(int((self[index][1][length:] != IGNORED).sum()) for index in np.flatnonzero(cut).tolist())
        return float(lost / self.labelled.sum())

    @functools.cached_property
    def tokens_per_media(self) -> float:
        return int(self.input_lengths.max()) / max(int(self.media_sizes.max()), 1)

    @property
    def has_clips(self) -> bool:
        return any(each.kind == "audio" for each in self.call(self.lightest_media or 0).attachments)

    @property
    def lightest_media(self) -> int | None:
        attached = np.flatnonzero(self.media_sizes)
        return int(attached[self.media_sizes[attached].argmin()]) if len(attached) else None

    def __getitem__(self, index: int) -> tuple[Ids, Ids]:
        """Return the inputs and the labels."""
        start, inputs, labels, *_ = self._rows[index].item()
        ids = np.frombuffer(self._bytes, dtype=np.int32, count=inputs + labels, offset=start)
        return ids[:inputs], ids[inputs:]

    def generation_limit(self, max_length: int) -> int:
        """Return the most tokens to generate. It comes from the data alone, so scores do not depend on the plan."""
        start = _LONGEST_FORCED_START if self.split.processor else 1
        room = min(max_length, self.split.positions or max_length)
        return max(1, min(room - start, 2 * int(self.label_lengths.max())))

    def reference(self, index: int) -> str:
        start, inputs, labels, _, size, *_ = self._rows[index].item()
        start += (inputs + labels) * _ID_BYTES
        return self._bytes[start : start + size].tobytes().decode()

    def media(self, indices: Iterable[int]) -> list[Tensors]:
        """Run the processor on each example's images or clips."""
        processor = self.processor
        with ThreadPoolExecutor(_PROCESSING_THREADS) as threads:
            return list(threads.map(functools.partial(self._media, processor), indices))

    def call(self, index: int) -> ProcessorCall:
        start, inputs, labels, _, reference, size, *_ = self._rows[index].item()
        start += (inputs + labels) * _ID_BYTES + reference
        return ProcessorCall.from_bytes(self._bytes[start : start + size].tobytes()) if size else ProcessorCall((), {})

    @functools.cached_property
    def processor(self) -> Any:
        assert self.split.processor is not None
        return load_processor(self.split.processor, self.split.trust_remote_code)

    def _media(self, processor: Any, index: int) -> Tensors:
        call, (ids, _) = self.call(index), self[index]
        try:
            media = [(each.kind, decode(each, sampling_rate(processor))) for each in call.attachments]
            outputs = process(processor, media, call.options)
            again = outputs["input_ids"][0].numpy() if "input_ids" in outputs else ids
            if not np.array_equal(again[: len(ids)], ids[: len(again)]):  # Either may be the longer.
                raise ValueError("it gives other tokens now")
        except (OSError, ValueError, RuntimeError) as error:
            raise RunError(
                f"{listing(each.path for each in call.attachments)} changed during the run: {first_line(error)}",
                "put the file back as it was, and run the command again.",
            ) from error
        return outputs
