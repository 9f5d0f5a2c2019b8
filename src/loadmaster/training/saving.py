"""Saving a model or adapter in the stock format, with its tokenizer."""

import os
import shutil
from pathlib import Path
from typing import Any


def save_model(model: Any, tokenizer: Path, destination: Path) -> None:
    """The destination appears whole or not at all, and one that was there lasts until then."""
    partial, replaced = (destination.with_name(f".{destination.name}.{state}") for state in ("partial", "old"))
    try:
        shutil.copytree(tokenizer, partial, dirs_exist_ok=True)
        model.save_pretrained(partial)
        (partial / "README.md").unlink(missing_ok=True)  # peft's blank card would replace the user's own.
        if model.config.is_encoder_decoder:
            model.generation_config.to_json_file(partial / "generation_config.json")  # An adapter's too.
        for path in partial.rglob("*"):
            _flush(path)
        if destination.exists():
            destination.replace(replaced)
        partial.replace(destination)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    shutil.rmtree(replaced, ignore_errors=True)


def _flush(path: Path) -> None:
    """A rename can reach the disk before the data does."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
