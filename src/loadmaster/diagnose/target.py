"""The machine that a launch is checked for: this one, or one that is described."""

import errno
import re
import socket
from dataclasses import dataclass, field, replace

import psutil

from loadmaster.config.devices import Device
from loadmaster.hardware import discovery
from loadmaster.hardware.catalogue import in_any_size
from loadmaster.hardware.compatibility import driver_problem
from loadmaster.hardware.discovery import Survey
from loadmaster.hardware.selection import Hardware, select_machine


@dataclass(frozen=True, kw_only=True)
class Target:
    survey: Survey = field(default_factory=lambda: Survey([]))
    described: bool = False
    on_cpu: bool = False  # CPU workers were asked for, so having no GPU is no gap.

    @property
    def gpus(self) -> list[list[Device]]:
        return self.survey.gpus

    def processes_on(self, gpu: Device) -> str:
        return ", ".join(str(process) for process in self.survey.tenants if process.index == gpu.index)


def find_target(devices: str | None) -> Target:
    """Return the whole machine that `devices` describes, or this one. Local indices keep just those GPUs."""
    if not devices:
        return Target(survey=discovery.survey())
    # No rule depends on a described GPU's memory, so `8xA100` need not say which.
    named = re.sub(
        r"(^|[+,])(\s*\d+\s*[x×*])?([^+,]+)", lambda part: f"{part[1]}{part[2] or ''}{in_any_size(part[3])}", devices
    )
    machine = select_machine(Hardware(devices=(named,)), _local_gpus, print)
    if not machine.devices[0].is_gpu:
        return Target(on_cpu=True)
    gpus = [[device] for device in machine.devices]
    if machine.described:
        return Target(survey=Survey(gpus), described=True)
    return Target(survey=replace(discovery.survey(), gpus=gpus, lost=()))


def _local_gpus() -> list[Device]:
    found = discovery.survey()
    if problem := driver_problem(found, {}):
        raise problem
    return [gpu[0] for gpu in found.gpus if gpu]


def port_holder(port: int) -> str | None:
    """Name who listens on a local port, or None if it is free. It binds for a moment, and connects to nothing."""
    with socket.socket() as probe:
        # As torch does, so that closing connections don't count.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
            return None
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                return None
    try:
        for connection in psutil.net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN and connection.laddr[1:] == (port,) and connection.pid:
                return f"{psutil.Process(connection.pid).name()} (pid {connection.pid})"
    except psutil.Error:
        pass
    return "another process"
