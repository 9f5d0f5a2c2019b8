"""What keeps a rehearsal from changing anything: files, the hub, trackers and other programs."""

import http.client
import os
import sqlite3
import subprocess
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import accelerate
import huggingface_hub
import pyarrow
import pyarrow.parquet
import safetensors
import safetensors.torch
import tokenizers
import torch
import transformers

from loadmaster.rehearsal.frames import called_by_user
from loadmaster.rehearsal.overlay import Overlay
from loadmaster.rehearsal.patching import Patches

_HUB_WRITERS = ("create_commit", "create_repo", "create_branch", "create_tag", "upload_file", "upload_folder")
Skipped = Callable[[str], Any]  # Hears what was not run, and answers None.


def redirect_native_files(patches: Patches, overlay: Overlay) -> None:
    """Redirect the functions that open files in C++ or Rust, where the overlay cannot see it."""

    def redirect(position: int, name: str, translate: Callable[[Any], Any]) -> Any:
        def call(real: Any, *args: Any, **options: Any) -> Any:
            def translated(file: Any) -> Any:
                return os.fspath(translate(file)) if isinstance(file, str | os.PathLike) else file

            if name in options:
                return real(*args, **options | {name: translated(options[name])})
            return real(*args[:position], translated(args[position]), *args[position + 1 :], **options)

        return call

    def database(name: Any) -> Any:
        return (
            name
            if str(name).startswith((":memory:", "file:")) or not name
            else overlay.for_writing(name, keeps_content=True)
        )

    patches.wrap_everywhere(safetensors.torch, "save_file", redirect(1, "filename", overlay.for_writing))
    patches.wrap_everywhere(safetensors, "safe_open", redirect(0, "filename", overlay.for_reading))
    patches.wrap_everywhere(torch, "save", redirect(1, "f", overlay.for_writing))
    patches.wrap(torch.UntypedStorage, "from_file", redirect(0, "filename", overlay.for_reading))
    patches.wrap(tokenizers.Tokenizer, "save", redirect(1, "path", overlay.for_writing))
    patches.wrap(tokenizers.Tokenizer, "from_file", redirect(0, "path", overlay.for_reading))
    patches.wrap(pyarrow.parquet.ParquetWriter, "__init__", redirect(1, "where", overlay.for_writing))
    patches.wrap_everywhere(sqlite3, "connect", redirect(0, "database", database))
    patches.wrap(pyarrow, "memory_map", redirect(0, "path", overlay.for_reading))


def send_nothing(patches: Patches, skipped: Skipped) -> None:
    def instead(what: str, answer: Any = None) -> Any:
        return lambda real, *_, **__: skipped(what) or answer

    def arguments(real: Any, self: Any) -> None:
        if self.push_to_hub:
            skipped("pushing to the hub")
        if self.report_to not in (None, "none", [], ["none"]):
            skipped("logging to trackers")
        self.push_to_hub, self.report_to = False, []
        real(self)

    repository = huggingface_hub.RepoUrl("rehearsal/nothing")
    for name in _HUB_WRITERS:
        nothing = instead("pushing to the hub", repository if name == "create_repo" else None)
        patches.wrap_everywhere(huggingface_hub, name, nothing)
        patches.wrap(huggingface_hub.HfApi, name, nothing)
    pushers = (transformers.Trainer, transformers.utils.PushToHubMixin, transformers.PreTrainedModel)
    for owner in (*pushers, transformers.PreTrainedTokenizerBase, transformers.PreTrainedConfig):
        patches.wrap(owner, "push_to_hub", instead("pushing to the hub"))
    patches.wrap(transformers.TrainingArguments, "__post_init__", arguments)
    patches.wrap(accelerate.Accelerator, "init_trackers", instead("logging to trackers"))
    if find_spec("wandb"):  # A mode given in the call outranks the environment.
        quiet = {"mode": "disabled", "settings": None}
        patches.wrap(import_module("wandb"), "init", lambda real, *args, **options: real(*args, **options | quiet))
    _refuse_other_requests(patches)


def _refuse_other_requests(patches: Patches) -> None:
    """Let only requests that read get out, for any tracker or uploader that is not known here."""

    def check(method: str, address: Any) -> None:
        if method.upper() not in {"GET", "HEAD", "CONNECT"} and "/paths-info/" not in str(address):
            raise ConnectionRefusedError(f"a rehearsal sends no {method} request")

    def request(real: Any, connection: Any, method: str, url: str, *args: Any, **options: Any) -> Any:
        check(method, url)
        return real(connection, method, url, *args, **options)

    def send(real: Any, client: Any, request: Any, **options: Any) -> Any:
        check(request.method, request.url)
        return real(client, request, **options)

    patches.wrap(http.client.HTTPConnection, "putrequest", request)
    for name in filter(find_spec, ("httpx", "httpx2")):
        for client in (import_module(name).Client, import_module(name).AsyncClient):
            patches.wrap(client, "send", send)


def run_no_commands(patches: Patches, skipped: Skipped) -> None:
    """Replace the script's own commands by one that does nothing, since they might delete or upload."""

    def popen(real: Any, process: Any, args: Any, *rest: Any, **options: Any) -> None:
        if called_by_user():
            skipped("the commands that the script starts, which gave no output")
            args, options = [sys.executable, "-S", "-c", ""], options | {"shell": False, "executable": None}
        real(process, args, *rest, **options)

    patches.wrap(subprocess.Popen, "__init__", popen)
    patches.set(os, "system", lambda command: subprocess.call(command, shell=True))
