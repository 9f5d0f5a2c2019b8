"""Known GPUs, from gpus.csv: the makers' rated figures. To add a card, add its row."""

import csv
import difflib
import functools
import re
from dataclasses import dataclass, replace
from pathlib import Path

from loadmaster.errors import InputError, listing
from loadmaster.hardware.devices import GIB, Device, Rates

_BRANDS = re.compile(r"nvidia|geforce|tesla|quadro|generation|hbm\d?e?|rtx")
_SIZE = re.compile(r"(?<![a-z\d.])(\d+(?:\.\d+)?)\s*(?:gi?b|g)(?![a-z])")
_FORM = re.compile(r"(sxm)[2-6]?|(pci)-?e")
_SIZE_ONLY_LIKE = "RTX 3090"


@dataclass(frozen=True)
class _Name:
    model: str
    form: str | None
    gib: float | None


def _parse(name: str) -> _Name:
    text = re.sub(r"(a100|v100|h100|sxm[2-6]?|pcie)(?=\d\dg)", r"\1 ", name.lower().replace("_", " "))
    size, form = _SIZE.search(text), _FORM.search(text)
    model = _BRANDS.sub("", _FORM.sub("", _SIZE.sub("", text)))
    return _Name(re.sub(r"[\W_]", "", model), form and (form[1] or form[2]), size and float(size[1]))


@functools.cache
def catalogue() -> tuple[Device, ...]:
    with Path(__file__).with_name("gpus.csv").open(encoding="utf-8", newline="") as file:
        return tuple(_card(row) for row in csv.DictReader(file))


def _card(row: dict[str, str]) -> Device:
    rates = Rates(
        **{name: float(row[name]) for name in ("half_tflops", "fp32_tflops", "memory_gbps", "nvlink_gbps")},
        pcie_gbps=pcie_gbps(int(row["pcie_generation"]), lanes=16),
        peer_copies=row["peer_copies"] == "yes",
    )
    memory = int(row["memory_mib"]) * 2**20
    return Device(
        kind="cuda",
        index=0,
        name=row["name"],
        capacity_bytes=memory,
        free_bytes=memory,
        capability=float(row["capability"]),
        rates=rates,
        nvlink_group=0 if rates.nvlink_gbps else None,
    )


def pcie_gbps(generation: int, lanes: int) -> float:
    return lanes * 2.0 ** (generation - 3)


def _matches(name: _Name) -> list[Device]:
    return [
        card
        for card in catalogue()
        if _parse(card.name).model == name.model
        and (name.form is None or _parse(card.name).form in {None, name.form})
        and (name.gib is None or 0.9 < card.capacity_bytes / GIB / name.gib < 1.05)  # ECC takes a few percent.
    ]


def described_card(text: str) -> Device:
    """The card that a user means, in any spelling. With no form named, the SXM one."""
    name = _parse(text)
    if not name.model and name.gib:
        memory = int(name.gib * GIB)
        label = f"{name.gib:g} GiB card"
        return replace(described_card(_SIZE_ONLY_LIKE), name=label, capacity_bytes=memory, free_bytes=memory)
    matches = _matches(name)
    if len({card.capacity_bytes for card in matches}) > 1:
        raise InputError(
            f"--devices names {text!r}, which could be {listing(card.name for card in matches)}.",
            f"add its memory, as in {text}-{matches[-1].capacity_bytes / GIB:.0f}GB.",
        )
    if not matches:
        models = {_parse(card.name).model for card in catalogue()}
        nearest = difflib.get_close_matches(name.model, models, n=3, cutoff=0)
        names = [card.name for model in nearest for card in catalogue() if _parse(card.name).model == model]
        raise InputError(
            f"--devices names {text!r}, which is not a known GPU. The nearest are {listing(names, 6)}.",
            "choose one of those, or give only the memory, as in 4x24GiB.",
        )
    return matches[0]


def in_any_size(text: str) -> str:
    """A name that means one card, where memory does not matter: `A100` becomes the first of them."""
    return next((card.name for card in _matches(_parse(text))), text)


def nearest_card(name: str, capability: float, capacity_bytes: int | None) -> Device:
    """For a local card: its own entry, or else that of its generation with the nearest memory."""

    def distance(card: Device) -> tuple[float, float]:
        return abs((card.capability or 0) - capability), abs(card.capacity_bytes - (capacity_bytes or 0))

    parsed = _parse(name)
    return min(_matches(parsed) or _matches(replace(parsed, form=None)) or catalogue(), key=distance)
