"""How this process was started: alone or as one of several ranks, and whether an engine will shard the model."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from transformers.integrations.deepspeed import deepspeed_config

from loadmaster.config.errors import InputError, excerpt
from loadmaster.config.pretrained.hub import read_json


@dataclass(frozen=True, kw_only=True)
class Launcher:
    local_rank: int | None = None  # None for a plain `python script.py`.
    local_ranks: int | None = None  # None if the launcher does not say.
    ranks: int = 1
    by_slurm: bool = False  # srun started each rank itself, and may have shown each only its own GPUs.
    bound: bool = False  # It has.
    engine: str | None = None  # "fsdp" or "deepspeed".
    shards_weights: bool = False


def detect_launcher(environment: Mapping[str, str], layout: str | None) -> Launcher:
    """`layout` is the script's word that it shards, for one whose TrainingArguments are not made yet."""

    def number(*names: str) -> int | None:
        for name in names:
            if text := environment.get(name, "").strip():
                if not re.fullmatch(r"-?\d+", text):
                    raise InputError(f"{name} should be a number; found {excerpt(text)}.", "leave it to the launcher.")
                return int(text) if int(text) >= 0 else None
        return None

    # A batch script has the variables of the job's first task, but it is no task.
    tasks = number("SLURM_STEP_NUM_TASKS") or (
        number("SLURM_NTASKS") if environment.get("ENVIRONMENT") != "BATCH" else 1
    )
    task = number("SLURM_LOCALID") if (tasks or 1) > 1 or number("SLURM_LOCALID") else None
    local_rank = number("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")
    local_ranks = number("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
    by_slurm = task is not None and "TORCHELASTIC_RUN_ID" not in environment and local_rank in {None, task}
    if by_slurm:
        local_rank = task
        local_ranks = local_ranks or _tasks_here(environment, number("SLURM_NODEID") or 0)
        local_ranks = local_ranks or math.ceil((tasks or 1) / (number("SLURM_NNODES") or 1))
    stage = _zero_stage(environment)
    fsdp = environment.get("ACCELERATE_USE_FSDP", "").lower() in {"1", "true"} or layout in {"zero2", "zero3"}
    fsdp |= local_rank is not None and "FSDP_CPU_RAM_EFFICIENT_LOADING" in environment  # TrainingArguments sets it.
    return Launcher(
        local_rank=local_rank,
        local_ranks=local_ranks,
        ranks=number("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE") or (tasks if by_slurm else local_ranks) or 1,
        by_slurm=by_slurm,
        bound=by_slurm and "SLURM_GPUS_PER_TASK" in environment and "none" not in environment.get("SLURM_GPU_BIND", ""),
        engine="deepspeed" if stage else "fsdp" if fsdp else None,
        shards_weights=stage == 3 if stage else fsdp,
    )


def _tasks_here(environment: Mapping[str, str], node: int) -> int | None:
    """Slurm writes them for all nodes, as in `4(x2),3`."""
    text = environment.get("SLURM_STEP_TASKS_PER_NODE") or environment.get("SLURM_TASKS_PER_NODE", "")
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", text):
        if (node := node - int(repeats or 1)) < 0:
            return int(count)
    return None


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
