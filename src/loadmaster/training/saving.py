"""Saving a model or adapter in the stock format, with its tokenizer."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from loadmaster.config.pretrained.source import GENERATION_CONFIG
from loadmaster.launch.heartbeat import tick
from loadmaster.models.results import ResultFormat, complete_adapter, complete_configs, stop_ids, stored_dtypes
from loadmaster.parallel.collectives import gather
from loadmaster.parallel.engine import Engine
from loadmaster.planner.cost.host import SHARD_BYTES

_CAST_ELEMENTS = 2**22


def save_from(engine: Engine, tokenizer: Path, destination: Path, scratch: Path) -> None:
    """Save the model, with all ranks. Parts go to files that are then mapped, so no memory ever holds all of it."""
    first, model = engine.context.rank == 0, engine.model
    dtype = ResultFormat.of(model).dtype
    if engine.parallel.holds_whole_model and not dtype:
        if first:
            save_model(model, tokenizer, destination)
        return
    wanted = _wanted(engine)
    dtypes = stored_dtypes(model, dtype)
    (parts := scratch / "parts").mkdir(exist_ok=True)
    for name, weight in engine.weights.export(wanted):
        save_file({name: _on_host(weight, dtypes[name])}, parts / f"{wanted.index(name)}.safetensors")
        tick()
    gather(None)
    if first:
        whole = {name: load_file(parts / f"{place}.safetensors")[name] for place, name in enumerate(wanted)}
        weights = _first_names(model)
        state = {alias: whole[name] for alias, name in weights.items() if name in whole}
        if engine.context.job.method == "full":
            state |= {name: buffer for name, buffer in model.state_dict().items() if name not in weights}
        save_model(model, tokenizer, destination, state)
        del whole, state  # NFS keeps a file for as long as it is mapped.
        shutil.rmtree(parts, ignore_errors=True)
    gather(None)


def _on_host(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a piece at a time, so that neither the device nor the host holds a second whole copy."""
    if weight.dtype == dtype:
        return weight.contiguous()
    cast = torch.empty(weight.shape, dtype=dtype, device="cpu")
    for piece, values in zip(cast.view(-1).split(_CAST_ELEMENTS), weight.flatten().split(_CAST_ELEMENTS), strict=True):
        piece.copy_(values.cpu())
    return cast


def _first_names(model: Any) -> dict[str, str]:
    """Map each name of a weight to the one that `named_parameters` gives it. A tied weight has several."""
    names = {id(weight): name for name, weight in model.named_parameters()}
    return {alias: names[id(weight)] for alias, weight in model.named_parameters(remove_duplicate=False)}


def _wanted(engine: Engine) -> list[str]:
    model, names = engine.model, _first_names(engine.model)
    if engine.context.job.method == "full":
        return [name for name, _ in model.named_parameters()]
    wanted = {name for trained in gather(list(engine.parameters)) for name in trained}
    wanted |= {names[alias] for alias in ResultFormat.of(model).frozen}
    return [name for name, _ in model.named_parameters() if name in wanted]


def save_model(model: Any, tokenizer: Path, destination: Path, state: dict[str, Tensor] | None = None) -> None:
    """Write a new folder, which is removed if that fails.

    The model stops at the ids that a `generation_config.json` in the folder `tokenizer` lists.
    """
    try:
        shutil.copytree(tokenizer, destination, dirs_exist_ok=True)
        if isinstance(model, PreTrainedModel):
            with _without_generation_settings(model):
                model.save_pretrained(destination, state_dict=state, max_shard_size=SHARD_BYTES)
        else:
            model.save_pretrained(destination, state_dict=state, save_embedding_layers=False)
            complete_adapter(model, destination, state or model.state_dict())
            (destination / "README.md").unlink(missing_ok=True)  # peft's blank card would replace the user's own.
        complete_configs(model, destination, stop_ids(tokenizer / GENERATION_CONFIG))
        flush_folder(destination)
    except BaseException:
        shutil.rmtree(destination, ignore_errors=True)
        raise


@contextlib.contextmanager
def _without_generation_settings(model: Any) -> Iterator[None]:
    """Hide the settings, since transformers refuses to save some that it loads, such as a temperature alone."""
    settings, model.generation_config = model.generation_config, GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = settings


def flush_folder(folder: Path) -> None:
    """Wait until a folder's files are on the disk, since a rename can reach it before the data does."""
    for path in (*folder.rglob("*"), folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
            tick()
        finally:
            os.close(descriptor)
