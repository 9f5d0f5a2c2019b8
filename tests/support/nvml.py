"""A machine with GPUs, as the survey would find it. Run as a module, it is the command on such a machine."""

import json
import os
import uuid
from dataclasses import replace

from loadmaster.hardware import discovery
from loadmaster.hardware.catalogue import described_card


def machine(names, taken=(), driver="580.65.06", cuda=(13, 0), tag=None):
    """`taken` cards are nearly full. Each machine's UUIDs are its own, so that tests do not claim each other's."""
    tag = tag or uuid.uuid4().hex
    cards = [replace(described_card(name), index=index, uuid=f"GPU-{index}-{tag}") for index, name in enumerate(names)]
    cards = [replace(card, free_bytes=2**29) if card.index in taken else card for card in cards]
    tenants = tuple(discovery.Tenant(index, os.getpid(), cards[index].capacity_bytes - 2**29) for index in taken)
    return discovery.Survey([[card] for card in cards], tenants, driver, cuda)


def install(monkeypatch, *arguments, **options):
    found = machine(*arguments, **options)
    for module in ("hardware.discovery", "diagnosis.site"):
        monkeypatch.setattr(f"loadmaster.{module}.survey", lambda: found)
    monkeypatch.setattr("loadmaster.diagnosis.site.iommu_translates", lambda: False)
    monkeypatch.setattr("loadmaster.hardware.peers.iommu_translates", lambda: False)
    return found


if __name__ == "__main__":
    from loadmaster.cli import main

    discovery.survey = lambda: machine(**json.loads(os.environ["MACHINE"]))
    main()
