"""What `#SBATCH` lines and srun's flags ask Slurm for."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from loadmaster.diagnose.commands.flags import Flags, leading_flags
from loadmaster.diagnose.commands.words import unknown, whole_number
from loadmaster.hardware.slurm import slurm_job

_ALIASES = {"N": "nodes", "n": "ntasks", "G": "gpus", "c": "cpus_per_task", "p": "partition", "t": "time"} | {
    "tasks_per_node": "ntasks_per_node",
    "D": "chdir",
    "K": "kill_on_bad_exit",
}
_SWITCHES = {
    *("exclusive", "exact", "overlap", "overcommit", "oversubscribe", "label", "unbuffered", "verbose", "quiet", "pty"),
    *("kill_on_bad_exit", "no_kill", "preserve_env", "requeue", "no_requeue", "parsable", "contiguous", "multi_prog"),
    *("container_writable", "container_mount_home", "no_container_mount_home", "container_remap_root", "hold"),
    *"luvQOsEkH",
}


@dataclass(frozen=True)
class Allocation:
    options: dict[str, str] = field(default_factory=dict)

    def _count(self, name: str) -> int | None:
        """Read the count in an option such as `4`, `a100:4` or the range `4-8`."""
        return whole_number(self.options.get(name, "").rpartition(":")[2].partition("-")[0])

    @property
    def nodes(self) -> int:
        tasks, each = self._count("ntasks"), self._count("ntasks_per_node")
        return self._count("nodes") or (-(-tasks // each) if tasks and each else 1)

    @property
    def all_tasks(self) -> int | None:
        return self._count("ntasks")

    @property
    def tasks(self) -> int | None:
        """The tasks on each node. None if Slurm is free to spread them."""
        total, each = self._count("ntasks"), self._count("ntasks_per_node")
        if total is None:
            return each or (None if "ntasks" in self.options or "ntasks_per_node" in self.options else 1)
        if total > 1 and not each and not self._count("nodes") and not self._count("gpus") and not self._gres:
            return None
        return min(each or total, -(-total // self.nodes))

    @property
    def _gres(self) -> int | None:
        found = re.search(r"(?:^|,)(?:gres[:/])?gpu(?::[^,]*)?(?:,|$)", self.options.get("gres", ""))
        if not found:
            return self._count("gpus_per_node")
        last = found[0].strip(",").partition("(")[0].rpartition(":")[2]
        return whole_number(last) or (1 if re.fullmatch(r"[\w./-]+", last, re.ASCII) else None)  # Or a placeholder.

    @property
    def gpus(self) -> int | None:
        """The GPUs on each node."""
        total, each = self._count("gpus"), self._each_task
        return self._gres or (total and -(-total // self.nodes)) or (each and self.tasks and each * self.tasks)

    @property
    def gpus_per_task(self) -> int | None:
        """How many a task of srun sees, if it is bound to some of the node's."""
        general = re.search(r"gres/gpu:([^+]*)", self.options.get("tres_bind", ""))
        binding = (general[1] if general else self.options.get("gpu_bind", "")).removeprefix("verbose,")
        if binding.startswith(("single", "map")):
            return 1
        if binding:  # It replaces the one that --gpus-per-task implies.
            return whole_number(binding.removeprefix("per_task:"))
        return self._each_task or (1 if "ntasks_per_gpu" in self.options else None)

    @property
    def _each_task(self) -> int | None:
        general = re.search(r"gres/gpu(?::[a-zA-Z]\w*)?[:=](\d{1,4})", self.options.get("tres_per_task", ""))
        return int(general[1]) if general else self._count("gpus_per_task")

    def variables(self) -> dict[str, str]:
        """Return the variables that a batch script finds set. Those that are absent are unknown."""
        counts = {"NNODES": self.nodes, "JOB_NUM_NODES": self.nodes, "GPUS_ON_NODE": self.gpus}
        counts |= {"NTASKS": self.tasks and self.tasks * self.nodes}
        named = ("gpus", "gpus_per_node", "gpus_per_task", "ntasks_per_node", "cpus_per_task")
        known = {name: str(count) for name, count in counts.items() if count}
        known |= {name.upper(): self.options[name] for name in named if name in self.options}
        return {"SLURM_JOB_ID": unknown("$SLURM_JOB_ID")} | {f"SLURM_{name}": value for name, value in known.items()}

    def with_flags(self, flags: Flags) -> "Allocation":
        """Apply flags. One that counts tasks or GPUs replaces every other way of counting them."""
        options = dict(self.options)
        for alike in ({"ntasks", "ntasks_per_node"}, {"gres", "gpus", "gpus_per_node"}):
            if alike & set(flags.given):
                options = {name: value for name, value in options.items() if name not in alike}
        if (
            "gpus_per_task" in options
            and self.gpus
            and not {"gres", "gpus", "gpus_per_node"} & {*options, *flags.given}
        ):
            options["gpus_per_node"] = str(self.gpus)
        return Allocation(options | {name: flag.value for name, flag in flags.given.items()})


def slurm_flags(words: Sequence[str], start: int) -> Flags:
    return leading_flags(words, start, _SWITCHES, _ALIASES)


def directives(script: str) -> Allocation | None:
    """Read the `#SBATCH` lines, down to the first command as sbatch does."""
    options: dict[str, str] = {}
    for line in map(str.strip, script.splitlines()):
        if line and not line.startswith("#"):
            break
        if re.match(r"#SBATCH\s", line):
            try:
                words = shlex.split(line[1:], comments=True)
            except ValueError:
                words = line.split()
            options |= {name: flag.value for name, flag in slurm_flags(words, 1).given.items()}
    return Allocation(options) if options else None


def inherited(environment: Mapping[str, str]) -> Allocation | None:
    """Return the job that this process is in."""
    if (job := slurm_job(environment)) is None:
        return None
    names = {"nodes": "JOB_NUM_NODES", "gpus_per_node": "GPUS_ON_NODE"}
    names |= {name: name.upper() for name in ("ntasks", "ntasks_per_node", "gpus_per_task")}
    return Allocation({key: job.text(name) for key, name in names.items() if job.text(name)})
