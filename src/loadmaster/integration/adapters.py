"""Loading adapters without touching a GPU that does not own them.

peft reads a whole adapter onto "cuda", which for every rank is the first GPU. Read on the host instead, where
a safetensors file is only mapped, each tensor is copied once: into the layer that it belongs to.
"""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import MethodType
from typing import Any

import torch

from loadmaster.config.errors import InputError, listing
from loadmaster.config.options import PathLike
from loadmaster.config.pretrained.hub import UnreachableError, fetch, locate
from loadmaster.config.pretrained.source import GENERATION_CONFIG
from loadmaster.models.adapters import check_adapter, inner_adapters
from loadmaster.models.builder import refusing_misfit, require_every_key
from loadmaster.models.compat import resize_keeping_ties
from loadmaster.models.results import as_id_list, stop_ids
from loadmaster.models.vocabulary import grow, rows_of_adapter
from loadmaster.parallel.device_map.compat import peft_model_under_construction
from loadmaster.parallel.device_map.dispatch import split_model
from loadmaster.parallel.device_map.extension import base_of, extend
from loadmaster.parallel.device_map.hooks import gpus_of

# Two adapters of one shape that differ in these compute different things from the same tensors.
_DEFINING = ("peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")


def keep_adapters_home(model: Any) -> None:
    """Make `load_adapter` read on the host, also on a PeftModel that the script builds later and Trainer resumes."""
    extend(base_of(model), _watching_for_peft)
    if base_of(model) is not model:
        model.load_adapter = MethodType(_load_at_home, model)


def load_adapter(
    model: Any, adapter: PathLike, adapter_name: str | None = None, *, is_trainable: bool | None = None
) -> Any:
    """Return a PeftModel with `adapter`, a folder or a hub id, each tensor on the device of its layer.

    With no `adapter_name` it becomes the active adapter. It is trainable if it is active, unless told otherwise.
    Adapters that were saved with it, in folders of their own, are loaded too.
    Raise `InputError`, and leave the model as it was, if the adapter is empty or its keys do not match.
    """
    from peft import PeftConfig

    path, was_training = locate(os.fspath(adapter)), model.training
    found = inner_adapters(path)
    for each in found.values():
        check_adapter(each)
    first = "default" if "default" in found else next(iter(found))
    if base_of(model) is model:
        name = adapter_name or first
        with _grown_for(model, found[first]):
            model = _wrap(model, found[first], name, is_trainable is not False)
    else:
        keep_adapters_home(model)
        name = adapter_name or _name_for(model, found[first], first, PeftConfig.from_pretrained(found[first]))
        is_active = adapter_name is None or name in model.active_adapters
        model.load_adapter(found[first], name, is_trainable=is_active if is_trainable is None else is_trainable)
        if is_active and name not in model.active_adapters:
            model.set_adapter(name)
        if is_trainable is False:
            model.set_requires_grad(name, False)
    vars(model).setdefault("loadmaster_adapters", {})[name] = found.pop(first)
    for other, folder in found.items():
        model.load_adapter(folder, other)
    _stop_as_trained(base_of(model), path)
    return model.train(was_training)


@contextlib.contextmanager
def _grown_for(model: Any, adapter: str) -> Iterator[None]:
    """Give the model the rows of the adapter's added tokens, and take them back if the adapter does not fit."""
    size = getattr(model.config.get_text_config(decoder=True), "vocab_size", None)
    if not size or (needed := rows_of_adapter(adapter, model)) <= size:
        yield
        return
    try:
        grow(model, needed)
        yield
    except InputError:
        resize_keeping_ties(model, size)
        raise
    finally:
        if gpus_of(model):
            split_model(model)  # The head is a new module.


def _stop_as_trained(model: Any, adapter: str) -> None:
    """Add the adapter's stop tokens. peft ignores them, so the model would write on past the end of its turn."""
    with contextlib.suppress(UnreachableError):
        if (stops := stop_ids(fetch(adapter, GENERATION_CONFIG))) and model.can_generate():
            own = as_id_list(model.generation_config.eos_token_id)
            if more := [each for each in stops if each not in own]:
                model.generation_config.eos_token_id = own + more


def _name_for(model: Any, path: str, saved_as: str, config: Any) -> str:
    """Choose a name: the active adapter's, if the script's own and of this shape. Else a new one, so none is lost."""
    active, origins = model.active_adapters[0], vars(model).get("loadmaster_adapters", {})
    if again := [name for name, origin in origins.items() if origin == path and name in model.peft_config]:
        return again[0]
    wanted = saved_as if saved_as in model.peft_config and saved_as != "default" else active
    if wanted not in origins and not _differences(model.peft_config[wanted], config):
        return wanted
    name = Path(path).name.replace(".", "_")
    while name in model.peft_config or hasattr(torch.nn.ModuleDict, name):
        name += "_"
    return name


def _wrap(model: Any, path: str, name: str, trainable: bool) -> Any:
    from peft import PeftConfig, get_peft_model

    config, flags = PeftConfig.from_pretrained(path), {weight: weight.requires_grad for weight in model.parameters()}
    config.inference_mode, config.base_model_name_or_path = not trainable, model.name_or_path or None
    keep_adapters_home(model)
    wrapped = None
    try:
        with refusing_misfit(path):
            wrapped = get_peft_model(model, config, adapter_name=name)
        keep_adapters_home(wrapped)
        wrapped.load_adapter(path, name, is_trainable=trainable)
    except InputError:
        if wrapped is not None and not config.is_prompt_learning:
            wrapped.unload()
        vars(model).pop("peft_config", None)
        for weight, flag in flags.items():
            weight.requires_grad = flag
        raise
    return wrapped


def _watching_for_peft(parent: Any) -> dict[str, Any]:
    def assign(model: Any, name: str, value: Any) -> None:
        if name == "peft_config" and (wrapper := peft_model_under_construction()) is not None:
            vars(wrapper)["load_adapter"] = MethodType(_load_at_home, wrapper)
        parent.__setattr__(model, name, value)

    return {"__setattr__": assign}


def _load_at_home(
    model: Any, model_id: Any, adapter_name: str, is_trainable: bool = False, torch_device: Any = None, **options: Any
) -> Any:
    """Run `PeftModel.load_adapter`, except that an adapter that does not fit is an error, and changes nothing."""
    from peft import PeftConfig, get_peft_model_state_dict, set_peft_model_state_dict

    def load() -> Any:
        given = options | {"torch_device": torch_device or "cpu"}
        return type(model).load_adapter(model, model_id, adapter_name, is_trainable=is_trainable, **given)

    if options.get("ignore_mismatched_sizes") or options.get("strict_adapter_check") == "ignore":
        return load()
    folder, existing = Path(os.fspath(model_id), options.get("subfolder") or ""), model.peft_config.get(adapter_name)
    if folder.is_dir():
        check_adapter(str(folder))
        if existing and (differences := _differences(existing, PeftConfig.from_pretrained(str(folder)))):
            raise InputError(
                f"the adapter in {folder} cannot be loaded into {adapter_name!r}: {'; '.join(differences)}.",
                "load it under another name, or give the script's LoraConfig the adapter's settings.",
            )
    held = get_peft_model_state_dict(model, adapter_name=adapter_name, save_embedding_layers=False) if existing else {}
    before = {key: tensor.detach().to("cpu", copy=True) for key, tensor in held.items() if not tensor.is_meta}
    flags = {weight: weight.requires_grad for weight in model.parameters()}
    try:
        with refusing_misfit(model_id), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(missing|unexpected) adapter keys")
            result = load()
            require_every_key(model, adapter_name, result.missing_keys, result.unexpected_keys)
    except InputError:
        if before:
            set_peft_model_state_dict(model, before, adapter_name=adapter_name)
        elif not existing and adapter_name in model.peft_config:
            model.delete_adapter(adapter_name)
        for weight, flag in flags.items():  # Some releases of peft freeze another adapter's saved modules.
            weight.requires_grad = flag
        raise
    return result


def _differences(own: Any, saved: Any) -> list[str]:
    names = _DEFINING if own.peft_type == "LORA" else _DEFINING[:1]  # AdaLoRA's ranks change as it trains.
    pairs = {name: (getattr(saved, name, None) or None, getattr(own, name, None) or None) for name in names}
    return [
        f"its {name} is {listing([theirs])}, not {listing([ours])}"
        for name, (theirs, ours) in pairs.items()
        if theirs != ours
    ]
