"""Where the launchers of several nodes meet: from flags, torchrun's variables or Slurm's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from loadmaster.config.errors import InputError, excerpt
from loadmaster.hardware.slurm import slurm_job

_USUAL_PORT = 29500
_EXAMPLE = "run it on each with --nodes N --node-rank N --rendezvous HOST, or under srun."


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    host: str
    port: int
    nodes: int
    node: int
    hosted: bool  # torchrun is listening there already.


def find_rendezvous(
    nodes: int | None, node_rank: int | None, rendezvous: str | None, environment: Mapping[str, str]
) -> Rendezvous | None:
    """From the flags of those names, where they are given. None for a run on one machine."""
    if rendezvous == "none":
        return None
    job = slurm_job(environment)
    if nodes is None:
        of_step = job.nodes if job and job.in_step else 1
        nodes = _number("GROUP_WORLD_SIZE", environment.get("GROUP_WORLD_SIZE") or str(of_step))
    if nodes == 1:
        if node_rank or rendezvous:
            raise InputError("--node-rank and --rendezvous are for several machines.", "add --nodes N, or drop them.")
        return None
    if environment.get("LOCAL_RANK", "0") != "0" or (job and job.in_step and job.local_task):
        raise started_twice()
    given = (node_rank, environment.get("GROUP_RANK"), environment.get("NODE_RANK"))
    node = next((_number("the node's rank", str(each)) for each in given if each is not None), None)
    if node is None and job and not job.in_step and not job.node_rank and job.text("JOB_GPUS"):
        raise InputError(
            f"the job has {nodes} nodes, but a batch script runs only on the first, which would wait for the others.",
            "write `srun --ntasks-per-node=1 loadmaster ...`, or give --nodes 1.",
        )
    node = job.node_rank if node is None and job else node
    address = rendezvous or environment.get("MASTER_ADDR") or (job and job.first_host)
    if not address or node is None:
        missing = "which of them this is" if address else "where the first one is"
        raise InputError(f"--nodes is {nodes}, but nothing says {missing}.", _EXAMPLE)
    if node >= nodes:
        raise InputError(f"--node-rank {node} is not one of {nodes} machines.", f"count them from 0 to {nodes - 1}.")
    found = re.fullmatch(r"(\[[\da-fA-F:]+\]|[\w.-]+)(?::(\d{1,5}))?", address)
    port = (found and found[2]) or environment.get("MASTER_PORT") or str(job.port if job else _USUAL_PORT)
    if not found or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(
            f"{excerpt(address)} with port {excerpt(port)} is not an address.", "write it as in node1:29500."
        )
    hosted = not rendezvous and environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return Rendezvous(host=found[1].strip("[]"), port=int(port), nodes=nodes, node=node, hosted=hosted)


def started_twice() -> InputError:
    return InputError(
        "the command was started more than once on this node, but it starts a process for each device itself.",
        "start it once a node, with all its GPUs: srun --ntasks-per-node=1, or torchrun --nproc-per-node=1.",
    )


def _number(name: str, text: str) -> int:
    if not text.isdecimal():
        raise InputError(f"{name} should be a whole number; found {excerpt(text)}.", _EXAMPLE)
    return int(text)
