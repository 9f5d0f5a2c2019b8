"""This process's place in a Slurm job, from the variables that Slurm sets."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from loadmaster.config.errors import InputError, excerpt

# Above the ports that services use, and below those that Linux hands to outgoing connections.
_PORTS = range(20000, 29400)


@dataclass(frozen=True, kw_only=True)
class SlurmJob:
    nodes: int
    node_rank: int
    first_host: str
    port: int  # The same on every node, and unlike that of the jobs and steps around it.
    in_step: bool  # Started by srun. The batch script itself runs on the first node alone.
    local_task: int  # Above 0 if srun started several tasks on this node.


def slurm_job(environment: Mapping[str, str]) -> SlurmJob | None:
    """None outside a job. A step may have fewer nodes than its job, so its variables come first."""

    def first(*names: str) -> str | None:
        return next(filter(None, (environment.get(f"SLURM_{name}") for name in names)), None)

    def number(*names: str, default: int = 0) -> int:
        text = first(*names) or str(default)
        if not text.isdecimal():
            raise InputError(f"SLURM_{names[0]} should be a number; found {excerpt(text)}.", "leave it to Slurm.")
        return int(text)

    if first("JOB_ID", "JOBID") is None:
        return None
    # The batch script and salloc's shell are steps too, with ids from the top of the 32-bit range.
    step = first("STEP_ID", "STEPID") or ""
    in_step = step.isdecimal() and int(step) < 0xFFFFFFF0
    return SlurmJob(
        nodes=number("STEP_NUM_NODES", "JOB_NUM_NODES", "NNODES", default=1),
        node_rank=number("NODEID"),
        first_host=first_host(first("STEP_NODELIST", "JOB_NODELIST", "NODELIST") or "localhost"),
        port=_PORTS[(number("JOB_ID", "JOBID") + (1009 * int(step) if in_step else 0)) % len(_PORTS)],
        in_step=in_step,
        local_task=number("LOCALID"),
    )


def first_host(node_list: str) -> str:
    """`gpu07` of `gpu[07-09,12],cpu1`, as `scontrol show hostnames` would begin."""
    return re.sub(r"\[([^\],-]*)[^\]]*\]", r"\1", node_list).partition(",")[0].strip()
