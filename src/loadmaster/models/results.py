"""The form in which a trained model is stored, so that stock code opens it as it was trained."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors.torch import load_file, save_file
from torch import Tensor

from loadmaster.config.errors import listing
from loadmaster.config.job import Job
from loadmaster.config.precision import Precision
from loadmaster.config.pretrained.hub import read_json
from loadmaster.config.pretrained.source import GENERATION_CONFIG, ModelSource
from loadmaster.models.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PEFT_PREFIX
from loadmaster.models.compat import kept_in_fp32, misread_by_peft
from loadmaster.models.lora import short_name
from loadmaster.models.skeleton import build_on_meta

_CHUNK_ROWS = 4096


@dataclass(frozen=True, kw_only=True)
class ResultFormat:
    """What saving does beyond `save_pretrained`. It is settled at load, while the model is still whole."""

    dtype: torch.dtype | None = None  # Of a full fine-tune, if it is narrower than the trained weights.
    frozen: tuple[str, ...] = ()  # The base's weights that are stored with the adapter.
    untied: Mapping[str, str] = field(default_factory=dict)  # Modules stored as a matrix of their own: short names.
    aliases: Mapping[str, str] = field(default_factory=dict)  # For paths in a text class, those in the base's own.
    key_rename: tuple[str, str] | None = None  # A part of the adapter's keys, and what is stored in its place.

    def attach(self, model: Any) -> None:
        vars(model)["loadmaster_format"] = self

    @classmethod
    def of(cls, model: Any) -> "ResultFormat":
        return vars(model).get("loadmaster_format") or cls()


def full_format(source: ModelSource, job: Job, precision: Precision) -> ResultFormat:
    """Choose the dtype of a full fine-tune: the base's, but never wider than the trained weights.

    An fp16 base that computes in bf16 is saved in bf16, since nothing has kept its activations in fp16's range.
    """
    stored = source.config.dtype or source.config.get_text_config(decoder=True).dtype
    if job.precision == "fp32" or stored not in (torch.float16, torch.bfloat16):
        return ResultFormat()
    dtype = torch.bfloat16 if precision.compute == torch.bfloat16 else stored
    return ResultFormat(dtype=None if dtype == precision.trainable else dtype)


def stored_dtypes(model: Any, dtype: torch.dtype | None) -> dict[str, torch.dtype]:
    """Map each weight of a full fine-tune to its dtype in the result. What transformers loads in fp32 stays so."""
    in_fp32 = kept_in_fp32(model, dtype) if dtype else []
    dtypes = {}
    for name, weight in model.named_parameters():
        is_cast = weight.is_floating_point() and not any(re.search(each, name) for each in in_fp32)
        dtypes[name] = dtype if dtype and is_cast else weight.dtype
    return dtypes


def adapter_format(model: Any, ends: Mapping[str, Tensor], source: ModelSource, brought: Iterable[str]) -> ResultFormat:
    """Choose how to store an adapter. `ends` has the embedding and head weights, `brought` a continued one's keys.

    peft merges in place, so an adapter on one user of a tied matrix would change the others. They get copies.
    """
    from peft.tuners.lora import LoraLayer
    from peft.utils import ModulesToSaveWrapper

    base = model.get_base_model()
    modules = {name: base.get_submodule(name) for name in ends}
    adapted = [name for name, module in modules.items() if isinstance(module, LoraLayer)]
    untied = []
    for name, module in modules.items():
        keeper = next((other for other in adapted if ends[other] is ends[name]), name)
        if keeper != name and not isinstance(module, ModulesToSaveWrapper):
            untied.append(name)
    if model.active_peft_config.use_dora:  # Its change is no plain product.
        untied = []
    prefixes, brought = tuple(f"{PEFT_PREFIX}{name}." for name in (*adapted, *untied)), set(brought)
    weights = model.named_parameters(remove_duplicate=False)
    return ResultFormat(
        frozen=tuple(
            name for name, each in weights if not each.requires_grad and (name.startswith(prefixes) or name in brought)
        ),
        untied={name: short_name(base, name) for name in untied},
        aliases=_aliases(base, source),
        key_rename=misread_by_peft(base.config),
    )


def _aliases(model: Any, source: ModelSource) -> dict[str, str]:
    """Map a text class's paths to the base's own. `AutoModelForCausalLM` opens only that part of some models."""
    if model.config.model_type == source.config.model_type or not source.media_kinds:
        return {}

    def paths(each: Any) -> tuple[str, str]:
        names = {module: name for name, module in each.named_modules()}
        return names[each.get_input_embeddings()].rpartition(".")[0], names[each.get_output_embeddings()]

    (decoder, head), (own_decoder, own_head) = paths(model), paths(build_on_meta(source, torch.float32, media=True))
    children = [name for name, _ in model.get_submodule(decoder).named_children()]
    return {f"{decoder}.{name}": f"{own_decoder}.{name}" for name in children} | {head: own_head}


def complete_adapter(model: Any, folder: Path, state: Mapping[str, Tensor]) -> None:
    """Rewrite the adapter that peft has saved in `folder`, in the model's format."""
    form, path = ResultFormat.of(model), folder / ADAPTER_WEIGHTS[0]
    if form == ResultFormat():
        return
    tensors = load_file(path) | {name: state[name].detach().to("cpu", copy=True) for name in form.frozen}
    config = read_json(folder / ADAPTER_CONFIG)
    for name, short in form.untied.items():
        _merge_lora(tensors, f"{PEFT_PREFIX}{name}.", model.get_base_model().get_submodule(name))
        config["modules_to_save"] = [*(config["modules_to_save"] or ()), short]
    # peft ignores keys that it has no layer for, and so does vLLM. With both names, neither loads an empty adapter.
    for key, tensor in list(tensors.items()):
        tensors |= {PEFT_PREFIX + own: tensor.clone() for own in _renamed(key.removeprefix(PEFT_PREFIX), form.aliases)}
    if form.aliases:
        _target_both_classes(config, form.aliases)
    if form.key_rename:
        tensors = {key.replace(*form.key_rename): tensor for key, tensor in tensors.items()}
    save_file(tensors, rewritten := path.with_suffix(".rewritten"), metadata={"format": "pt"})
    rewritten.replace(path)  # The old file is still mapped.
    _write_json(folder / ADAPTER_CONFIG, config)


def _renamed(path: str, aliases: Mapping[str, str]) -> list[str]:
    """Return the path's other name in the base's own class, if it has one."""
    return [
        own + path.removeprefix(name)
        for name, own in aliases.items()
        if name != own and f"{path}.".startswith(f"{name}.")
    ]


def _target_both_classes(config: dict[str, Any], aliases: Mapping[str, str]) -> None:
    """Make an adapter's config find the same layers in both classes. A tower's may be called what the decoder's are."""
    for setting in ("target_modules", "target_parameters"):
        if isinstance(names := config.get(setting), list):
            config[setting] = sorted({*names, *(own for name in names for own in _renamed(name, aliases))})
    if not isinstance(excluded := config["exclude_modules"] or [], str):
        paths = "|".join(map(re.escape, sorted({*aliases, *aliases.values()})))
        patterns = [rf"(?!({paths})(\.|$)).*", *(rf"(.*\.)?{re.escape(name)}" for name in excluded)]
        config["exclude_modules"] = "|".join(patterns)


def _merge_lora(tensors: dict[str, Tensor], prefix: str, module: Any) -> None:
    """Replace a module's low-rank factors by their product, added to its own copy of the matrix."""
    own = {key.removeprefix(prefix): tensors.pop(key) for key in list(tensors) if key.startswith(prefix)}
    own = {name.removeprefix("base_layer."): tensor for name, tensor in own.items()}
    factors = None
    if "lora_A.weight" in own:
        factors = own.pop("lora_B.weight"), own.pop("lora_A.weight")
    elif "lora_embedding_A" in own:
        factors = own.pop("lora_embedding_A").T, own.pop("lora_embedding_B").T
    if factors:
        for rows, left in zip(own["weight"].split(_CHUNK_ROWS), factors[0].split(_CHUNK_ROWS), strict=True):
            rows.copy_(rows.float().addmm(left.float(), factors[1].float(), alpha=module.scaling["default"]))
    tensors |= {prefix + name: tensor for name, tensor in own.items()}


def stop_ids(generation_config: Path | None) -> list[int]:
    """Read the ids at which generation stops. There are none if the file is missing."""
    settings = read_json(generation_config) if generation_config and generation_config.exists() else {}
    return as_id_list(settings.get("eos_token_id"))


def as_id_list(eos_token_id: int | Iterable[int] | None) -> list[int]:
    """List an `eos_token_id`, which may be one id, several or none."""
    return [eos_token_id] if isinstance(eos_token_id, int) else list(eos_token_id or ())


def unheeded_stops(base: ModelSource, saved: Path, tokenizer: Any) -> str | None:
    """Word a note if an adapter stops where its base does not. peft reads only the base's generation config."""
    own = as_id_list(base.generation_settings.get("eos_token_id", getattr(base.config, "eos_token_id", None)))
    ids = [each for each in stop_ids(saved / GENERATION_CONFIG) if each not in own]
    if not ids:
        return None
    return (
        f"responses end on {listing(tokenizer.convert_ids_to_tokens(ids))}, at which the base model does not stop. "
        "peft ignores an adapter's generation config, so generate with "
        "generation_config=GenerationConfig.from_pretrained(OUT), or open it with loadmaster.load_adapter."
    )


def complete_configs(model: Any, folder: Path, stops: list[int]) -> None:
    """Write the model's generation config with these stop ids, and give `config.json` the ids and the saved dtype."""
    eos = stops[0] if len(stops) == 1 else stops
    if model.can_generate():
        settings = json.loads(model.generation_config.to_json_string(ignore_metadata=True))
        settings.pop("compile_config", None)
        _write_json(folder / GENERATION_CONFIG, settings | ({"eos_token_id": eos} if stops else {}))
    if not (path := folder / "config.json").exists():
        return
    saved, dtype = read_json(path), ResultFormat.of(model).dtype
    parts = [(model.config, saved)]
    parts += [(getattr(model.config, name), saved[name]) for name in model.config.sub_configs if saved.get(name)]
    for config, settings in parts:
        if dtype and "dtype" in settings:
            settings["dtype"] = str(dtype).removeprefix("torch.")
        is_text = config is model.config.get_text_config(decoder=True)
        if stops and (is_text or (settings is saved and "eos_token_id" in saved)):
            settings["eos_token_id"] = eos if _takes_eos(config, eos) else stops[0]
    _write_json(path, saved)


def _takes_eos(config: Any, eos: int | list[int]) -> bool:
    """Say whether a config takes these ids. Some hold one id, and refuse to load with a list."""
    try:
        type(config).from_dict(config.to_dict() | {"eos_token_id": eos})
    except (StrictDataclassError, TypeError, ValueError):
        return False
    return True


def _write_json(path: Path, settings: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
