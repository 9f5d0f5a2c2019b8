"""Saving a model or adapter in the stock format, with its tokenizer."""

import os
import shutil
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from loadmaster.engines.base import Engine
from loadmaster.engines.peers import gather
from loadmaster.launching.heartbeat import tick
from loadmaster.layouts.host import SHARD_BYTES


def save_from(engine: Engine, tokenizer: Path, destination: Path, scratch: Path) -> None:
    """Every rank calls it. Parts meet in files that are then mapped, so no memory ever holds the whole model."""
    first, model = engine.site.rank == 0, engine.model
    if engine.holds_whole_model:
        if first:
            save_model(model, tokenizer, destination)
        return
    wanted = _wanted(engine)
    (parts := scratch / "parts").mkdir(exist_ok=True)
    for name, weight in engine.export(wanted):
        save_file({name: weight.contiguous()}, parts / f"{wanted.index(name)}.safetensors")
    gather(None)
    if first:
        whole = {name: load_file(parts / f"{place}.safetensors")[name] for place, name in enumerate(wanted)}
        names = {id(weight): name for name, weight in model.named_parameters()}
        weights = {alias: names[id(weight)] for alias, weight in model.named_parameters(remove_duplicate=False)}
        state = {alias: whole[name] for alias, name in weights.items() if name in whole}
        if engine.site.job.method == "full":
            state |= {name: buffer for name, buffer in model.state_dict().items() if name not in weights}
        save_model(model, tokenizer, destination, state)
        del whole, state  # NFS keeps a file for as long as it is mapped.
        shutil.rmtree(parts, ignore_errors=True)
    gather(None)


def _wanted(engine: Engine) -> list[str]:
    """Beside an adapter, peft also saves the embedding and the head if it adapts them."""
    model = engine.model
    if engine.site.job.method == "full":
        return [name for name, _ in model.named_parameters()]
    ends = [end for end in (model.get_input_embeddings(), model.get_output_embeddings()) if end is not None]
    adapted = any(next(end.children(), None) is not None for end in ends)
    beside = {id(weight) for end in ends for weight in end.parameters()} if adapted else set()
    trained = {name for names in gather(list(engine.parameters)) for name in names}
    return [name for name, weight in model.named_parameters() if name in trained or id(weight) in beside]


def save_model(model: Any, tokenizer: Path, destination: Path, state: dict[str, Tensor] | None = None) -> None:
    """The destination appears whole or not at all, and one that was there lasts until then."""
    partial, replaced = (destination.with_name(f".{destination.name}.{stage}") for stage in ("partial", "old"))
    try:
        shutil.copytree(tokenizer, partial, dirs_exist_ok=True)
        model.save_pretrained(partial, state_dict=state, max_shard_size=SHARD_BYTES)
        (partial / "README.md").unlink(missing_ok=True)  # peft's blank card would replace the user's own.
        if model.config.is_encoder_decoder:
            model.generation_config.to_json_file(partial / "generation_config.json")  # An adapter's too.
        flush_folder(partial)
        if destination.exists():
            destination.replace(replaced)
        partial.replace(destination)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    shutil.rmtree(replaced, ignore_errors=True)


def flush_folder(folder: Path) -> None:
    """A rename can reach the disk before the data does."""
    for path in (*folder.rglob("*"), folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
            tick()
        finally:
            os.close(descriptor)
