"""The saved models in `--out`, a result and its snapshots: which files are theirs, and how each gets its name."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path

from loadmaster.config.files import load_json
from loadmaster.config.ownership import RECORD, files_in, move, unchanged_files, write_record, write_through
from loadmaster.training.resumption import read_origin
from loadmaster.training.run import RUN_FILE

LOGS = "logs"
SNAPSHOTS = "snapshots"
BEST = "best"
_SNAPSHOT = re.compile(rf"step-\d+|{BEST}")
_UNFINISHED_SNAPSHOT = re.compile(rf"\.({_SNAPSHOT.pattern})\.(new|old|partial)")  # The first format's is the last.
_MODEL = ("config.json", "model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
_BESIDE_EITHER = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "processor_config.json",
)
_VOCABULARIES = ("vocab.json", "vocab.txt", "merges.txt", "*.spm", "sentencepiece.bpe.model", "spiece.model")
_ONLY_READ = ("pytorch_model*.bin", "pytorch_model.bin.index.json", "adapter_model.bin", "special_tokens_map.json")


def model_files(folder: Path) -> list[Path]:
    """List the files that a result would replace, or that `from_pretrained` would take for a part of it."""
    return _matching(folder, (RUN_FILE, *_MODEL, *_ADAPTER, *_BESIDE_EITHER, *_ONLY_READ))


def snapshots_in(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob(f"{SNAPSHOTS}/*")) if _SNAPSHOT.fullmatch(path.name)]


def saved_files(folder: Path) -> list[Path]:
    """List the files of the result and the snapshots in `folder` that are as we wrote them."""
    unrecorded = unrecorded_models(folder)
    models = (folder, *snapshots_in(folder))
    return [path for model in models for path in unrecorded.get(model) or unchanged_files(model / RECORD)]


def unrecorded_models(folder: Path) -> dict[Path, list[Path]]:
    """Find the models of a run of the first format, which kept no record, by what its run.json or job.json says."""
    finished = None if (folder / RECORD).exists() else _method_of(folder / RUN_FILE)
    origin = None if finished else read_origin(folder)
    method = finished or (origin and origin.version == 1 and origin.identity.get("--method"))
    if not method:
        return {}
    weights = _MODEL if method == "full" else _ADAPTER
    found = {}
    for model in snapshots_in(folder):
        if not (model / RECORD).exists() and all(
            (model / name).exists() for name in (weights[0], "tokenizer_config.json")
        ):
            found[model] = _as_first_saved(model, weights)
    if finished:
        found[folder] = [folder / RUN_FILE, *_as_first_saved(folder, weights)]
    return found


def _as_first_saved(model: Path, weights: tuple[str, ...]) -> list[Path]:
    vocabularies = () if (model / "tokenizer.json").exists() else _VOCABULARIES
    return _matching(model, (*weights, *_BESIDE_EITHER, *vocabularies))


def _method_of(run_file: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        fields = load_json(run_file)
        if {"version", "plan", "route", "libraries"} <= set(fields):
            return str(fields["job"]["method"])
    return None


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def staging_for(destination: Path) -> Path:
    """Name the folder in which a model is saved before `put_in_place`. It is on the same disk."""
    return destination.with_name(f".{destination.name}.new")


def put_in_place(destination: Path) -> None:
    """Record a staged model's files, and give it its name. One that had the name lasts until then."""
    staged, replaced = staging_for(destination), destination.with_name(f".{destination.name}.old")
    write_record(staged / RECORD, files_in(staged))
    if destination.exists():
        destination.replace(replaced)
    staged.replace(destination)
    _clear_replaced(replaced, destination)


def _clear_replaced(replaced: Path, destination: Path) -> None:
    """Delete a replaced model. What the user has added to it goes to its successor."""
    if replaced.exists():
        own = unchanged_files(replaced / RECORD)
        for name, path in files_in(replaced).items():
            if path not in own and not os.path.lexists(destination / name):
                move(path, destination / name)
        shutil.rmtree(replaced)


def tidy_snapshots(live: Path) -> None:
    """Clear away what a kill left of a save."""
    best, replaced = live / SNAPSHOTS / BEST, live / SNAPSHOTS / f".{BEST}.old"
    if replaced.exists() and not best.exists():  # Killed between two renames.
        replaced.replace(best)
    _clear_replaced(replaced, best)
    for path in live.glob(f"{SNAPSHOTS}/.*"):
        if _UNFINISHED_SNAPSHOT.fullmatch(path.name):
            shutil.rmtree(path)


def name_base(adapter: Path, base: str, commit: str | None) -> None:
    """Name a saved adapter's base by its hub id and commit. peft wrote the folder that it was read from."""
    config = adapter / "adapter_config.json"
    fields = load_json(config) | {"base_model_name_or_path": base, "revision": commit}
    write_through(config, json.dumps(fields, indent=2, sort_keys=True))
