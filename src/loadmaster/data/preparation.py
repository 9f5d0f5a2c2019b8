"""Read, check and tokenize all of a job's data, once, before any worker starts."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadmaster.data.sources import Part, open_splits
from loadmaster.data.store import StoredSplit
from loadmaster.data.tokenizing import DataSummary, Tokenizing
from loadmaster.errors import InputError, listing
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
    data: str, job: Job, source: ModelSource, tokenizer: Any, folder: Path, tell: Callable[[str], None]
) -> PreparedData:
    splits = open_splits(data, job)
    train_parts, held_out_parts = _choose_parts(data, splits, job)
    if unused := [part.name for parts in splits.values() for part in parts if part not in train_parts + held_out_parts]:
        tell(f"neither trained on nor held out: {', '.join(unused[:8])}{', ...' * (len(unused) > 8)}.")
    if job.keep_best and not (held_out_parts or job.eval_split):
        raise InputError(
            "--keep-best needs held-out data to compare epochs on.",
            "add --eval-split 0.05 or --eval-data FILE.",
        )
    tokenizing = Tokenizing(job, source, tokenizer, tell)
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


def _choose_parts(data: str, splits: dict[str, list[Part]], job: Job) -> tuple[list[Part], list[Part]]:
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
