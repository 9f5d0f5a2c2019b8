"""LoRA settings: those of a new adapter, or those of the adapter that a job continues."""

from dataclasses import replace
from typing import Any

import torch

from loadmaster.errors import InputError, listing, suggestion
from loadmaster.job import Job
from loadmaster.models.adapters import check_adapter
from loadmaster.models.compat import refused_by_peft
from loadmaster.models.files import locate, read_json
from loadmaster.models.skeleton import build_weightless
from loadmaster.models.source import ModelSource
from loadmaster.options import flag

DEFAULT_RANK = 16


def resolve_lora(job: Job, source: ModelSource) -> Job:
    """The job with its LoRA fields checked against the model and filled in."""
    if job.method == "full":
        return job
    if job.adapter:
        return _continued(job, locate(job.adapter))
    if job.lora_targets in {(), ("all-linear",)}:
        job = replace(job, lora_targets=None)
    if job.lora_targets:
        _check_targets(job.lora_targets, source)
    rank = job.lora_rank or DEFAULT_RANK
    return job.with_defaults(lora_rank=rank, lora_alpha=2 * rank, lora_dropout=0.0)


def add_lora(model: Any, job: Job) -> Any:
    """Wrap `model` in a new adapter, or in one of the shape that the job continues. peft draws it on the CPU."""
    from peft import LoraConfig, PeftConfig, get_peft_model

    if job.adapter:
        config = PeftConfig.from_pretrained(job.adapter)
        config.lora_dropout, config.inference_mode = job.lora_dropout, False
        config.base_model_name_or_path = model.name_or_path
    else:
        assert job.lora_alpha is not None
        config = LoraConfig(
            r=job.lora_rank,
            lora_alpha=int(job.lora_alpha) if job.lora_alpha.is_integer() else job.lora_alpha,
            lora_dropout=job.lora_dropout,
            target_modules=list(job.lora_targets) if job.lora_targets else "all-linear",
            exclude_modules=None if job.lora_targets else refused_by_peft(model.config),
            task_type=("SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM")
            if model.main_input_name == "input_ids"
            else None,
        )
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise InputError(
            f"peft cannot add this adapter to {model.name_or_path}: {' '.join(str(error).split())[:300]}",
            "give the model that the adapter was trained on."
            if job.adapter
            else "change --lora-targets or --lora-dropout.",
        ) from None


def cast_trainable(model: Any, dtype: torch.dtype) -> None:
    """Only the adapter changes dtype. Upcasting the frozen rest would cost more than QLoRA saves."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)


def _check_targets(targets: tuple[str, ...], source: ModelSource) -> None:
    """peft ignores a misspelt target as long as another one matches."""
    skeleton = build_weightless(source, torch.float32, media=True)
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
