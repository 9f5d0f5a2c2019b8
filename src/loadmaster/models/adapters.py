"""An adapter's files, checked before any of it reaches a model."""

import math
import pickle
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path

import safetensors
import torch

from loadmaster.config.errors import InputError
from loadmaster.config.pretrained.hub import check_whole, fetch, fetch_first, read_json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
PEFT_PREFIX = "base_model.model."


def inner_adapters(adapter: str) -> dict[str, str]:
    """Find a folder's adapters by name. peft saves "default" in the folder itself, and each other in a subfolder."""
    inner = {path.parent.name: str(path.parent) for path in sorted(Path(adapter).glob(f"*/{ADAPTER_CONFIG}"))}
    inner = {name: path for name, path in inner.items() if not name.startswith("checkpoint-")}  # Trainer's own.
    return inner if inner and not Path(adapter, ADAPTER_CONFIG).is_file() else {"default": adapter} | inner


def check_adapter(adapter: str) -> Path:
    """Check that an adapter is whole and holds only tensors, and return the path of its config."""
    config = fetch(adapter, ADAPTER_CONFIG)
    weights = config and fetch_first(adapter, ADAPTER_WEIGHTS)
    if config is None or weights is None:
        raise InputError(
            f"the adapter {adapter} lacks {ADAPTER_CONFIG} or {ADAPTER_WEIGHTS[0]}.",
            "give the --out folder of a LoRA run, or an adapter saved by peft.",
        )
    sizes = {name: math.prod(shape) for name, shape in _shapes(weights).items()}
    empty = [name for name, count in sizes.items() if not count]
    pruned = len(empty) < len(sizes) and read_json(config).get("peft_type") == "ADALORA"  # It drops whole ranks.
    if (empty and not pruned) or not sizes:
        what = (
            f"{len(empty)} of its {len(sizes)} tensors are empty, such as {empty[0]}" if sizes else "it has no tensors"
        )
        raise InputError(
            f"the adapter {adapter} holds no weights: {what}. That comes of saving a sharded model ungathered.",
            "save it again on every rank with trainer.save_model(); under ZeRO-3, "
            "set stage3_gather_16bit_weights_on_model_save.",
        )
    return config


def adapter_shapes(adapter: str) -> dict[str, tuple[int, ...]]:
    """Read the shape of each tensor of an adapter that `check_adapter` has passed."""
    weights = fetch_first(adapter, ADAPTER_WEIGHTS)
    assert weights is not None
    return _shapes(weights)


def trained_rows(adapter: str) -> set[int]:
    """Read the ids of the tokens that the adapter has rows of its own for."""
    indices = read_json(check_adapter(adapter)).get("trainable_token_indices") or []
    return {each for ids in (indices.values() if isinstance(indices, dict) else [indices]) for each in ids}


def own_keys(keys: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """Find each key's name among a model's `known` ones, if it has one there.

    A model's text class and its class with towers differ only in what they put before the decoder's layers.
    """

    def tail(key: str) -> str:
        return re.sub(r"^((base_|language_)?model\.)+", "", key)

    known = set(known)
    tails = {tail(name): name for name in known}
    return {key: key if key in known else tails[tail(key)] for key in keys if tail(key) in tails}


def _shapes(weights: Path) -> dict[str, tuple[int, ...]]:
    if weights.suffix == ".safetensors":
        check_whole(weights)
        with safetensors.safe_open(weights, "pt") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    try:
        # This unpickler builds tensors and plain containers, and refuses to call anything else.
        tensors = torch.load(weights, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(weights))
        return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    except (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, LookupError):
        raise InputError(
            f"{weights} is damaged, or is a pickle of more than tensors, which could run code. It was not run.",
            "ask for the adapter as adapter_model.safetensors.",
        ) from None
