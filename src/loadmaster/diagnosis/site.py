"""The machine that a launch is checked for: this one, or one that is described."""

import errno
import re
import socket
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import psutil

from loadmaster.hardware.catalogue import in_any_size
from loadmaster.hardware.devices import Device
from loadmaster.hardware.discovery import Survey, survey
from loadmaster.hardware.peers import iommu_translates
from loadmaster.hardware.selection import Hardware, select_machine


@dataclass(frozen=True, kw_only=True)
class Site:
    survey: Survey = field(default_factory=lambda: Survey([]))
    described: bool = False
    on_cpu: bool = False  # CPU workers were asked for, so having no GPU is no gap.
    iommu: bool = False

    @property
    def cards(self) -> list[list[Device]]:
        return self.survey.cards

    def tenants(self, card: Device) -> str:
        return ", ".join(str(tenant) for tenant in self.survey.tenants if tenant.index == card.index)


def find_site(devices: str | None) -> Site:
    """`devices` is the whole machine. Local indices make a machine of just those cards."""
    if not devices:
        found = survey()
        return Site(survey=found, iommu=len(found.cards) > 1 and iommu_translates())
    # No rule depends on a described card's memory, so `8xA100` need not say which.
    named = re.sub(
        r"(^|[+,])(\s*\d+\s*[x×*])?([^+,]+)", lambda part: f"{part[1]}{part[2] or ''}{in_any_size(part[3])}", devices
    )
    machine = select_machine(Hardware(devices=(named,)), lambda: [card[0] for card in survey().cards if card], print)
    if machine.devices[0].kind == "cpu":
        return Site(on_cpu=True)
    cards = [[device] for device in machine.devices]
    if machine.described:
        return Site(survey=Survey(cards), described=True)
    found = survey()
    return Site(survey=Survey(cards, found.tenants, found.driver, found.cuda), iommu=iommu_translates())


def port_holder(port: int) -> str | None:
    """Who listens on a port of this machine, or None if it is free. It binds for a moment, and connects to nothing."""
    with socket.socket() as probe:
        probe.setsockopt(
            socket.SOL_SOCKET, socket.SO_REUSEADDR, 1
        )  # As torch does, so closing connections don't count.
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


def torch_build() -> tuple[str, tuple[int, int] | None] | None:
    """The installed torch's version and the CUDA that it was built for, read without importing it."""
    spec = find_spec("torch")
    path = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    text = path.read_text() if path and path.is_file() else ""
    version, cuda = re.search(r"__version__ = '(.+)'", text), re.search(r"(?m)^cuda\b.* = '(\d+)\.(\d+)", text)
    return (version[1], (int(cuda[1]), int(cuda[2])) if cuda else None) if version else None
