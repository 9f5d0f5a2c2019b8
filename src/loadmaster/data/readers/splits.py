"""Which parts of the data are trained on, and which are held out."""

import shlex
from pathlib import Path

from loadmaster.config.errors import InputError, Log, listing, suggestion
from loadmaster.config.job import Job
from loadmaster.data.readers.folders import OTHER, splits_named
from loadmaster.data.readers.sources import Part, list_paths, open_splits

_Splits = dict[str, list[Part]]


def choose_parts(data: str, job: Job, log: Log) -> tuple[list[Part], list[Part]]:
    """Give the parts to train on and those to hold out, and name the others."""
    splits = open_splits(data, job, log)
    found, held_out = _every(splits), []
    if job.eval_data:
        of_eval_data = open_splits(job.eval_data, job, log)
        found += _every(of_eval_data)
        held_out = _split(job.eval_data, of_eval_data, str(job.eval_split or _usual_held_out(of_eval_data)))
    elif isinstance(job.eval_split, str):
        held_out = _split(data, splits, job.eval_split)
    rest = {name: kept for name, parts in splits.items() if (kept := _without(parts, held_out))}
    name = job.train_split or _usual_train(data, rest if "train" in rest else splits)
    train = _split(data, splits, name)
    train = _without(train, held_out) or train  # Where all is held out too, the repeats are counted later.
    if not job.eval_data and job.eval_split is None:
        twin = splits.get(name.replace("train", "validation")) if "train" in name else None
        held_out = _without(twin or splits.get("validation", []), train)
    if unused := _without(found, train + held_out):
        log(f"neither trained on nor held out: {list_paths(dict.fromkeys(part.name for part in unused))}.")
    return train, held_out


def scores_the_training_data(train: list[Part], held_out: list[Part]) -> bool:
    """Say whether the user has named the very files that are trained on as those to score."""
    return bool(held_out) and not _without(held_out, train)


def _usual_train(data: str, splits: _Splits) -> str:
    """Choose the split to train on, or refuse where that would be a guess."""
    (first, *others), parts = splits, _every(splits)
    if len(parts) > 1 and (doubtful := [part.name for part in splits.get(OTHER, []) if part.aliases]):
        choices = f"--train-split train+{OTHER} trains on them, and --train-split train leaves them out"
        named = [part.name for part in splits.get("train", []) if "train" in splits_named(" ".join(part.aliases))]
        raise InputError(
            f"it is unclear whether to train on {list_paths(doubtful)}, or to hold them out."
            + (f" Only these are named for training: {list_paths(named)}." if named else ""),
            "put them in a folder named train, validation or test. Or "
            f"{choices if 'train' in splits else f'--train-split {OTHER} trains on them'}.",
        )
    if "train" in splits:
        return "train"
    trainable = [name for name in splits if splits_named(name) <= {"train"}]
    if trainable and not others:
        return first
    raise InputError(
        f"{data} has no split 'train'; found {listing(splits)}.",
        f"choose one, as in --train-split {shlex.quote((trainable or [first])[0])}. Join several with +.",
    )


def _usual_held_out(splits: _Splits) -> str:
    if usual := next((name for name in ("validation", "test") if name in splits), None):
        return usual
    named = (name for name in splits if splits_named(name) & {"validation", "test"})
    return next(named, "all" if splits.keys() <= {"train", OTHER} else next(iter(splits)))


def _split(data: str, splits: _Splits, names: str) -> list[Part]:
    """Find the parts of a split, of a file or folder of that name, of several joined with +, or of `all`."""
    every, chosen = _every(splits), set[str]()
    for name in [names] if names in splits else names.split("+"):
        parts = splits.get(name) or [part for part in every if name == "all" or name in part.aliases]
        if not parts:
            raise InputError(
                f"{data} has no split {name!r}; found {listing(splits)}.{suggestion(name, splits)}",
                "name one of those, or give the file to train on as DATA, "
                "and hold out with --eval-data FILE or --eval-split 0.05.",
            )
        chosen |= {part.name for part in parts}
    return [part for part in every if part.name in chosen]


def _every(splits: _Splits) -> list[Part]:
    return [part for parts in splits.values() for part in parts]


def _without(parts: list[Part], others: list[Part]) -> list[Part]:
    """Leave out the others, also where another path leads to the same file."""
    taken = {Path(part.name).resolve() for part in others}
    return [part for part in parts if Path(part.name).resolve() not in taken]
