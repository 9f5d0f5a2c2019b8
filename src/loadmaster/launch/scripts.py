"""Starting a user's script through torchrun: on which devices, with which variables, and at which rendezvous."""

import contextlib
import functools
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from loadmaster.config.devices import Device
from loadmaster.config.errors import InputError, Log, RunError
from loadmaster.diagnose.checking import Check, check_command
from loadmaster.diagnose.commands.command import Command
from loadmaster.diagnose.commands.words import command_line
from loadmaster.diagnose.explaining import Explanation, LogReader
from loadmaster.diagnose.faults.other import NOT_CHECKED
from loadmaster.diagnose.target import Target, find_target, port_holder
from loadmaster.hardware import discovery
from loadmaster.hardware.compatibility import torch_problem, usable_gpus
from loadmaster.hardware.peers import nccl_settings
from loadmaster.hardware.selection import Hardware, select_machine
from loadmaster.hardware.slurm import Slurm, slurm_job
from loadmaster.hardware.visibility import is_mig
from loadmaster.launch.claims import claim_gpus
from loadmaster.launch.environment import usual_tuning
from loadmaster.launch.lifetime import adopt_orphans, end_descendants
from loadmaster.launch.rendezvous import Rendezvous, find_rendezvous, started_twice
from loadmaster.launch.supervisor import STOPPING, Supervisor

LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.1


@dataclass(frozen=True, kw_only=True)
class LaunchRequest:
    """What the user asks for."""

    script: str
    arguments: tuple[str, ...] = ()
    devices: str | None = None
    count: int | None = None
    wait: bool = False
    nodes: int | None = None
    node_rank: int | None = None
    rendezvous: str | None = None


@dataclass(frozen=True, kw_only=True)
class PreparedLaunch:
    devices: list[Device]
    variables: dict[str, str]  # Added to the environment.
    arguments: list[str]  # torchrun's.
    check: Check
    listener: socket.socket | None  # Bound to the rendezvous port, on one machine.
    claims: list[socket.socket]

    def command_line(self) -> str:
        return command_line(self.variables, ["torchrun", *self.arguments])


@contextlib.contextmanager
def prepare(request: LaunchRequest, environment: Mapping[str, str], log: Log) -> Iterator[PreparedLaunch]:
    """Choose the devices and check the script. The GPUs and the port are held until the block ends."""
    if not Path(request.script).is_file():
        raise InputError(
            f"the script {request.script} does not exist.", "give the Python file, and then its own arguments."
        )
    rendezvous = _rendezvous(request, environment)
    with contextlib.ExitStack() as held:
        devices, claims = _devices(request, environment, log, held)
        listener = None
        if rendezvous.nodes == 1:
            listener = held.enter_context(socket.socket())
            listener.bind((LOOPBACK, 0))
            rendezvous = replace(rendezvous, port=listener.getsockname()[1])
        variables = _variables(devices, rendezvous, environment)
        path = f"./{request.script}" if request.script.startswith("-") else request.script
        script = [path, *request.arguments]
        shape = [f"--nproc_per_node={len(devices)}", f"--nnodes={rendezvous.nodes}"]
        # The port and the allocation are settled already, so the check is told of neither.
        command = Command(
            words=["torchrun", "--standalone", *shape, *script],
            environment={**environment, **variables},
            folder=Path.cwd(),
        )
        target = find_target(None) if devices[0].is_gpu else Target(on_cpu=True)
        findings = check_command(command, target, {}).findings
        place = [
            f"--node_rank={rendezvous.node}",
            f"--master_addr={rendezvous.host}",
            f"--master_port={rendezvous.port}",
        ]
        yield PreparedLaunch(
            devices=devices,
            variables=variables,
            arguments=[*shape, *place, *script],
            check=Check([each for each in findings if each.code != NOT_CHECKED.code]),
            listener=listener,
            claims=claims,
        )


def _rendezvous(request: LaunchRequest, environment: Mapping[str, str]) -> Rendezvous:
    job = slurm_job(environment)
    if job and job.in_step and job.local_task:
        raise started_twice()
    rendezvous = find_rendezvous(
        request.nodes or (job.nodes if job else 1), request.node_rank, request.rendezvous, environment
    )
    if rendezvous and rendezvous.node == 0 and (holder := port_holder(rendezvous.port)):
        raise RunError(
            f"port {rendezvous.port} is taken by {holder}.",
            f"give every machine another, as in --rendezvous {rendezvous.host}:{rendezvous.port + 1}.",
        )
    return rendezvous or Rendezvous(host=LOOPBACK, port=0, nodes=1, node=0, hosted=False)


def _devices(
    request: LaunchRequest, environment: Mapping[str, str], log: Log, held: contextlib.ExitStack
) -> tuple[list[Device], list[socket.socket]]:
    log_once = functools.cache(log)  # The machine is read again for as long as the launch waits.

    def gpus() -> list[Device]:
        return usable_gpus(_within_allocation(environment), log_once, named=bool(request.devices))

    def find() -> list[Device]:
        if not request.devices and (found := gpus()):
            return found
        machine = select_machine(Hardware(devices=(request.devices,) if request.devices else None), gpus, log_once)
        if machine.described:
            raise InputError(
                f"--devices {request.devices} describes a machine, and nothing can be started on that.",
                "give local GPUs as in 0,2; `loadmaster check` and `loadmaster rehearse` take a described machine.",
            )
        return list(machine.devices)

    found = find()
    on_cpu = not found[0].is_gpu
    if on_cpu and not request.devices:
        setting = environment.get("CUDA_VISIBLE_DEVICES")
        if request.count:
            raise RunError(
                f"no GPU is visible{f' (CUDA_VISIBLE_DEVICES={setting})' if setting is not None else ''}.",
                f"see `loadmaster check`, or use CPU workers with --devices {request.count}xcpu.",
            )
        log("No GPU is visible, so the script runs in one process on the CPU.")
    if request.count and request.count > len(found):
        raise RunError(
            f"--count {request.count} asks for more than the {len(found)} visible devices.",
            f"use --count {len(found)} or less.",
        )
    if on_cpu:
        return found[: request.count], []
    if problem := torch_problem(found):
        raise problem
    count = request.count or (len(found) if request.devices else None)
    claims = held.enter_context(
        claim_gpus(find, count, named=bool(request.devices and not request.count), wait=request.wait, log=log)
    )
    return list(claims), list(claims.values())


def _within_allocation(environment: Mapping[str, str]) -> Mapping[str, str]:
    """Limit the visible GPUs to Slurm's list, where it neither hides the others nor sets CUDA_VISIBLE_DEVICES."""
    granted = Slurm(environment).text("STEP_GPUS", "JOB_GPUS")
    if not granted or "CUDA_VISIBLE_DEVICES" in environment:
        return environment
    if not set(granted.split(",")) <= {str(index) for index in range(len(discovery.survey().gpus))}:
        return environment
    return {**environment, "CUDA_VISIBLE_DEVICES": granted, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def _variables(devices: list[Device], rendezvous: Rendezvous, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to add for a script. Tuning that the user has set stays as it is."""
    tuning = usual_tuning(len(devices), one_machine=rendezvous.nodes == 1)
    gpus = [device for device in devices if device.is_gpu]
    # Numbers, since libraries parse them. Beside a MIG instance or a lost GPU, CUDA's need not be nvidia-smi's.
    by_uuid = bool(gpus) and any(not parts or is_mig(parts[0]) for parts in discovery.survey().gpus)
    ids = [str(gpu.uuid if by_uuid else gpu.index) for gpu in gpus]
    chosen = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if gpus else {}
    chosen |= {"CUDA_VISIBLE_DEVICES": ",".join(ids)} | nccl_settings(devices, environment)
    return chosen | {name: value for name, value in tuning.items() if name not in environment}


def supervise(start: PreparedLaunch) -> tuple[int, Explanation | None]:
    """Run the script, and return its status and, if it failed by itself, why. This ends every child of this process."""
    reader, received = LogReader(), list[signal.Signals]()

    def forward_signal(number: signal.Signals) -> None:
        for agent in supervisor.processes:
            agent.send_signal(signal.SIGKILL if number == signal.SIGINT and number in received else number)
        received.append(number)

    adopt_orphans()
    listener = start.listener.fileno() if start.listener else -1
    # The agent holds the claims too, since it outlives a parent that is killed outright.
    kept = [each.fileno() for each in (start.listener, *start.claims) if each]
    supervisor = Supervisor((*STOPPING, signal.SIGUSR1, signal.SIGUSR2), forward_signal, signal.SIGTERM)
    with supervisor:
        arguments = ["-P", "-m", "loadmaster.launch.agent", str(listener), *start.arguments]
        agent = supervisor.start(arguments, start.variables, stderr=subprocess.PIPE, pass_fds=kept)
        for number in set(received):  # These came before there was anyone to pass them to.
            agent.send_signal(number)
        assert agent.stderr is not None
        log = supervisor.enter_context(agent.stderr).fileno()
        try:
            while agent.poll() is None:
                if not _forward_stderr(log, reader):
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        agent.wait(_POLL_SECONDS)
        finally:
            end_descendants()
        while _forward_stderr(log, reader):
            pass
    status = agent.returncode if agent.returncode >= 0 else 128 - agent.returncode
    return status, reader.finish() if status and set(received).isdisjoint(STOPPING) else None


def _forward_stderr(log: int, reader: LogReader) -> bool:
    """Pass on what the script has printed, and say whether there was anything."""
    data = os.read(log, 2**16) if select.select([log], [], [], _POLL_SECONDS)[0] else b""
    reader.feed(data)
    with contextlib.suppress(OSError):  # A closed terminal must not end the run.
        sys.stderr.buffer.write(data)
        sys.stderr.buffer.flush()
    return bool(data)
