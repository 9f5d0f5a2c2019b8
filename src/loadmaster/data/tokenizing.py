"""Streaming the parts of a split through the tokenizer into a token file."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadmaster.data.chat import PLAIN_TEMPLATE
from loadmaster.data.columns import recognise
from loadmaster.data.encoding import IGNORED, CausalEncoder, Encoded, EncoderDecoderEncoder
from loadmaster.data.examples import Chat, Example
from loadmaster.data.formats import Format
from loadmaster.data.languages import set_languages, use_languages
from loadmaster.data.records import Record
from loadmaster.data.sources import Part
from loadmaster.data.store import write_tokens
from loadmaster.errors import InputError, listing
from loadmaster.job import Job
from loadmaster.models.source import ModelSource

_EXAMPLES_AT_ONCE = 512
_EXAMPLES_BETWEEN_NOTICES = 250_000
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


class Tokenizing:
    """The first file that is read sets the direction of the columns and the languages for all the others."""

    def __init__(self, job: Job, source: ModelSource, tokenizer: Any, tell: Callable[[str], None]) -> None:
        assert job.max_length is not None
        self._job, self._source, self._tokenizer, self._tell = job, source, tokenizer, tell
        encoder = EncoderDecoderEncoder if source.encoder_decoder else CausalEncoder
        self._encoder = encoder(tokenizer, job.max_length)
        self._limits = source.position_limit or math.inf, source.vocabulary or math.inf
        self._unknown_id = None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id
        self._first_format: Format | None = None
        self.summaries: list[DataSummary] = []

    def write(self, parts: list[Part], path: Path) -> NDArray[np.void]:
        """Returns the rows of the token file. The split to train on comes first."""
        self.summary = DataSummary(", ".join(part.name for part in parts[:3]) + ", ..." * (len(parts) > 3))
        self.summaries.append(self.summary)
        self._unknown = 0
        rows = write_tokens(path, (example for part in parts for example in self._encode(part)))
        if not len(rows):
            raise self._nothing_left()
        if languages := self.summaries[0].languages:
            use_languages(self._tokenizer, languages)
        if (share := self._unknown / rows["labelled"].sum()) >= _NOTABLE_UNKNOWN_SHARE:
            self._tell(
                f"{share:.0%} of the labelled tokens of {self.summary.name} are unknown to the tokenizer, "
                "so the model cannot learn to write them."
            )
        return rows

    def _encode(self, part: Part) -> Iterator[Encoded]:
        examples, training = self._examples(part), len(self.summaries) == 1
        while some := list(itertools.islice(examples, _EXAMPLES_AT_ONCE)):
            if (
                training
                and isinstance(some[0], Chat)
                and not (self._tokenizer.chat_template or self._source.encoder_decoder)
            ):
                self._tokenizer.chat_template = PLAIN_TEMPLATE
            for example in self._encoder.encode(some):
                self.summary.cut += example.cut
                if not len(example.inputs) or (example.labels == IGNORED).all():
                    self.summary.unlabelled += 1
                    continue
                self._check(example)
                self._unknown += int(np.count_nonzero(example.labels == self._unknown_id))
                self.summary.examples += 1
                if self.summary.examples % _EXAMPLES_BETWEEN_NOTICES == 0:
                    self._tell(f"{self.summary.examples:,} examples of {self.summary.name} are tokenized.")
                yield example

    def _examples(self, part: Part) -> Iterator[Example]:
        columns = None
        for record in part.read():
            columns = columns or self._format(record)
            if example := columns.example(record, self._job.source_prefix or ""):
                yield example
            else:
                self.summary.empty += 1

    def _format(self, first: Record) -> Format:
        summary, earlier = self.summary, self._first_format
        reused = earlier if earlier and earlier.source and earlier.suits(first) else None
        columns = reused or recognise(first, self._job, self._source.encoder_decoder)
        self._first_format = earlier or columns
        summary.formats = list(dict.fromkeys([*summary.formats, columns.describe(first)]))
        summary.target_column = summary.target_column or columns.target
        languages = set_languages(self._tokenizer, self._job, columns) if self._source.encoder_decoder else None
        summary.languages = summary.languages or languages
        trained = self.summaries[0].languages
        if languages and trained and summary is not self.summaries[0] and languages[1] != trained[1]:
            raise InputError(
                f"{first.where}: the held-out target is {languages[1]}, but the model learns to write {trained[1]}.",
                "hold out data of the same target language.",
            )
        return columns

    def _check(self, example: Encoded) -> None:
        """On a GPU, either fault would be a bare device-side assert in the middle of the run."""
        positions, vocabulary = self._limits
        if (length := max(len(example.inputs), len(example.labels))) > positions:
            raise InputError(
                f"{example.where}: this example has {length} tokens, but the model has {positions} positions.",
                f"give --max-length {positions} or less.",
            )
        if (largest := int(max(example.inputs.max(), example.labels.max()))) >= vocabulary:
            token = self._tokenizer.convert_ids_to_tokens(largest)
            raise InputError(
                f"{example.where}: the token {token!r} has id {largest}, but the model embeds {vocabulary} ids.",
                "use the model's own tokenizer, or save the model again after resize_token_embeddings.",
            )

    def _nothing_left(self) -> InputError:
        summary = self.summary
        if summary.unlabelled and summary.cut:
            return InputError(
                f"{summary.name}: none of the {summary.unlabelled} examples has a labelled token "
                f"within --max-length {self._job.max_length}.",
                "raise --max-length, so that the responses fit after their prompts.",
            )
        if summary.unlabelled or summary.empty:
            return InputError(
                f"{summary.name}: read as {listing(summary.formats)}, {summary.empty} records have an empty cell "
                f"and {summary.unlabelled} have no response, which leaves no examples.",
                "fill them in, or name other columns with --source-column and --target-column.",
            )
        return InputError(f"{summary.name} is empty: found no records.", "give a file with at least one example.")
