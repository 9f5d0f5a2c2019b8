"""Counting what becomes of a split's records, and saying so."""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loadmaster.config.errors import InputError, Log, listing
from loadmaster.data.encoding import Encoded, Ids
from loadmaster.data.readers.records import count_records
from loadmaster.data.readers.sources import Part
from loadmaster.data.schema.examples import Example

_MAX_UNUSED_NAMED = 20
_NOTABLE_UNKNOWN_SHARE = 0.02


@dataclass
class DataSummary:
    """What was read, and what became of it."""

    name: str
    formats: list[str] = field(default_factory=list)
    target_column: str | None = None
    languages: tuple[str, str] | None = None
    examples: int = 0  # Those that are used.
    cut: int = 0
    unlabelled: int = 0  # Left out: no labelled token remains.
    empty: int = 0  # Left out: a needed cell is empty.
    with_media: int = 0  # Of those that are used.
    lost: int = 0  # The labelled tokens of conversations and pairs that were cut.
    added_read: list[int] = field(default_factory=list)  # The tokenizer's added tokens that the inputs have.
    added_written: list[int] = field(default_factory=list)  # And those that the labels have.
    unused: dict[str, int] = field(default_factory=dict)  # How many records hold each thing that is not used.


class SummaryBuilder:
    """Fills in the summary of one split as its examples are tokenized."""

    def __init__(self, summary: DataSummary, tokenizer: Any) -> None:
        self.summary = summary
        self._added = np.array(sorted(tokenizer.get_added_vocab().values()), dtype=np.int64)
        self._unknown_id = None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id
        self._unknown = 0
        self._changes: Counter[str] = Counter()
        self._unused: Counter[str] = Counter()

    def add_examples(self, examples: list[Example], encoded: list[Encoded], kept: list[Encoded]) -> None:
        """Count a chunk of examples. `kept` are those of the sequences that have something to train on."""
        summary, used = self.summary, sum([not each.continues for each in kept])
        summary.cut += sum([each.cut for each in encoded])
        summary.lost += sum([each.lost for each in encoded])
        summary.unlabelled += sum([not each.continues for each in encoded]) - used
        self._changes.update([name for each in encoded for name in each.changes])
        self._unused.update(
            [name for each in (*examples, *encoded) if each.unused for name in dict.fromkeys(each.unused)]
        )
        summary.examples += used
        if any(each.media for each in kept):
            owners = itertools.accumulate(not each.continues for each in kept)
            summary.with_media += len({owner for owner, each in zip(owners, kept, strict=True) if each.media})

    def add_tokens(self, inputs: Ids, labels: Ids) -> None:
        for found, ids in ((self.summary.added_read, inputs), (self.summary.added_written, labels)):
            found[:] = sorted({*found, *self._added[np.isin(self._added, ids, kind="table")].tolist()})
        self._unknown += int(np.count_nonzero(labels == self._unknown_id)) if self._unknown_id is not None else 0

    def log_records(self, log: Log) -> None:
        summary = self.summary
        for change, count in self._changes.items():
            log(f"in {count_records(count)} of {summary.name}, {change}.")
        summary.unused = dict(self._unused.most_common(_MAX_UNUSED_NAMED))
        if summary.unused:
            named = "; ".join(f"{name} ({count_records(count)})" for name, count in summary.unused.items())
            more = len(self._unused) - len(summary.unused)
            log(f"not used from {summary.name}: {named}" + (f"; and {more:,} more." if more else "."))

    def log_unknown_tokens(self, labelled: int, log: Log) -> None:
        if (share := self._unknown / labelled) >= _NOTABLE_UNKNOWN_SHARE:
            log(
                f"{share:.0%} of the labelled tokens of {self.summary.name} are unknown to the tokenizer, "
                "so the model cannot learn to write them."
            )

    def nothing_left(self, max_length: int) -> InputError:
        summary = self.summary
        if summary.unlabelled and summary.cut:
            return InputError(
                f"{summary.name}: none of the {summary.unlabelled} examples has a labelled token "
                f"within --max-length {max_length}.",
                "raise --max-length, so that the responses fit after their prompts.",
            )
        if summary.unlabelled or summary.empty:
            return InputError(
                f"{summary.name}: read as {listing(summary.formats)}, {summary.empty} records have an empty cell "
                f"and {summary.unlabelled} have no response, which leaves no examples.",
                "fill them in, or name other columns with --source-column and --target-column.",
            )
        return InputError(f"{summary.name} is empty: found no records.", "give a file with at least one example.")


def split_name(parts: list[Part]) -> str:
    return ", ".join(part.name for part in parts[:3]) + (", ..." if len(parts) > 3 else "")
