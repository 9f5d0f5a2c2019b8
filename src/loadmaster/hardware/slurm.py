"""The one reader of the variables that Slurm sets: this process's job, step, task and GPUs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from loadmaster.config.errors import InputError, excerpt

# Above the ports that services use, and below those that Linux hands to outgoing connections.
_PORTS = range(20000, 29400)


def number_in(environment: Mapping[str, str], *names: str) -> int | None:
    """Read the first of the variables that is set. A negative number means that there is none."""
    for name in names:
        if text := environment.get(name, "").strip():
            if not re.fullmatch(r"-?[0-9]+", text):
                raise InputError(f"{name} should be a number; found {excerpt(text)}.", "leave it to the launcher.")
            return int(text) if int(text) >= 0 else None
    return None


@dataclass(frozen=True)
class Slurm:
    """Slurm's variables. A step may have fewer nodes and tasks than its job, so the step's come first."""

    environment: Mapping[str, str]

    def text(self, *names: str) -> str:
        return next(filter(None, (self.environment.get(f"SLURM_{name}") for name in names)), "")

    def number(self, *names: str) -> int | None:
        return number_in(self.environment, *(f"SLURM_{name}" for name in names))

    @property
    def nodes(self) -> int:
        return self.number("STEP_NUM_NODES", "JOB_NUM_NODES", "NNODES") or 1

    @property
    def node_rank(self) -> int:
        return self.number("NODEID") or 0

    @property
    def first_host(self) -> str:
        return first_host(self.text("STEP_NODELIST", "JOB_NODELIST", "NODELIST") or "localhost")

    @property
    def in_step(self) -> bool:
        """Whether srun started it. The batch script and salloc's shell have ids from the top of the 32-bit range."""
        step = self.text("STEP_ID", "STEPID")
        return step.isdecimal() and int(step) < 0xFFFFFFF0

    @property
    def port(self) -> int:
        """A port that is the same on every node, and unlike that of the jobs and steps around it."""
        step = int(self.text("STEP_ID", "STEPID")) if self.in_step else 0
        return _PORTS[((self.number("JOB_ID", "JOBID") or 0) + 1009 * step) % len(_PORTS)]

    @property
    def tasks(self) -> int:
        """The number of tasks on all nodes. A batch script has the variables of the first task, but it is no task."""
        of_job = None if self.environment.get("ENVIRONMENT") == "BATCH" else self.number("NTASKS")
        return self.number("STEP_NUM_TASKS") or of_job or 1

    @property
    def local_task(self) -> int | None:
        return self.number("LOCALID")

    @property
    def local_tasks(self) -> int:
        """The number of tasks on this node. Slurm writes them for all nodes, as in `4(x2),3`."""
        node = self.node_rank
        for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", self.text("STEP_TASKS_PER_NODE", "TASKS_PER_NODE")):
            if (node := node - int(repeats or 1)) < 0:
                return int(count)
        return -(-self.tasks // (self.number("NNODES") or 1))

    @property
    def binds_gpus(self) -> bool:
        """Whether each task sees only its own."""
        return bool(self.text("GPUS_PER_TASK")) and "none" not in self.text("GPU_BIND")


def slurm_job(environment: Mapping[str, str]) -> Slurm | None:
    """Return the job's variables, or None outside a job."""
    return slurm if (slurm := Slurm(environment)).text("JOB_ID", "JOBID") else None


def first_host(node_list: str) -> str:
    """Return `gpu07` for `gpu[07-09,12],cpu1`, as `scontrol show hostnames` would begin."""
    return re.sub(r"\[([^\],-]*)[^\]]*\]", r"\1", node_list).partition(",")[0].strip()
