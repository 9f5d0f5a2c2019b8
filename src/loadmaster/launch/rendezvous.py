"""The rendezvous of several nodes, and the JSON that their launchers exchange through torchrun's store."""

import contextlib
import itertools
import json
import os
import re
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil

from loadmaster.config.errors import InputError, RunError, excerpt, first_line
from loadmaster.hardware.slurm import slurm_job
from loadmaster.launch.failures import LostPeerError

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
    """Find the rendezvous from the flags of these names, or else the environment. None for a run on one machine."""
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


_JOIN_SECONDS = 600
_BEAT_SECONDS = 1
_SILENCE_SECONDS = 30
_POLL_SECONDS = 0.05


class Cluster:
    """A launcher's connection to the other nodes'. All make the same exchanges, in the same order."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.rendezvous = rendezvous
        self._store = _join(rendezvous)
        self._rounds = itertools.count()
        self._beats = dict.fromkeys(range(rendezvous.nodes), (0, time.monotonic()))
        self._left = threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def exchange(self, value: Any) -> list[Any]:
        """Send `value`, and return every node's."""
        number = next(self._rounds)
        keys = [f"{number}/{node}" for node in range(self.rendezvous.nodes)]
        with self._reachable():
            self._store.set(keys[self.rendezvous.node], json.dumps(value))
            while not self._store.check(keys):
                self.listen()
                time.sleep(_POLL_SECONDS)
            return [json.loads(text) for text in self._store.multi_get(keys)]

    def raise_alarm(self, name: str) -> None:
        with self._reachable():
            self._store.set(f"alarm/{name}", "")

    def listen(self, alarm: str | None = None) -> None:
        """Raise if a node has gone silent, or has raised the alarm."""
        with self._reachable():
            if alarm and self._store.check([f"alarm/{alarm}"]):
                raise LostPeerError("another node failed.", "see what it printed.")
            now = time.monotonic()
            for node, (count, since) in self._beats.items():
                if now - since > _SILENCE_SECONDS:
                    if (latest := self._store.add(f"beat/{node}", 0)) == count:
                        raise _lost(node, f"nothing for {_SILENCE_SECONDS} s")
                    self._beats[node] = latest, now

    def leave(self) -> None:
        """Leave the cluster. The first node holds the store, so it goes last."""
        with contextlib.suppress(RunError), self._reachable():
            others = [f"left/{node}" for node in range(1, self.rendezvous.nodes)]
            self._store.set(f"left/{self.rendezvous.node}", "")
            patience = time.monotonic() + 5 * _BEAT_SECONDS
            while not self.rendezvous.node and not self._store.check(others) and time.monotonic() < patience:
                time.sleep(_POLL_SECONDS)
        self._left.set()
        del self._store

    def network(self) -> dict[str, str]:
        """Return the variables that choose the interface. gloo would take that of the host's name, often loopback."""
        routes = self.exchange(_route(self.rendezvous))
        # The first node's address is the one at which the others reach it.
        own = routes[self.rendezvous.node][0] if self.rendezvous.node else routes[-1][1]
        found = psutil.net_if_addrs().items()
        interfaces = {each.address.partition("%")[0]: name for name, addresses in found for each in addresses}
        if (interface := interfaces.get(own)) is None:
            return {}
        backends = ("GLOO", "NCCL") if interface.startswith("lo") else ("GLOO",)
        return {name: interface for each in backends if (name := f"{each}_SOCKET_IFNAME") not in os.environ}

    def _beat(self) -> None:
        with contextlib.suppress(RuntimeError, AttributeError):  # The store has gone.
            while not self._left.wait(_BEAT_SECONDS):
                self._store.add(f"beat/{self.rendezvous.node}", 1)

    @contextlib.contextmanager
    def _reachable(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise _lost(0, first_line(error)) from None


def _lost(node: int, detail: str) -> RunError:
    return RunError(f"node {node} no longer answers ({detail}).", "run the same command on every node again.")


def _route(rendezvous: Rendezvous) -> tuple[str, str]:
    """Return this end's address and the first node's. Connecting a datagram socket sends nothing."""
    family, kind, _, _, address = socket.getaddrinfo(rendezvous.host, rendezvous.port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0], probe.getpeername()[0]


def _join(rendezvous: Rendezvous) -> Any:
    import torch.distributed as dist
    from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

    host, port = rendezvous.host, rendezvous.port

    def connect() -> Any:
        if rendezvous.hosted:
            prefix = f"loadmaster/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
            return dist.PrefixStore(prefix, dist.TCPStore(host, port, timeout=timedelta(seconds=_JOIN_SECONDS)))
        handler = StaticTCPRendezvous(host, port, rendezvous.node, rendezvous.nodes, "loadmaster", _JOIN_SECONDS)
        return handler.next_rendezvous().store

    def wait_for_the_others() -> None:
        try:
            joined.set_result(connect())
        except RuntimeError as error:
            joined.set_exception(error)

    joined: Future[Any] = Future()
    threading.Thread(target=wait_for_the_others, daemon=True).start()  # In this thread, Ctrl-C would go unheard.
    try:
        return joined.result()
    except RuntimeError as error:
        raise RunError(
            f"the rendezvous of {rendezvous.nodes} nodes at {host}:{port} failed: {first_line(error)}",
            f"start all of them within {_JOIN_SECONDS // 60} minutes, each with its own --node-rank, "
            "and give a port that is free on the first and open to the others.",
        ) from None
