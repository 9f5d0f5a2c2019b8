"""Read, check and tokenize all of a job's data, once, before any worker starts."""

import datetime
import json
import math
import re
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from loadmaster.config.errors import InputError, Log
from loadmaster.config.job import Job
from loadmaster.config.pretrained.source import GENERATION_CONFIG, ModelSource
from loadmaster.data import cache
from loadmaster.data.columns import Recognise
from loadmaster.data.readers.sources import Part
from loadmaster.data.readers.splits import choose_parts, scores_the_training_data
from loadmaster.data.store import Rows, StoredSplit, count_examples, example_digests, select_examples
from loadmaster.data.summary import DataSummary, split_name
from loadmaster.data.tokenizing import DatasetTokenizer

_SPLITS = ("train", "held-out")
_RECORD = "record.json"


@dataclass(frozen=True)
class PreparedData:
    job: Job  # With its length filled in.
    train: StoredSplit
    held_out: StoredSplit | None
    summaries: list[DataSummary]
    tokenizer: Path  # To be saved with the result: the tokenizer or the processor, its template and its stop tokens.

    @property
    def has_media(self) -> bool:
        return any(summary.with_media for summary in self.summaries)


def tokenize_data(
    data: str,
    job: Job,
    source: ModelSource,
    tokenizer: Any,
    vocabulary: int,
    recognise: Recognise,
    folder: Path,
    log: Log,
    today: datetime.datetime | None,
) -> PreparedData:
    """Tokenize the data into `folder`, or copy it from the cache. `today` is the date that a chat template sees."""
    today, notices = today or datetime.datetime.now(), []

    def note(message: str) -> None:
        notices.append(message)
        log(message)

    chosen = choose_parts(data, job, note)
    splits = list(filter(None, chosen))
    if keeps_repeats := scores_the_training_data(*chosen):
        log("the data to score is the training data itself, so the score says nothing of other examples.")
    if job.keep_best and not (splits[1:] or job.eval_split):
        raise _nothing_to_compare("there is none")
    if warning := source.past_its_context(job.max_length):
        log(warning)
    names = [part.name for parts in splits for part in parts]
    key = cache.key(splits, job, source, tokenizer, vocabulary, today, folder)
    shutil.rmtree(folder := folder / "tokenized", ignore_errors=True)  # An earlier reading of the job may have left it.
    if cache.restore(key, folder):
        record = json.loads((folder / _RECORD).read_bytes())
        for notice in record["notices"]:
            log(_renamed(notice, dict(zip(record["names"], names, strict=True))))
    else:
        notices.clear()  # Those of choosing the parts are given anew each time.
        record = _tokenize(
            DatasetTokenizer(job, source, tokenizer, vocabulary, recognise, note, today, log), splits, tokenizer, folder
        )
        (folder / _RECORD).write_text(json.dumps(record | {"names": names, "notices": notices}))
        if not (record["processor"] or any(summary["with_media"] for summary in record["summaries"])):
            cache.save(key, folder)  # The key knows nothing of the files that records point to.
    summaries = [
        DataSummary(**fields | {"name": split_name(parts), "languages": tuple(fields["languages"] or ()) or None})
        for fields, parts in zip(record["summaries"], splits, strict=True)
    ]
    return _stored(folder, job, source, summaries, record["processor"], keeps_repeats, log)


def _tokenize(
    dataset_tokenizer: DatasetTokenizer, splits: list[list[Part]], tokenizer: Any, folder: Path
) -> dict[str, Any]:
    folder.mkdir()
    for name, parts in zip(_SPLITS, splits, strict=False):
        np.save(folder / f"{name}.npy", dataset_tokenizer.write(parts, folder / f"{name}.tokens"))
    if processor := dataset_tokenizer.processor:
        processor.tokenizer.chat_template = processor.tokenizer.chat_template or tokenizer.chat_template
    (processor or tokenizer).save_pretrained(folder / "tokenizer")
    if stop_ids := dataset_tokenizer.stop_ids:
        (folder / "tokenizer" / GENERATION_CONFIG).write_text(json.dumps({"eos_token_id": stop_ids}))
    return {"summaries": list(map(asdict, dataset_tokenizer.summaries)), "processor": processor is not None}


def _renamed(notice: str, names: dict[str, str]) -> str:
    """Put the files' present names in a notice, since they may have moved after they were tokenized."""
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(pattern, lambda found: names[found[0]], notice)


def _stored(
    folder: Path,
    job: Job,
    source: ModelSource,
    summaries: list[DataSummary],
    processor: bool,
    keeps_repeats: bool,
    log: Log,
) -> PreparedData:
    """Choose the rows of each split, and fill in the job's length."""
    train, *apart = (np.load(folder / f"{name}.npy") for name in _SPLITS[: len(summaries)])
    longest = max(int(rows[side].max()) for rows in (train, *apart) for side in ("inputs", "labels"))
    held_out = apart[0] if apart else train[:0]
    if not apart and isinstance(job.eval_split, float) and job.eval_split:
        train, held_out = _hold_out(train, job.eval_split, job.seed)
    if len(held_out) and not keeps_repeats:
        held_out = _without_repeats(held_out, train, job, log)

    def store(name: str, tokens: str, rows: Rows) -> StoredSplit:
        np.save(path := folder / f"{name}.npy", rows)
        return StoredSplit(
            tokens=str(folder / f"{tokens}.tokens"),
            rows=str(path),
            examples=count_examples(rows),
            processor=str(folder / "tokenizer") if processor else None,
            trust_remote_code=job.trust_remote_code,
            positions=source.position_limit,
        )

    return PreparedData(
        job=job.with_defaults(max_length=max(source.default_max_length, longest)),
        train=store("train", "train", train),
        held_out=store("held-out", "held-out" if apart else "train", held_out) if len(held_out) else None,
        summaries=summaries,
        tokenizer=folder / "tokenizer",
    )


def _hold_out(rows: Rows, amount: float, seed: int) -> tuple[Rows, Rows]:
    examples = count_examples(rows)
    count = math.ceil(round(amount * examples, 6)) if amount < 1 else int(amount)
    if count >= examples:
        raise InputError(
            f"--eval-split {amount:g} holds out {count} of {examples} examples, which leaves none to train on.",
            "hold out fewer.",
        )
    chosen = np.zeros(examples, dtype=bool)
    chosen[np.random.default_rng(seed).choice(examples, count, replace=False)] = True
    return select_examples(rows, ~chosen), select_examples(rows, chosen)


def _without_repeats(held_out: Rows, train: Rows, job: Job, log: Log) -> Rows:
    """Leave out the held-out examples that are trained on, since their score would measure memory."""
    repeated = np.isin(example_digests(held_out), example_digests(train))
    if repeated.all() and job.keep_best:
        raise _nothing_to_compare(f"all {len(repeated):,} held-out examples are in the training data too")
    if count := int(repeated.sum()):
        outcome = "nothing is scored" if repeated.all() else "they are left out of the score"
        log(f"{count:,} of {len(repeated):,} held-out examples are in the training data too, so {outcome}.")
    return select_examples(held_out, ~repeated)


def _nothing_to_compare(cause: str) -> InputError:
    return InputError(
        f"--keep-best needs held-out data to compare epochs on, but {cause}.",
        "hold out examples that are not trained on, with --eval-split 0.05 or --eval-data FILE.",
    )
