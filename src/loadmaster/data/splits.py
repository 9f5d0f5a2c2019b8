"""Which parts of the data are trained on, and which are held out."""

from collections.abc import Callable

from loadmaster.data.sources import Part, open_splits
from loadmaster.errors import InputError, listing
from loadmaster.job import Job


def choose_parts(data: str, job: Job, tell: Callable[[str], None]) -> tuple[list[Part], list[Part]]:
    splits = open_splits(data, job)
    train_parts, held_out_parts = _choose_parts(data, splits, job)
    if unused := [part.name for parts in splits.values() for part in parts if part not in train_parts + held_out_parts]:
        tell(f"neither trained on nor held out: {', '.join(unused[:8])}{', ...' * (len(unused) > 8)}.")
    return train_parts, held_out_parts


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
