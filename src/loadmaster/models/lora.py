"""LoRA settings: those of a new adapter, or those of the adapter that a job continues."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from loadmaster.config.errors import InputError, listing, suggestion
from loadmaster.config.job import Job
from loadmaster.config.options import flag
from loadmaster.config.pretrained.hub import locate, read_json
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.models.adapters import adapter_shapes, check_adapter, trained_rows
from loadmaster.models.compat import all_linear, refused_by_peft
from loadmaster.models.skeleton import build_on_meta
from loadmaster.models.vocabulary import TokenRows, are_plain, find_ends, token_rows

DEFAULT_RANK = 16


def resolve_lora(job: Job, source: ModelSource) -> Job:
    """Return the job with its LoRA fields checked against the model and filled in."""
    if job.adapter:
        job = _continued(job, locate(job.adapter))
    if job.add_tokens:
        token_rows(source, job, guess=True)  # Refuses what cannot be added, and fetches the tokenizer for workers.
    if job.method == "full" or job.adapter:
        return job
    if job.lora_targets in {(), ("all-linear",)}:
        job = replace(job, lora_targets=None)
    if job.lora_targets:
        _check_targets(job.lora_targets, source)
    rank = job.lora_rank or DEFAULT_RANK
    return job.with_defaults(lora_rank=rank, lora_alpha=2 * rank, lora_dropout=0.0)


def add_lora(model: Any, job: Job, rows: TokenRows | None = None) -> Any:
    """Wrap `model` in a new adapter, or in one of the shape that the job continues. peft draws it on the CPU."""
    from peft import LoraConfig, PeftConfig, get_peft_model
    from peft.utils.other import TrainableTokensWrapper

    if job.adapter:
        config = PeftConfig.from_pretrained(job.adapter)
        config.lora_dropout, config.inference_mode = job.lora_dropout, False
        config.base_model_name_or_path = model.name_or_path
    else:
        assert job.lora_alpha is not None
        task_type = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
        config = LoraConfig(
            r=job.lora_rank,
            lora_alpha=int(job.lora_alpha) if job.lora_alpha.is_integer() else job.lora_alpha,
            lora_dropout=job.lora_dropout,
            target_modules=list(job.lora_targets) if job.lora_targets else "all-linear",
            exclude_modules=None if job.lora_targets else refused_by_peft(model),
            task_type=task_type if model.main_input_name == "input_ids" else None,
        )
    if rows and rows.trained:
        _train_rows(model, config, job, rows)
    try:
        wrapped = get_peft_model(model, config)
    except ValueError as error:
        raise InputError(
            f"peft cannot add this adapter to {model.name_or_path}: {' '.join(str(error).split())[:300]}",
            "give the model that the adapter was trained on."
            if job.adapter
            else "change --lora-targets or --lora-dropout.",
        ) from None
    if rows and rows.trained:
        _check_rows_are_used(model)
    _patch_trainable_tokens(model)
    if isinstance(head := model.get_output_embeddings(), TrainableTokensWrapper):
        head.out_features = len(head.original_module.weight)  # Some models' losses ask for it.
    return wrapped


def _train_rows(model: Any, config: Any, job: Job, rows: TokenRows) -> None:
    """Make the adapter's config train these tokens' rows, in the embedding and in the head."""
    ends = find_ends(model)
    if not are_plain(ends):
        raise InputError(
            f"peft cannot train single rows of {model.name_or_path}, whose embedding or head is no plain matrix: "
            f"{listing(type(end).__name__ for end in ends.values())}.",
            "use --method full, or leave --add-tokens out.",
        )
    names = [short_name(model, name) for name in ends]
    tied = getattr(model.config, "tie_word_embeddings", False)
    # peft ties the rows if the config says tied, whatever the weights are, and peft 0.20 drops the head's bias.
    takes_rows = len({id(end.weight) for end in ends.values()}) == (1 if tied else len(ends))
    takes_rows &= all(getattr(end, "bias", None) is None for end in ends.values())
    if job.adapter:
        leaves = {name.rpartition(".")[2] for name in ends}
        keys = [key.split(".") for key in adapter_shapes(job.adapter) if ".trainable_tokens_" not in key]
        held = {leaf for leaf in leaves if any(leaf in key for key in keys)}
        if set(rows.trained) <= trained_rows(job.adapter) or (held == leaves and not rows.pieces):
            return
        if held or not takes_rows:
            raise InputError(
                f"--add-tokens cannot give new rows to {job.adapter}, "
                + (f"which holds its own {listing(sorted(held))}." if held else "whose head takes none."),
                "merge the adapter into the model first, and train on that.",
            )
    elif not takes_rows or any(f".{name}".endswith(f".{each}") for name in ends for each in job.lora_targets or ()):
        # LoRA on the embedding and the head has a factor for each token, and peft gives such layers no rows.
        config.target_modules = {*(job.lora_targets or all_linear(model, config)), *names}
        return
    # A continued adapter's rows come first, so that its tensors fill the start of the new ones.
    saved = config.trainable_token_indices or {}
    first = short_name(model, _path_of_embedding(model, ends))
    if isinstance(saved, list):
        saved = {first: saved}
    indices = {}
    for path, name in zip(ends, names, strict=True):
        before: Sequence[int] = next((ids for key, ids in saved.items() if path.endswith(key)), ())
        indices[name] = list(dict.fromkeys([*before, *rows.trained]))
    config.trainable_token_indices = {first: indices[first]} if tied else indices


def _path_of_embedding(model: Any, ends: Mapping[str, Any]) -> str:
    """Find the path that `get_input_embeddings` follows. peft ties the other ends only to rows that are put there.

    Resizing leaves an encoder-decoder with one module under several paths.
    """
    for path, end in ends.items():
        model.set_submodule(path, mark := nn.Identity())
        followed = model.get_input_embeddings() is mark
        model.set_submodule(path, end)
        if followed:
            return path
    return next(iter(ends))


def _check_rows_are_used(model: Any) -> None:
    """Refuse a model in which peft has left an embedding or the head without the trained rows."""
    stacks = [model]
    if model.config.is_encoder_decoder:
        stacks = [model.get_decoder()]
        if model.main_input_name == "input_ids":  # Else its encoder reads audio or images.
            stacks.append(model.get_encoder())
    used = [each.get_input_embeddings() for each in stacks if isinstance(each, PreTrainedModel)]
    if not all(
        any(weight.requires_grad for weight in end.parameters())
        for end in (*used, model.get_output_embeddings())
        if end is not None
    ):
        raise InputError(
            f"peft cannot train added tokens in every embedding and head of {model.name_or_path}.",
            "use --method full, or leave --add-tokens out.",
        )


def short_name(model: nn.Module, path: str) -> str:
    """Find the shortest end of a module's path that no other path has. It is the same in each of a model's classes."""
    parts, paths = path.split("."), [name for name, _ in model.named_modules(remove_duplicate=False)]
    tails = (".".join(parts[start:]) for start in reversed(range(len(parts))))
    return next((tail for tail in tails if sum(each.endswith(tail) for each in paths) == 1), path)


def _patch_trainable_tokens(model: nn.Module) -> None:
    """Replace peft's forward, which at every call copies and differentiates the whole matrix for a few rows."""
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    for layer in model.modules():
        if isinstance(layer, TrainableTokensLayer):
            ids = torch.tensor(layer.token_indices["default"], device=layer.base_layer.weight.device)
            for name, buffer in zip(("sorted_ids", "places"), ids.sort(), strict=True):
                layer.register_buffer(name, buffer, persistent=False)
            layer.forward = functools.partial(_trainable_tokens_forward, layer)


def _trainable_tokens_forward(layer: Any, inputs: Tensor) -> Tensor:
    """Run the frozen embedding or head, and replace what the trained rows decide."""
    base, ids = layer.base_layer, layer.sorted_ids
    frozen = base(inputs)
    if layer.disable_adapters:
        return frozen
    rows = layer.trainable_tokens_delta["default"][layer.places]
    if isinstance(base, nn.Embedding):
        nearest = torch.searchsorted(ids, inputs.contiguous()).clamp(max=len(ids) - 1)
        own = nn.functional.embedding(nearest, rows).to(frozen.dtype) * getattr(base, "embed_scale", 1)
        return torch.where((ids[nearest] == inputs)[..., None], own.to(frozen.dtype), frozen)
    own = nn.functional.linear(inputs, rows.to(inputs.dtype), None if base.bias is None else base.bias[ids])
    return frozen.index_copy(-1, ids, own.to(frozen.dtype))


def cast_trainable(model: Any, dtype: torch.dtype) -> None:
    """Cast only the adapter. Upcasting the frozen rest would cost more than QLoRA saves."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)


def _check_targets(targets: tuple[str, ...], source: ModelSource) -> None:
    """Refuse a misspelt target, which peft ignores as long as another one matches."""
    skeleton = build_on_meta(source, torch.float32, media=True)
    matrices = [name for name, weight in skeleton.named_parameters(remove_duplicate=False) if weight.ndim > 1]
    paths = [f".{name.removesuffix('.weight')}" for name in matrices]
    known = list(dict.fromkeys(path.rpartition(".")[2] for path in paths))
    for target in targets:
        if not any(path.endswith(f".{target}") for path in paths):
            raise InputError(
                f"--lora-targets names {target!r}, but the model has no such layer.{suggestion(target, known)}",
                f"choose among {listing(known, 30)}, or leave the flag out to adapt every linear layer.",
            )


def _continued(job: Job, adapter: str) -> Job:
    fix = "give the --out folder of a LoRA run, or an adapter saved by peft."
    saved = read_json(check_adapter(adapter))
    if saved.get("peft_type") != "LORA":
        raise InputError(f"--adapter {adapter} is of type {saved.get('peft_type')}, not LORA.", fix)
    shape = {"lora_rank": saved.get("r"), "lora_alpha": saved.get("lora_alpha")}
    for name, value in shape.items():
        if getattr(job, name) not in {None, value}:
            raise InputError(
                f"{flag(name)} is {getattr(job, name):g}, but the adapter in {adapter} has {value}.",
                f"leave {flag(name)} out: a continued adapter keeps its shape.",
            )
    targets = saved.get("target_modules") or ()
    if job.lora_targets and job.lora_targets != ("all-linear",) and _leaves(job.lora_targets) != _leaves(targets):
        raise InputError(
            f"--lora-targets is {listing(job.lora_targets)}, but {adapter} adapts {listing(_leaves(targets))}.",
            "leave --lora-targets out: a continued adapter keeps its shape.",
        )
    return replace(job, adapter=adapter).with_defaults(**shape, lora_dropout=saved.get("lora_dropout", 0.0))


def _leaves(targets: Any) -> list[str]:
    return [targets] if isinstance(targets, str) else sorted({name.rpartition(".")[2] for name in targets})
