"""Read, check and tokenize all of a job's data, once, before any worker starts."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from loadmaster.data.encoding import IGNORED, CausalEncoder, Encoded, EncoderDecoderEncoder
from loadmaster.data.examples import Example
from loadmaster.data.formats import recognise
from loadmaster.data.languages import set_languages
from loadmaster.data.sources import Part, open_splits
from loadmaster.data.store import StoredSplit, write_tokens
from loadmaster.errors import InputError, listing
from loadmaster.job import Job
from loadmaster.models.source import ModelSource

_EXAMPLES_AT_ONCE = 512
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


@dataclass(frozen=True)
class PreparedData:
    train: StoredSplit
    held_out: StoredSplit | None
    summaries: list[DataSummary]


def prepare_data(data: str, job: Job, source: ModelSource, folder: Path, tell: Callable[[str], None]) -> PreparedData:
    train_parts, held_out_parts = _choose_parts(data, job)
    if job.keep_best and not (held_out_parts or job.eval_split):
        raise InputError(
            "--keep-best needs held-out data to compare epochs on.",
            "add --eval-split 0.05 or --eval-data FILE.",
        )
    tokenized = [
        _Tokenized(parts, job, source, folder / f"{name}.tokens", tell)
        for name, parts in (("train", train_parts), ("held-out", held_out_parts))
        if parts
    ]
    train, other = tokenized[0], tokenized[-1]
    train_rows, held_out_rows = train.rows, other.rows if held_out_parts else None
    if isinstance(job.eval_split, float) and job.eval_split:
        train_rows, held_out_rows = _hold_out(train.rows, job.eval_split, job.seed)
    return PreparedData(
        _store(train.path, folder / "train.npy", train_rows),
        None if held_out_rows is None else _store(other.path, folder / "held-out.npy", held_out_rows),
        [each.summary for each in tokenized],
    )


def _choose_parts(data: str, job: Job) -> tuple[list[Part], list[Part]]:
    splits = open_splits(data, job)
    train = _split(data, splits, "train" if len(splits) > 1 else next(iter(splits)))
    if job.eval_data:
        data, splits = job.eval_data, open_splits(job.eval_data, job)
        usual = next((name for name in ("validation", "test") if name in splits), next(iter(splits)))
        return train, _split(data, splits, str(job.eval_split or usual))
    if isinstance(job.eval_split, str):
        return train, _split(data, splits, job.eval_split)
    return train, splits.get("validation", []) if job.eval_split is None and len(splits) > 1 else []


def _split(data: str, splits: dict[str, list[Part]], name: str) -> list[Part]:
    if name not in splits:
        raise InputError(
            f"{data} has no split {name!r}; found {listing(splits)}.",
            "give the file to train on as DATA, and hold out with --eval-data FILE or --eval-split 0.05.",
        )
    return splits[name]


def _hold_out(rows: NDArray[np.void], amount: float, seed: int) -> tuple[NDArray[np.void], NDArray[np.void]]:
    count = math.ceil(round(amount * len(rows), 6)) if amount < 1 else int(amount)
    if count >= len(rows):
        raise InputError(
            f"--eval-split {amount:g} holds out {count} of {len(rows)} examples, which leaves none to train on.",
            "hold out fewer.",
        )
    chosen = np.zeros(len(rows), dtype=bool)
    chosen[np.random.default_rng(seed).choice(len(rows), count, replace=False)] = True
    return rows[~chosen], rows[chosen]


def _store(tokens: Path, path: Path, rows: NDArray[np.void]) -> StoredSplit:
    np.save(path, rows)
    return StoredSplit(str(tokens), str(path), len(rows))


class _Tokenized:
    """The parts of one split, streamed through the tokenizer into a token file."""

    def __init__(
        self, parts: list[Part], job: Job, source: ModelSource, path: Path, tell: Callable[[str], None]
    ) -> None:
        assert job.max_length is not None
        self._job, self._source, self.path = job, source, path
        encoder = EncoderDecoderEncoder if source.encoder_decoder else CausalEncoder
        self._encoder = encoder(source.tokenizer, job.max_length)
        self._limits = source.position_limit or math.inf, source.vocabulary or math.inf
        tokenizer = source.tokenizer
        self._unknown_id = None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id
        self._unknown = 0
        self.summary = DataSummary(", ".join(part.name for part in parts[:3]) + ", ..." * (len(parts) > 3))
        self.rows = write_tokens(path, (example for part in parts for example in self._encode(part)))
        self.summary.examples = len(self.rows)
        if not len(self.rows):
            raise self._nothing_left()
        if (share := self._unknown / self.rows["labelled"].sum()) >= _NOTABLE_UNKNOWN_SHARE:
            tell(
                f"{share:.0%} of the labelled tokens of {self.summary.name} are unknown to the tokenizer, "
                "so the model cannot learn to write them."
            )

    def _encode(self, part: Part) -> Iterator[Encoded]:
        examples = self._examples(part)
        while some := list(itertools.islice(examples, _EXAMPLES_AT_ONCE)):
            for example in self._encoder.encode(some):
                self.summary.cut += example.cut
                if len(example.inputs) and (example.labels != IGNORED).any():
                    self._check(example)
                    self._unknown += int(np.count_nonzero(example.labels == self._unknown_id))
                    yield example
                else:
                    self.summary.unlabelled += 1

    def _examples(self, part: Part) -> Iterator[Example]:
        columns = None
        for record in part.read():
            if columns is None:
                columns = recognise(record, self._job, self._source.encoder_decoder)
                self.summary.formats = list(dict.fromkeys([*self.summary.formats, columns.describe(record)]))
                self.summary.target_column = columns.target
                if self._source.encoder_decoder:
                    self.summary.languages = set_languages(self._source.tokenizer, self._job, columns)
            if example := columns.example(record, self._job.source_prefix or ""):
                yield example
            else:
                self.summary.empty += 1

    def _check(self, example: Encoded) -> None:
        """On a GPU, either fault would be a bare device-side assert in the middle of the run."""
        positions, vocabulary = self._limits
        if (length := max(len(example.inputs), len(example.labels))) > positions:
            raise InputError(
                f"{example.where}: this example has {length} tokens, but the model has {positions} positions.",
                f"give --max-length {positions} or less.",
            )
        if (largest := int(max(example.inputs.max(), example.labels.max()))) >= vocabulary:
            token = self._source.tokenizer.convert_ids_to_tokens(largest)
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
