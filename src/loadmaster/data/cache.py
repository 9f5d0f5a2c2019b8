"""Folders of tokenized data, kept by a key of all that went into them, so that nothing is tokenized twice.

An entry is copied in and out. So the cache can be deleted at any time, and a damaged entry only costs its work again.
"""

import contextlib
import datetime
import hashlib
import json
import re
import shutil
import tempfile
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from loadmaster.config.files import cache_folder, checksum_of
from loadmaster.config.job import Job
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.data.readers.sources import Part
from loadmaster.data.render.override import read_template

MAX_BYTES = 16 * 2**30
MIN_ENTRY_BYTES = 2**22  # Less is tokenized in a few seconds.
_CHECKSUMS = "checksums.json"
_LIBRARIES = ("transformers", "tokenizers", "jinja2")
# These change no token, or count by the content that they name. A field that is not listed is in the key.
_UNRELATED_FIELDS = {
    *("method", "batch_size", "epochs", "steps", "lr", "weight_decay", "warmup", "schedule", "max_grad_norm"),
    *("seed", "shuffle", "precision", "optimizer", "lora_rank", "lora_alpha", "lora_dropout", "lora_targets"),
    *("keep_best", "save_every", "report_to", "overwrite"),
    *("adapter", "revision", "chat_template", "train_split", "eval_data", "eval_split"),
}


def key(
    splits: list[list[Part]],
    job: Job,
    source: ModelSource,
    tokenizer: Any,
    vocabulary: int,
    today: datetime.datetime,
    scratch: Path,
) -> str:
    """Hash the data, the tokenizer, the template, the flags and the code, each by its content."""
    with tempfile.TemporaryDirectory(dir=scratch) as saved:
        tokenizer.save_pretrained(saved)
        tokenizer_files = _digests(Path(saved), "*")
    template = read_template(job.chat_template) if job.chat_template else tokenizer.chat_template
    facts = [
        [[(Path(part.name).suffixes, part.digest()) for part in parts] for parts in splits],
        [tokenizer_files, template, _dates(str(template), today)],
        {name: value for name, value in asdict(job).items() if name not in _UNRELATED_FIELDS},
        [source.config.to_json_string(), vocabulary],
        [_digests(Path(__file__).parent.with_name(package), "*.py") for package in ("data", "tasks")],
        list(map(version, _LIBRARIES)),
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def _dates(template: str, today: datetime.datetime) -> list[str]:
    """Write `today` as finely as the template can, so that one that prints no time keeps its entry all day."""
    return list(map(today.strftime, re.findall(r"%[-_0^]?[A-Za-z]", template))) if "strftime_now" in template else []


def restore(key: str, folder: Path) -> bool:
    """Copy the entry to `folder`, which must not exist, if it is there and whole."""
    entry = _root() / key
    with contextlib.suppress(OSError, ValueError):
        shutil.copytree(entry, folder, ignore=shutil.ignore_patterns(_CHECKSUMS), copy_function=shutil.copyfile)
        if _checksums(folder) == json.loads((entry / _CHECKSUMS).read_bytes()):
            entry.touch()
            return True
    shutil.rmtree(folder, ignore_errors=True)
    return False


def save(key: str, folder: Path) -> None:
    """Copy `folder` into the cache, in place of the entries that were used longest ago. A failure only costs time."""
    size, root = _size(folder), _root()
    if size < MIN_ENTRY_BYTES:
        return
    with contextlib.suppress(OSError):
        root.mkdir(mode=0o700, parents=True, exist_ok=True)  # Tokens are the user's text.
        shutil.rmtree(root / key, ignore_errors=True)
        entries = {entry: _size(entry) for entry in sorted(root.iterdir(), key=lambda entry: entry.stat().st_mtime)}
        # The run's own files and the model's weights may have to go on the same disk.
        room = min(MAX_BYTES, (shutil.disk_usage(root).free + sum(entries.values())) // 10)
        if size > room:
            return
        while sum(entries.values()) + size > room:
            del entries[oldest := next(iter(entries))]
            shutil.rmtree(oldest, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=root, suffix=".partial") as partial:
            copy = Path(shutil.copytree(folder, Path(partial, key)))
            (copy / _CHECKSUMS).write_text(json.dumps(_checksums(folder)))
            copy.replace(root / key)


def _root() -> Path:
    return cache_folder() / "tokens"


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def _digests(folder: Path, pattern: str) -> list[str]:
    return [hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(folder.rglob(pattern)) if path.is_file()]


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in _files(folder))


def _checksums(folder: Path) -> dict[str, int]:
    return {str(path.relative_to(folder)): checksum_of(path)[1] for path in _files(folder)}
