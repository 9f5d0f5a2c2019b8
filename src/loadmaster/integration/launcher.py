"""How this process was started: alone or as one of several ranks, and whether an engine will shard the model."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from transformers.integrations.deepspeed import deepspeed_config

from loadmaster.config.pretrained.hub import read_json
from loadmaster.hardware.slurm import Slurm, number_in


@dataclass(frozen=True, kw_only=True)
class Launcher:
    local_rank: int | None = None  # None for a plain `python script.py`.
    local_ranks: int | None = None  # None if the launcher does not say.
    ranks: int = 1
    by_slurm: bool = False  # srun started each rank itself, and may have shown each only its own GPUs.
    bound: bool = False  # It has.
    engine: str | None = None  # "fsdp" or "deepspeed".
    shards_weights: bool = False


def detect_launcher(environment: Mapping[str, str], will_shard: bool = False) -> Launcher:
    """Read how this process was started. `will_shard` is the word of a script that has no TrainingArguments yet."""
    slurm, number = Slurm(environment), functools.partial(number_in, environment)
    task = slurm.local_task if slurm.tasks > 1 or slurm.local_task else None
    local_rank = number("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")
    local_ranks = number("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
    by_slurm = task is not None and "TORCHELASTIC_RUN_ID" not in environment and local_rank in {None, task}
    if by_slurm:
        local_rank, local_ranks = task, local_ranks or slurm.local_tasks
    stage = _zero_stage(environment)
    fsdp = environment.get("ACCELERATE_USE_FSDP", "").lower() in {"1", "true"} or will_shard
    fsdp |= local_rank is not None and "FSDP_CPU_RAM_EFFICIENT_LOADING" in environment  # TrainingArguments sets it.
    return Launcher(
        local_rank=local_rank,
        local_ranks=local_ranks,
        ranks=number("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE") or (slurm.tasks if by_slurm else local_ranks) or 1,
        by_slurm=by_slurm,
        bound=by_slurm and slurm.binds_gpus,
        engine="deepspeed" if stage else "fsdp" if fsdp else None,
        shards_weights=stage == 3 if stage else fsdp,
    )


def _zero_stage(environment: Mapping[str, str]) -> int:
    """From TrainingArguments, if they exist already, or else from what `accelerate launch` passed on."""
    config = deepspeed_config()
    if config is None and environment.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        path = Path(environment.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", ""))
        config = read_json(path) if path.is_file() else {}
    if config is None:
        return 0
    stage = str(config.get("zero_optimization", {}).get("stage", "auto"))
    stage = stage if stage.isdigit() else environment.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "")
    return int(stage) if stage.isdigit() else 2  # accelerate's default.
