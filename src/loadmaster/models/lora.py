"""LoRA settings: those of a new adapter, or those of the adapter that a job continues."""

import json
from dataclasses import replace
from typing import Any

import torch

from loadmaster.errors import InputError, first_line, listing, suggestion
from loadmaster.job import Job
from loadmaster.models.files import check_whole, fetch, fetch_first, locate
from loadmaster.models.source import auto_class
from loadmaster.options import flag

DEFAULT_RANK = 16


def resolve_lora(job: Job, config: Any) -> Job:
    """The job with its LoRA fields checked against the model and filled in."""
    if job.method == "full":
        return job
    if job.adapter:
        return _continued(job, locate(job.adapter))
    if job.lora_targets in {(), ("all-linear",)}:
        job = replace(job, lora_targets=None)
    if job.lora_targets:
        _check_targets(job.lora_targets, config)
    rank = job.lora_rank or DEFAULT_RANK
    return job.with_defaults(lora_rank=rank, lora_alpha=2 * rank, lora_dropout=0.0)


def add_lora(model: Any, job: Job) -> Any:
    """Wrap `model` in a new adapter. peft draws it on the CPU, so only the seed decides its values."""
    from peft import LoraConfig, get_peft_model  # Slow to import, and only workers need it.

    assert job.lora_alpha is not None
    config = LoraConfig(
        r=job.lora_rank,
        lora_alpha=int(job.lora_alpha) if job.lora_alpha.is_integer() else job.lora_alpha,
        lora_dropout=job.lora_dropout,
        target_modules=list(job.lora_targets) if job.lora_targets else "all-linear",
        task_type="SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
    )
    torch.manual_seed(job.seed)
    return get_peft_model(model, config)


def _check_targets(targets: tuple[str, ...], config: Any) -> None:
    """peft ignores a misspelt target as long as another one matches."""
    with torch.device("meta"):
        skeleton = auto_class(config).from_config(config)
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
    path = fetch(adapter, "adapter_config.json")
    weights = path and fetch_first(adapter, ("adapter_model.safetensors", "adapter_model.bin"))
    if path is None or weights is None:
        raise InputError(f"--adapter {adapter} lacks adapter_config.json or adapter_model.safetensors.", fix)
    check_whole(weights)
    try:
        saved = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {first_line(error)}", fix) from None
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
