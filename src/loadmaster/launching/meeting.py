"""Where the launchers of several nodes meet: from flags, torchrun's variables or Slurm's."""

from collections.abc import Mapping
from dataclasses import dataclass

from loadmaster.errors import InputError, excerpt
from loadmaster.hardware.selection import Hardware
from loadmaster.launching.slurm import slurm_job

_USUAL_PORT = "29500"
_EXAMPLE = (
    "on each node, run the command with --nodes N --rendezvous FIRST_HOST:29500 --node-rank K, or start it with srun."
)


@dataclass(frozen=True, kw_only=True)
class Meeting:
    host: str
    port: int
    nodes: int
    node: int
    hosted: bool  # torchrun is listening there already.


def find_meeting(hardware: Hardware, environment: Mapping[str, str]) -> Meeting | None:
    """None for a run on one machine."""
    if hardware.rendezvous == "none":
        return None
    job = slurm_job(environment)
    step = job if job and job.in_step else None
    nodes = hardware.nodes
    if nodes == 1:
        nodes = _number("GROUP_WORLD_SIZE", environment.get("GROUP_WORLD_SIZE") or str(step.nodes if step else 1))
    if nodes == 1:
        if hardware.node_rank or hardware.rendezvous:
            raise InputError("--rendezvous and --node-rank are for several nodes, but --nodes is 1.", _EXAMPLE)
        return None
    if environment.get("LOCAL_RANK", "0") != "0" or (step and step.local_task):
        raise InputError(
            "the command was started several times on one node, but it starts a worker for each device itself.",
            "start it once a node, with all its GPUs: srun --ntasks-per-node=1, or torchrun --nproc-per-node=1.",
        )

    host, port = environment.get("MASTER_ADDR") or (step and step.first_host), environment.get("MASTER_PORT")
    port = port or (str(step.port) if step else _USUAL_PORT)
    if given := hardware.rendezvous:
        host, port = given.rsplit(":", 1) if ":" in given and not given.endswith("]") else (given, port)
    ranks = (hardware.node_rank, environment.get("GROUP_RANK"), environment.get("NODE_RANK"), step and step.node_rank)
    node = next((_number("the node's rank", str(each)) for each in ranks if each is not None), None)
    if not host or node is None:
        missing = "which of them this is" if host else "where the first one is"
        raise InputError(f"--nodes is {nodes}, but nothing says {missing}.", _EXAMPLE)
    if node >= nodes or not 0 < _number("the rendezvous port", port) < 2**16:
        raise InputError(
            f"there is no node {node} of {nodes} at port {port}.", "count nodes from 0, and ports from 1 to 65535."
        )
    hosted = not given and environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return Meeting(host=host.strip("[]"), port=int(port), nodes=nodes, node=node, hosted=hosted)


def _number(name: str, text: str) -> int:
    if not text.isdecimal():
        raise InputError(f"{name} should be a whole number; found {excerpt(text)}.", _EXAMPLE)
    return int(text)
