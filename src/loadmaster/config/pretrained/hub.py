"""Files of a model or an adapter, from a folder or the hub, fetched once before any worker starts."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

import safetensors
from huggingface_hub import HfApi, constants, hf_hub_download
from huggingface_hub.errors import (  # type: ignore[attr-defined]  # HTTPError is that of its HTTP client.
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    HTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
    XetDownloadError,
)

from loadmaster.config.errors import InputError, LoadmasterError, excerpt, first_line, is_full_disk
from loadmaster.config.files import LimitError, load_json

# All that a config, a tokenizer, a processor or remote code is read from.
_SMALL_FILE = re.compile(
    r".+\.py|((\w*(tokenizer|processor)|additional_chat_templates)/)?"
    r"[^/]+\.(json|jinja|txt|model(\.v\w+)?|spm|codes|tokenizer|tiktoken|vocab)"
)
_MAX_TIMEOUT_SECONDS = 24 * 3600
_TOKENIZER_CONFIG = "tokenizer_config.json"
_HUB_ERRORS = (OSError, HTTPError, HFValidationError, XetDownloadError, RuntimeError)  # hf_xet raises the last.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def locate(name: str) -> str:
    """Return a folder's absolute path, which stays right in a saved adapter; else `name`, as a hub id."""
    path = Path(name).expanduser()
    if path.name == "config.json" and path.is_file():
        path = path.parent
    if path.is_file():
        raise InputError(f"{name} is a file, but a model or adapter is a folder.", f"give {path.parent}.")
    return str(path.resolve()) if path.is_dir() else name


@dataclass(frozen=True)
class Pinned:
    """A model whose files stay the same, whatever is pushed to its repository.

    It is opened by `folder`, which for a hub model is one commit's folder in the hub's cache. So no caller has a
    revision to pass on.
    """

    name: str  # A hub id or an absolute path.
    commit: str | None  # None for a folder.
    folder: str

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Give the hub id in place of the cache's folder. The paths of single files stay."""
        try:
            yield
        except LoadmasterError as error:
            folder = re.compile(f"{re.escape(self.folder)}(?!/)")
            error.args = error.problem, error.fix = tuple(folder.sub(lambda _: self.name, each) for each in error.args)
            raise


def find_commit(model: str, revision: str | None) -> Pinned:
    """Resolve a branch or a tag, and fetch only the config. A commit that is in the cache needs no connection."""
    name = locate(model)
    if Path(name).is_dir():
        if revision:
            raise InputError(
                f"--revision {revision} chooses a commit on the hub, but {model} is a folder.",
                "give the model's hub id, or leave --revision out.",
            )
        return Pinned(name, None, name)
    folder = fetch_config(name, revision).parent.resolve()
    return Pinned(name, folder.name, str(folder))


def pin(model: str, revision: str | None) -> Pinned:
    """Resolve the revision, and fetch all of that commit but its weights."""
    pinned = find_commit(model, revision)
    if pinned.commit is None:
        return pinned
    try:
        # The tokenizer's config comes last, so that a download that broke off is not taken for a whole one.
        for name in sorted(_small_files(pinned), key=lambda name: name == _TOKENIZER_CONFIG):
            fetch(pinned.name, name, pinned.commit)
    except InputError:
        if not Path(pinned.folder, _TOKENIZER_CONFIG).exists():  # Else the cache serves, as for `from_pretrained`.
            raise
    return pinned


def _small_files(model: Pinned) -> list[str]:
    """List a commit's files that are not weights. Offline there are none to fetch."""
    try:
        listed = HfApi().model_info(model.name, revision=model.commit, timeout=constants.HF_HUB_ETAG_TIMEOUT).siblings
    except HfHubHTTPError as error:
        raise _hub_failure(error, model.name, "list of files", model.commit) from None
    except _HUB_ERRORS:
        return []
    return [each.rfilename for each in listed or () if _SMALL_FILE.fullmatch(each.rfilename)]


def hub_address(name: str) -> tuple[str, str | None]:
    """Return the hub id and the commit of a pinned folder, or else `name` and None.

    transformers knows by their hub ids the repositories that name a wrong tokenizer class.
    """
    if found := re.search(r"/(models--([^/]+)/snapshots/(\w+))$", name):
        in_cache, repository, commit = found.groups()
        if Path(constants.HF_HUB_CACHE, in_cache).resolve() == Path(name):
            return repository.replace("--", "/"), commit
    return name, None


@contextlib.contextmanager
def at_revision(model: str, revision: str | None) -> Iterator[str]:
    """Give the name to read `model` by, for work that is over at once. With no revision, nothing is fetched."""
    if revision is None:
        yield model
        return
    pinned = pin(model, revision)
    with pinned.named_in_errors():
        yield pinned.folder


class UnreachableError(InputError):
    """The hub gave no answer, so it is unknown whether the file exists."""


def fetch(name: str, filename: str, revision: str | None = None, cached_only: bool = False) -> Path | None:
    """Return the local path of one of the files of `name`, or None if it has no such file."""
    if Path(name).is_dir():
        path = Path(name, filename)
        return path if path.is_file() else None
    # Mirrors are often given decades, which the hub's HTTP client overflows on. Every read of a model starts here.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    try:
        return Path(hf_hub_download(name, filename, revision=revision, local_files_only=cached_only))
    except RemoteEntryNotFoundError:
        return None
    except NotImplementedError:  # A rehearsal's refusal to download weights.
        raise
    except _HUB_ERRORS as error:
        raise _hub_failure(error, name, filename, revision) from None


def _hub_failure(error: Exception, name: str, wanted: str, revision: str | None) -> InputError:
    uncached = isinstance(error, LocalEntryNotFoundError)
    cause = error.__cause__ if uncached else error  # The client wraps most answers as a miss in its cache.
    if isinstance(cause, HFValidationError):
        return InputError(f"{name} does not exist as a folder, and is not a hub id.", "check the path.")
    if isinstance(cause, GatedRepoError):
        return InputError(
            f"{name} is gated, and this account has no access to it.",
            f"accept its terms at https://huggingface.co/{name}, then run `hf auth login`.",
        )
    if isinstance(cause, RevisionNotFoundError):
        return InputError(
            f"{name} has no branch, tag or commit {excerpt(revision)}.",
            f"give one of those at https://huggingface.co/{name} as --revision.",
        )
    if isinstance(cause, HfHubHTTPError):
        status = cause.response.status_code
        if status in {HTTPStatus.UNAUTHORIZED, HTTPStatus.NOT_FOUND}:
            return InputError(
                f"{name} was not found as a folder or on the hub: {first_line(cause)}",
                "check the spelling; for a private or gated model, run `hf auth login`.",
            )
        reason, fix = _refusal(status)
        return UnreachableError(f"the hub did not give the {wanted} of {name}: {reason} (HTTP {status}).", fix)
    if uncached:
        return UnreachableError(
            f"{name} is not a folder, its {wanted} is not in the cache, and the hub did not give it.",
            "check the spelling and the connection, or give a folder.",
        )
    if is_full_disk(error) or isinstance(error, PermissionError):
        return InputError(
            f"the {wanted} of {name} cannot be saved in {constants.HF_HUB_CACHE}: {first_line(error)}",
            "set HF_HUB_CACHE to a folder that has room and may be written.",
        )
    return InputError(
        f"the download of the {wanted} of {name} broke off: {first_line(error)}",
        "check the connection, and run the same command again. Whole files are not fetched twice.",
    )


def _refusal(status: int) -> tuple[str, str]:
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return "it has had too many requests", "wait a few minutes. After `hf auth login` the rate limit is higher."
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return "the server is unavailable", "try again later, or give a folder."
    return "access is forbidden", "check that your token has permission to read it, and that no proxy blocks the hub."


def fetch_first(name: str, filenames: tuple[str, ...], revision: str | None = None) -> Path | None:
    """Return the first of `filenames` that `name` has. Offline, the first that is in the cache."""
    unreachable: list[UnreachableError] = []
    for filename in filenames:
        try:
            if path := fetch(name, filename, revision, cached_only=bool(unreachable)):
                return path
        except UnreachableError as error:
            unreachable.append(error)
    if unreachable:
        raise unreachable[0]
    return None


def fetch_config(name: str, revision: str | None = None) -> Path:
    found = fetch_first(name, ("config.json", "adapter_config.json"), revision)
    if found is None:
        raise InputError(f"{name} has no config.json.", "give a model that was saved with save_pretrained.")
    if found.name != "config.json":
        raise InputError(f"{name} is an adapter, not a model.", f"give its base model, and --adapter {name}.")
    return found


def read_json(path: Path) -> dict[str, Any]:
    try:
        settings = load_json(path)
    except LimitError as reason:
        raise InputError(f"{path} {reason}.", "mend the file.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {first_line(error)}", "mend the file.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.", "check its permissions.") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} should hold a JSON object; found {excerpt(settings)}.", "mend the file.")
    return settings


def fetch_weights(name: str, revision: str | None = None) -> list[Path]:
    found = fetch_first(name, _WEIGHT_FILES, revision)
    if found is None:
        raise InputError(
            f"{name} has a config but no weights: looked for {', '.join(_WEIGHT_FILES)}.",
            "give a model that was saved with save_pretrained.",
        )
    paths = []
    for shard in _shards(found) if found.suffix == ".json" else [found.name]:
        path = fetch(name, shard, revision)
        if path is None:
            raise InputError(f"{name} lacks {shard}, which {found.name} lists.", "copy the model again.")
        check_whole(path)
        paths.append(path)
    return paths


def _shards(index: Path) -> list[str]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(each, str) for each in files.values()):
        raise InputError(f"{index} has no weight_map from tensors to files.", "copy the model again.")
    return sorted(set(files.values()))


def check_whole(weights: Path) -> None:
    try:
        if weights.suffix == ".safetensors":
            safetensors.safe_open(weights, "numpy")
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{weights} is cut short or is not a weights file: it has {weights.stat().st_size:,} bytes ({error}).",
            "copy it again; in a git clone, run `git lfs pull`.",
        ) from None
