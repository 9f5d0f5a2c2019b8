"""Files of a model or an adapter, from a folder or the hub, fetched once before any worker starts."""

import contextlib
import json
from pathlib import Path
from typing import Any

import safetensors
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
)

from loadmaster.errors import InputError, excerpt, first_line

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def locate(name: str) -> str:
    """A folder's absolute path, which stays right in a saved adapter; else `name`, as a hub id."""
    path = Path(name).expanduser()
    if path.name == "config.json" and path.is_file():
        path = path.parent
    if path.is_file():
        raise InputError(f"{name} is a file, but a model or adapter is a folder.", f"give {path.parent}.")
    return str(path.resolve()) if path.is_dir() else name


def fetch(name: str, filename: str) -> Path | None:
    """The local path of one of the files of `name`, or None if it has no such file."""
    if Path(name).is_dir():
        path = Path(name, filename)
        return path if path.is_file() else None
    check = "check the spelling; for a private or gated model, run `hf auth login`."
    try:
        return Path(hf_hub_download(name, filename))
    except GatedRepoError:
        raise InputError(
            f"{name} is gated, and this account has no access to it.",
            f"accept its terms at https://huggingface.co/{name}, then run `hf auth login`.",
        ) from None
    except HFValidationError:
        raise InputError(f"{name} does not exist as a folder, and is not a hub id.", "check the path.") from None
    except LocalEntryNotFoundError:
        raise UnreachableError(
            f"{name} is not a folder, its {filename} is not in the cache, and the hub did not give it.",
            "check the spelling and the connection, or give a folder.",
        ) from None
    except EntryNotFoundError:
        return None
    except HfHubHTTPError as error:
        raise InputError(f"{name} was not found as a folder or on the hub: {first_line(error)}", check) from None


class UnreachableError(InputError):
    """Offline, so it is unknown whether the file exists."""


def fetch_first(name: str, filenames: tuple[str, ...]) -> Path | None:
    """The first of `filenames` that `name` has. Offline, the first that is in the cache."""
    unreachable = []
    for filename in filenames:
        try:
            if path := fetch(name, filename):
                return path
        except UnreachableError as error:
            unreachable.append(error)
    if unreachable:
        raise unreachable[0]
    return None


def read_json(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {first_line(error)}", "mend the file.") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} should hold a JSON object; found {excerpt(settings)}.", "mend the file.")
    return settings


def fetch_weights(name: str) -> list[Path]:
    found = fetch_first(name, _WEIGHT_FILES)
    if found is None:
        raise InputError(
            f"{name} has a config but no weights: looked for {', '.join(_WEIGHT_FILES)}.",
            "give a model that was saved with save_pretrained.",
        )
    shards = set(read_json(found)["weight_map"].values()) if found.suffix == ".json" else {found.name}
    paths = []
    for shard in sorted(shards):
        path = fetch(name, shard)
        if path is None:
            raise InputError(f"{name} lacks {shard}, which {found.name} lists.", "copy the model again.")
        check_whole(path)
        paths.append(path)
    with contextlib.suppress(UnreachableError):
        fetch(name, "generation_config.json")
    return paths


def check_whole(weights: Path) -> None:
    try:
        if weights.suffix == ".safetensors":
            safetensors.safe_open(weights, "numpy")
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{weights} is cut short or is not a weights file: it has {weights.stat().st_size:,} bytes ({error}).",
            "copy it again; in a git clone, run `git lfs pull`.",
        ) from None
