"""Read, check and tokenize all of a job's data, once, before any worker starts."""

import datetime
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadmaster.data.splits import choose_parts
from loadmaster.data.store import StoredSplit
from loadmaster.data.tokenizing import DataSummary, Tokenizing
from loadmaster.errors import InputError
from loadmaster.job import Job
from loadmaster.models.source import ModelSource


@dataclass(frozen=True)
class PreparedData:
    train: StoredSplit
    held_out: StoredSplit | None
    summaries: list[DataSummary]
    processor: Any = None  # To be saved with the result in place of the tokenizer, which it holds.

    @property
    def has_media(self) -> bool:
        return any(summary.with_media for summary in self.summaries)


def prepare_data(
    data: str,
    job: Job,
    source: ModelSource,
    tokenizer: Any,
    folder: Path,
    tell: Callable[[str], None],
    today: datetime.datetime | None = None,
) -> PreparedData:
    """Tokenize the data into `folder`. `today` is the date that a chat template sees, by default the present."""
    train_parts, held_out_parts = choose_parts(data, job, tell)
    if job.keep_best and not (held_out_parts or job.eval_split):
        raise InputError(
            "--keep-best needs held-out data to compare epochs on.",
            "add --eval-split 0.05 or --eval-data FILE.",
        )
    tokenizing = Tokenizing(job, source, tokenizer, tell, today)
    tokens = held_out_tokens = folder / "train.tokens"
    rows, held_out_rows = tokenizing.write(train_parts, tokens), None
    if held_out_parts:
        held_out_tokens = folder / "held-out.tokens"
        held_out_rows = tokenizing.write(held_out_parts, held_out_tokens)
    elif isinstance(job.eval_split, float) and job.eval_split:
        rows, held_out_rows = _hold_out(rows, job.eval_split, job.seed)
    if processor := tokenizing.processor:
        processor.tokenizer.chat_template = processor.tokenizer.chat_template or tokenizer.chat_template
        processor.save_pretrained(folder / "processor")

    def store(tokens: Path, name: str, rows: NDArray[np.void]) -> StoredSplit:
        np.save(folder / name, rows)
        saved = str(folder / "processor") if processor else None
        return StoredSplit(
            str(tokens), str(folder / name), len(rows), saved, job.trust_remote_code, source.position_limit
        )

    held_out = None if held_out_rows is None else store(held_out_tokens, "held-out.npy", held_out_rows)
    return PreparedData(store(tokens, "train.npy", rows), held_out, tokenizing.summaries, processor)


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
