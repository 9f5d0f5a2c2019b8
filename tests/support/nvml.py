"""A machine with GPUs, as the survey would find it. Run as a module, it is the command on such a machine."""

import json
import os
import uuid
from dataclasses import replace

from loadmaster.hardware import discovery, torch_build
from loadmaster.hardware.catalogue import described_gpu

# The wheel that PyPI serves.
CU130 = torch_build.TorchBuild(
    version="2.14.1+cu130", cuda=(13, 0), architectures=("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")
)


def machine(names, taken=(), driver="580.65.06", cuda=(13, 0), tag=None):
    """`taken` GPUs are nearly full. Each machine's UUIDs are its own, so that tests do not claim each other's."""
    tag = tag or uuid.uuid4().hex
    cards = [replace(described_gpu(name), index=index, uuid=f"GPU-{index}-{tag}") for index, name in enumerate(names)]
    cards = [replace(card, free_bytes=2**29) if card.index in taken else card for card in cards]
    tenants = tuple(discovery.Tenant(index, os.getpid(), cards[index].capacity_bytes - 2**29) for index in taken)
    return discovery.Survey([[card] for card in cards], tenants, driver, cuda)


def install(monkeypatch, *arguments, build=CU130, **options):
    found = machine(*arguments, **options)
    monkeypatch.setattr(discovery, "survey", lambda: found)
    monkeypatch.setattr(torch_build, "installed_torch", lambda: build)
    return found


if __name__ == "__main__":
    from loadmaster.cli import main

    discovery.survey = lambda: machine(**json.loads(os.environ["MACHINE"]))
    torch_build.installed_torch = lambda: CU130
    main()
