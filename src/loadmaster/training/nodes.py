"""The nodes of a run. The main one prepares, plans and publishes; the others start their workers at its word."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from loadmaster.config.devices import Device, Machine
from loadmaster.config.errors import InputError, LoadmasterError, Log, RunError
from loadmaster.config.files import from_json, read_dataclass
from loadmaster.config.job import Job
from loadmaster.config.options import flag
from loadmaster.config.pretrained.hub import fetch_weights, pin
from loadmaster.config.pretrained.source import open_source
from loadmaster.launch.claims import RunClaims
from loadmaster.launch.failures import LostPeerError, StoppedError, as_plain, from_plain
from loadmaster.launch.rendezvous import Cluster
from loadmaster.launch.supervisor import run_workers
from loadmaster.models.lora import resolve_lora
from loadmaster.training.events import WORKER_CONFIG, WorkerConfig
from loadmaster.training.resumption import differences
from loadmaster.training.run import Run


class SingleNode:
    """A run on one machine."""

    node = 0

    def __init__(self, machine: Machine, log: Log, claims: RunClaims | None = None) -> None:
        self.machine, self._log, self._claims = machine, log, claims

    def keep_only(self, used: Sequence[Device], machine: Machine) -> Machine:
        """Give up the claims on the GPUs that the plan leaves out, and return `machine` without those."""
        released = self._claims.keep_only(used) if self._claims else set()
        return replace(machine, devices=tuple(each for each in machine.devices if each.uuid not in released))

    def store(self, scratch: Path, attempt: int) -> str:
        return str(scratch / f"rendezvous-{attempt}")

    def work(self, scratch: Path, logs: Path, environment: Mapping[str, str], poll: Callable[[], None]) -> None:
        """Run this node's workers, on the worker config in `scratch`."""
        plan = read_dataclass(WorkerConfig, scratch / WORKER_CONFIG).plan
        if ranks := [rank for rank in range(plan.processes) if plan.devices[rank].node == self.node]:
            run_workers(
                "loadmaster.training.worker", plan.devices, scratch, logs, poll, environment, ranks, self._stopping
            )

    def _stopping(self) -> None:
        self._log("stopping once this step is saved. A second signal stops at once.")


class MultiNode(SingleNode):
    def __init__(self, cluster: Cluster, own: Machine, job: Job, log: Log) -> None:
        self._cluster, self.node = cluster, cluster.rendezvous.node
        self._network, self._attempt = cluster.network(), 0
        flags = {flag(name): value for name, value in asdict(job).items()}
        nodes = cluster.exchange({"machine": asdict(own), "job": flags})
        for node, report in enumerate(nodes):
            if changed := differences(nodes[0]["job"], report["job"]):
                raise InputError(
                    f"node {node} has another job than node 0: {'; '.join(changed)}.", "run one command on all."
                )
        devices = tuple(
            from_json(Device, each | {"node": node})
            for node, report in enumerate(nodes)
            for each in report["machine"]["devices"]
        )
        if len({device.kind for device in devices}) > 1:
            without = next(device.node for device in devices if not device.is_gpu)
            raise InputError(
                f"node {without} has no usable GPU, but others do.", "check nvidia-smi there, or leave it out."
            )
        host_bytes = min(report["machine"]["host_bytes"] for report in nodes)
        super().__init__(replace(own, devices=devices, host_bytes=host_bytes), log)

    def store(self, scratch: Path, attempt: int) -> str:
        rendezvous = self._cluster.rendezvous
        return f"{rendezvous.host}:{rendezvous.port}/workers-{scratch.stat().st_ctime_ns}-{attempt}"

    def work(self, scratch: Path, logs: Path, environment: Mapping[str, str], poll: Callable[[], None]) -> None:
        self._cluster.exchange({"work": [str(scratch), str(logs), dict(environment)]})
        self._work(scratch, logs, environment, poll)

    def run_as_main(self, run_training: Callable[[], Run]) -> Run:
        try:
            run = run_training()
        except (Exception, KeyboardInterrupt) as error:
            with contextlib.suppress(RunError):
                self._cluster.exchange({"error": as_plain(_as_our_error(error))})
            raise
        self._cluster.exchange({"run": [run.to_json(), str(run.out)]})
        return run

    def run_as_worker(self) -> Run:
        self._log(f"this is node {self.node}. Node 0 prepares the data, and shows the progress.")
        while "run" not in (message := self._cluster.exchange(None)[0]):
            if "error" in message:
                raise from_plain(*message["error"])
            scratch, logs, environment = message["work"]
            with contextlib.suppress(LoadmasterError, KeyboardInterrupt):  # The first node has heard, and decides.
                self._work(Path(scratch), Path(logs), environment, lambda: None)
        text, out = message["run"]
        return Run.from_json(text, Path(out))

    def _work(self, scratch: Path, logs: Path, environment: Mapping[str, str], poll: Callable[[], None]) -> None:
        self._attempt += 1

        def listen() -> None:
            poll()
            self._cluster.listen(alarm=str(self._attempt))

        with self._sharing_failure():
            if self.node:
                _fetch(scratch, self.node)
        with self._sharing_failure():
            super().work(scratch, logs, self._network | dict(environment), listen)

    @contextlib.contextmanager
    def _sharing_failure(self) -> Iterator[None]:
        """Raise on every node if any fails: the cause, and not what followed from it."""
        own: BaseException | None = None
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            own = error
            self._cluster.raise_alarm(str(self._attempt))
        outcomes: list[Any] = self._cluster.exchange(own and as_plain(_as_our_error(own)))
        errors = sorted((from_plain(*each) for each in outcomes if each), key=lambda each: type(each) is LostPeerError)
        if errors:
            raise own if own and not isinstance(own, LoadmasterError) else errors[0]


def _as_our_error(error: BaseException) -> LoadmasterError:
    if isinstance(error, KeyboardInterrupt):
        return StoppedError("training was stopped by Ctrl-C on a node.", "run the same command again.")
    if isinstance(error, LoadmasterError):
        return error
    return RunError(f"a node failed: {error!r}", "see what it printed.")


def _fetch(scratch: Path, node: int) -> None:
    """Download the model and the adapter into this node's own cache."""
    try:
        config = read_dataclass(WorkerConfig, scratch / WORKER_CONFIG)
    except FileNotFoundError:
        raise InputError(
            f"node {node} cannot see {scratch.parent}, where the data and the checkpoints are.",
            "give an --out on a file system that all nodes have at the same path.",
        ) from None
    model = pin(config.model, config.job.revision)
    with model.named_in_errors():
        resolve_lora(config.job, open_source(model.folder, config.job.trust_remote_code))
    fetch_weights(model.name, model.commit)
