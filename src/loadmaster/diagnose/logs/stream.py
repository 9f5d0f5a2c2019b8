"""Finding many literal cues in a stream, in one pass and in bounded memory."""

import re
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto

from ahocorasick_rs import BytesAhoCorasick

from loadmaster.diagnose.logs.smi import MEMORY_CUE, PARTIAL_CUES

CHUNK_BYTES = 2**19
BEFORE_BYTES = 2**15  # Room for the tracebacks of several ranks.
AFTER_BYTES = 2**14
_COLOUR = re.compile(rb"\x1b(?:\[[\d;?]{0,40}[A-Za-z]|\([A-Z])")
_LONGEST_COLOUR = 48
_STRAY = {b"\r": b"\n", b"\0": b"", "\ufeff".encode(): b"", "\xa0".encode(): b" "}
_MAX_COMMON = 8  # Each takes a pass of its own over the log. Further ones are sought only at its end.
_LAST_FEW, _LAST_AT_END = 4, 32


class Wanted(Enum):
    """Which further places of a cue the listener is to be told of."""

    ALL = auto()
    LAST = auto()  # It fills the log, so only the last few of each chunk.
    NONE = auto()


# Given a cue, the text, the cue's place in it and the text's place in the log.
Listener = Callable[[bytes, bytes, int, int], Wanted]


class CueStream:
    def __init__(self, cues: Iterable[bytes], listen: Listener) -> None:
        self._cues = list(cues)
        self._common: list[bytes] = []
        self._listen = listen
        self._automaton = BytesAhoCorasick(self._cues)
        self._longest = max(map(len, self._cues))
        self._held = b""  # What may be the start of a colour code.
        self._text = b""
        self._offset = 0  # Of `_text` in the log.
        self._searched = 0  # In `_text`.
        self.table = b""  # The text around the last row of an nvidia-smi table.
        self._whole_table = False
        self.ended = False

    def feed(self, data: bytes) -> None:
        data, self._held = self._held + data, b""
        if b"\x1b" in data:
            cut = data.rfind(b"\x1b", -_LONGEST_COLOUR)
            data, self._held = (data, b"") if cut < 0 else (data[:cut], data[cut:])
        self._append(data)
        if len(self._text) - self._searched >= 2 * AFTER_BYTES:
            self._search(len(self._text) - AFTER_BYTES)

    def close(self) -> None:
        self._append(self._held + b"\n")
        self.ended = True
        self._search(len(self._text))

    def _append(self, data: bytes) -> None:
        data = _COLOUR.sub(b"", data) if b"\x1b" in data else data
        for stray, plain in _STRAY.items():
            data = data.replace(stray, plain) if stray[:1] in data else data
        self._text += data

    def _search(self, end: int) -> None:
        text, start = self._text, self._searched
        unwanted: dict[int, Wanted] = {}
        part = text[start : end + self._longest]
        for index, at, _ in self._automaton.find_matches_as_indexes(part, overlapping=True) if self._cues else ():
            if start + at < end and index not in unwanted:
                wanted = self._listen(self._cues[index], text, start + at, self._offset)
                if wanted is not Wanted.ALL:
                    unwanted[index] = wanted
        if unwanted:  # A message that fills the log must not cost a call each time.
            self._common += [self._cues[index] for index, wanted in unwanted.items() if wanted is Wanted.LAST]
            self._cues = [cue for index, cue in enumerate(self._cues) if index not in unwanted]
            self._automaton = BytesAhoCorasick(self._cues)
        for cue in self._common[: None if self.ended else _MAX_COMMON]:
            places = _from_the_end(
                text, cue, 0 if self.ended else start, end, _LAST_AT_END if self.ended else _LAST_FEW
            )
            if any(self._listen(cue, text, at, self._offset) is Wanted.NONE for at in sorted(places)):
                self._common.remove(cue)
        if b"MiB" in part:
            row = part.rfind(MEMORY_CUE)
            self._whole_table |= row >= 0
            row = row if self._whole_table else max(map(part.rfind, PARTIAL_CUES))
            if row >= 0:
                self.table = text[max(0, start + row - BEFORE_BYTES) : start + row + AFTER_BYTES]
        dropped = max(0, end - BEFORE_BYTES)
        self._text, self._offset, self._searched = text[dropped:], self._offset + dropped, end - dropped


def _from_the_end(text: bytes, cue: bytes, start: int, end: int, count: int) -> Iterator[int]:
    """Yield the last `count` places from `start` and before `end` at which `cue` begins."""
    for _ in range(count):
        if (end := text.rfind(cue, start, end + len(cue) - 1)) < 0:
            return
        yield end
