"""Which files of a folder are data, and the split that each one's path names."""

import fnmatch
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from loadmaster.data.media.attachments import kind_of_file
from loadmaster.data.readers.records import words_of
from loadmaster.data.readers.textfiles import file_type, uncompressed, unreadable

OTHER = "other"  # The split of the files whose own is in doubt.

SPLIT_WORDS = (
    dict.fromkeys(("train", "training", "trainset"), "train")
    | dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation", "heldout", "holdout"), "validation")
    | dict.fromkeys(("evals", "evaluations", "validations", "holdouts", "evalsets"), "validation")
    | dict.fromkeys(("valset", "validset", "devset", "evalset"), "validation")
    | dict.fromkeys(("test", "testing", "testset", "devtest", "tests", "testsets"), "test")
)
# These yield to a split's word that ends the name.
_ALSO_TOPICS = {"training", "testing", "tests", "evaluation", "evaluations", "dev"}
_FILLERS = {"data", "dataset", "set", "split", "part", "shard", "chunk", "of", "v"}
_HUB_SHARD = re.compile(r"((?:train|validation|test)_\w+)-\d{5}-of-\d{5}.*")

_NEVER_DATA = re.compile(
    r"\..*|~\$.*|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini|dataset_infos?\.json"
    r"|(?i:readme([._-][a-z]{2}([_-][a-z]{2})?)?|licen[cs]e|copying|notice)(?i:\.(txt|md|rst))?"
)
_ABOUT_THE_DATA = re.compile(
    r"((?i:readme)|LICEN[CS]E|COPYING|NOTICE)([._ -].*)?\.(?i:txt|md)"
    r"|(?i:(requirements(-dev)?|changelog|contributing|code_of_conduct|citation|data_?(set_)?(card|sheet))\.(txt|md))"
    r"|(AUTHORS|SOURCES|CREDITS|NOTES|TODO)\.(txt|md)|(?i:sample_?submission\.csv)"
)
# What a run writes to --out as it trains, and then as its result. Each counts only in a folder with one of its marks.
_RUN_MARKS = ("checkpoints/job.json", "incoming-*/checkpoints/job.json")
_RUN_FILES = (
    *("checkpoints/job.json", "checkpoints/at-step-[0-9]*", "snapshots/step-[0-9]*", "snapshots/best"),
    *("incoming-[0-9]*", "logs*/rank-[0-9]*.log", "tensorboard", "wandb"),
)
_MODEL_MARKS = ("tokenizer_config.json", "*.safetensors")
_MODEL_FILES = (
    *("config.json", "adapter_config.json", "generation_config.json", "*processor_config.json", "tokenizer.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json", "tekken.json"),
    *("chat_template.j*", "additional_chat_templates", "merges.txt", "*.model", "*.spm"),
    *("*.safetensors", "*.safetensors.index.json", "pytorch_model*.bin", "pytorch_model.bin.index.json"),
)
# Beside a model. It may be a word list, so it is named.
_VOCABULARY = re.compile(r"(target_)?vocab(-\w{3})?\.(json|txt)")
_RECORD_BYTES = 4096


def list_files(folder: Path, readable: Callable[[Path], bool]) -> tuple[list[Path], list[Path]]:
    """List the data files, and the other files that a user may have meant as data."""
    data: list[Path] = []
    others: list[Path] = []
    for path, of_a_model in _walk(folder, [], False, {folder.resolve()}):
        if readable(path) and not (of_a_model or _ABOUT_THE_DATA.fullmatch(path.name)):
            data.append(path)
        elif readable(path) or not (of_a_model or kind_of_file(path.name)):
            others.append(path)
    return data, others


def _walk(folder: Path, written: list[str], of_a_model: bool, seen: set[Path]) -> Iterator[tuple[Path, bool]]:
    """Give each file that no run wrote, and whether it may be a model's. Links are followed.

    `written` has the patterns, from `folder`, of what a run in a folder above it wrote.
    """
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise unreadable(folder, error) from None
    records = [path for path in (folder / "metrics.jsonl", folder / "run.json") if _is_run_record(path)]
    run, model = (any(any(folder.glob(mark)) for mark in marks) for marks in (_RUN_MARKS, _MODEL_MARKS))
    if model := model or folder / "run.json" in records:
        written, of_a_model = [*written, *_MODEL_FILES], of_a_model or len(seen) > 1
    if model or run or records:
        written = [*written, *_RUN_FILES]
    for entry in entries:
        path = folder / entry.name
        steps = (pattern.partition("/") for pattern in written)
        inside = [rest for first, _, rest in steps if fnmatch.fnmatchcase(entry.name, first)]
        if _NEVER_DATA.fullmatch(entry.name) or path in records or "" in inside:
            continue
        if not entry.is_dir():
            yield path, of_a_model or (model and bool(_VOCABULARY.fullmatch(entry.name)))
        elif path.resolve() not in seen:
            seen.add(path.resolve())
            yield from _walk(path, inside, of_a_model, seen)


def _is_run_record(path: Path) -> bool:
    """Distinguish our `metrics.jsonl` and `run.json` from a user's data of those names, by how they begin."""
    try:
        with path.open("rb") as file:
            start = file.read(_RECORD_BYTES)
        if path.name == "run.json":
            return bool(re.match(rb'\{\s*"version": \d+,\s*"model": ', start))
        first = json.loads(start.partition(b"\n")[0]) if start else {"step": 0}
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(first, dict) and "step" in first and not any(isinstance(v, str | list) for v in first.values())


@dataclass(frozen=True)
class _PathName:
    """What the name of a file or a folder says."""

    splits: frozenset[str]
    topic: tuple[str, ...]  # Its other words.
    first: bool  # A split's word opens it.
    last: bool

    @classmethod
    def read(cls, name: str) -> "_PathName":
        name = re.sub(r"(?i)(h[eo]ld)[ _-]?out", r"\1out", re.sub(r"\d+-of-\d+.*", "", name))
        name = re.sub(r"(?i)(?<![a-z])train(?=val|dev|test)", "train_", name)
        words = [word for word in words_of(name) if not (word.isdecimal() or word in _FILLERS)]
        marks = [index for index, word in enumerate(words) if word in SPLIT_WORDS]
        if last := len(words) - 1 in marks:
            marks = [index for index in marks[:-1] if words[index] not in _ALSO_TOPICS] + marks[-1:]
        topic = tuple(word for index, word in enumerate(words) if index not in marks)
        return cls(frozenset(SPLIT_WORDS[words[index]] for index in marks), topic, 0 in marks, last)


def name_splits(paths: list[Path]) -> list[str]:
    """Give the split of each of a folder's files, from paths relative to it.

    A split's word may also be part of a topic, as in `web-dev-questions`. It surely names the split if it stands
    alone, or if another name differs only in that word. The nearest name that is sure decides.
    """
    chains = [[_PathName.read(name) for name in names_of(path)] for path in paths]
    names = set(itertools.chain.from_iterable(chains))
    topics: dict[tuple[str, ...], set[frozenset[str]]] = {}
    for name in names:
        topics.setdefault(name.topic, set()).add(name.splits)

    def is_sure(name: _PathName) -> bool:
        counterparts = topics[name.topic] - {name.splits}
        paired = any(counterparts) or (counterparts and (name.first or name.last))
        return len(name.splits) == 1 and bool(paired or not name.topic)

    documents = [file_type(path) in {".txt", ".md"} for path in paths]
    library = sum(document and not chain[0].splits for document, chain in zip(documents, chains, strict=True)) > 1
    divided = any(name.splits == {"train"} and is_sure(name) for name in names)

    def is_title(name: _PathName, written: str) -> bool:
        """Distinguish `Basic Training`, `a_test_of_courage` and a manual's `training` from the names of splits."""
        if is_sure(name):
            return library and written.lower() == "training"
        marks = [word for word in written.split() if word.lower() in SPLIT_WORDS]
        in_a_phrase = (bool(marks) and all(map(str.istitle, marks))) or not (name.first or name.last)
        return (library and name.splits == {"train"}) or (in_a_phrase and not divided)

    for path, chain, document in zip(paths, chains, documents, strict=True):
        if document and is_title(chain[0], names_of(path)[0]):
            chain[0] = replace(chain[0], splits=frozenset())
    names = set(itertools.chain.from_iterable(chains))
    named_train = any(name.splits == {"train"} and (is_sure(name) or name.last) for name in names)
    if all(chain[0].splits for chain in chains):  # As `train_full` beside `test_small`.
        named_train = named_train or any(chain[0].splits == {"train"} for chain in chains)

    def split_of(chain: list[_PathName]) -> str:
        marked = [name for name in chain if name.splits]
        sure = [split for name in marked if is_sure(name) for split in name.splits]
        if not marked:
            return OTHER if named_train else "train"
        nearest = marked[0]
        if sure[:1] == ["train"] and (len(set(sure)) > 1 or len(nearest.splits) > 1):  # As test/train.jsonl.
            return OTHER
        if sure:
            # `training/sft_val.jsonl` may well be held out, whatever its folder says.
            return OTHER if sure[0] == "train" and nearest.splits != {"train"} and nearest.last else sure[0]
        if all(name.splits == {"train"} for name in marked):
            return "train"
        held_out = len(nearest.splits) == 1 and nearest.splits != {"train"} and (nearest.first or nearest.last)
        return min(nearest.splits) if held_out and named_train else OTHER

    shards = [_HUB_SHARD.fullmatch(path.name) for path in paths]
    splits = [shard[1] if shard else split_of(chain) for shard, chain in zip(shards, chains, strict=True)]
    # Among a manual's pages, `testing.md` and `dev/` are topics as likely as not.
    pages = (file_type(path) == ".md" and not named_train for path in paths)
    return [OTHER if page and split != "train" else split for page, split in zip(pages, splits, strict=True)]


def splits_named(name: str) -> set[str]:
    return {SPLIT_WORDS[word] for word in words_of(name) if word in SPLIT_WORDS}


def names_of(path: Path) -> list[str]:
    """List a file's own name without its extensions, and then its folders', the nearest first."""
    return [uncompressed(path).stem, *reversed(path.parent.parts)]
