"""Known GPUs: the makers' rated figures from gpus.csv, and the rates that `loadmaster selftest` has measured."""

import contextlib
import csv
import difflib
import functools
import hashlib
import json
import math
import os
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from loadmaster.config.devices import GIB, Device, Rates
from loadmaster.config.errors import InputError, listing
from loadmaster.config.files import cache_folder

_BRANDS = re.compile(r"nvidia|geforce|tesla|quadro|generation|hbm\d?e?|rtx|blackwell|workstation|edition")
_GEFORCE = re.compile(r"GeForce|RTX [2-5]0[5-9]0")  # With fp32 accumulation, their tensor cores run at half rate.
_SIZE = re.compile(r"(?<![a-z\d.])(\d+(?:\.\d+)?)\s*(?:gi?b|g)(?![a-z])")
_FORM = re.compile(r"(sxm)[2-6]?|(pci)-?e")
_SIZE_ONLY_LIKE = "RTX 3090"


@dataclass(frozen=True)
class _GpuName:
    model: str
    form: str | None
    gib: float | None


def _parse(name: str) -> _GpuName:
    text = re.sub(r"([ah][18]00|v100|sxm[2-6]?|pcie)(?=\d\dg)", r"\1 ", name.lower().replace("_", " "))
    size, form = _SIZE.search(text), _FORM.search(text)
    model = _BRANDS.sub("", _FORM.sub("", _SIZE.sub("", text)))
    return _GpuName(re.sub(r"[\W_]", "", model), form and (form[1] or form[2]), size and float(size[1]))


@functools.cache
def _names() -> dict[Device, tuple[_GpuName, ...]]:
    """Read each GPU with its own name, and then the other names that NVML or people have for it."""
    with Path(__file__).with_name("gpus.csv").open(encoding="utf-8", newline="") as file:
        return {
            _read_gpu(row): tuple(_parse(name) for name in (row["name"], *row["aliases"].split(";")) if name)
            for row in csv.DictReader(file)
        }


def catalogue() -> tuple[Device, ...]:
    return tuple(_names())


def _read_gpu(row: dict[str, str]) -> Device:
    speeds: dict[str, Any] = {
        name: float(row[name]) for name in ("half_tflops", "fp32_tflops", "memory_gbps", "nvlink_gbps")
    }
    rates = Rates(
        **speeds,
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
        unified_memory=row["unified_memory"] == "yes",
    )


def pcie_gbps(generation: int, lanes: int) -> float:
    return lanes * 2.0 ** (generation - 3)


def _matches(name: _GpuName) -> list[Device]:
    return [
        gpu
        for gpu, names in _names().items()
        if name in names
        or (
            names[0].model == name.model
            and (name.form is None or names[0].form in {None, name.form})
            and (name.gib is None or 0.9 < gpu.capacity_bytes / GIB / name.gib < 1.05)  # ECC takes a few percent.
        )
    ]


def described_gpu(text: str) -> Device:
    """Find the GPU that a user means, in any spelling. With no form named, the SXM one."""
    name = _parse(text)
    if not name.model and name.gib:
        memory = int(name.gib * GIB)
        label = f"{name.gib:g} GiB GPU"
        return replace(described_gpu(_SIZE_ONLY_LIKE), name=label, capacity_bytes=memory, free_bytes=memory)
    matches = [gpu for gpu, names in _names().items() if name in names] or _matches(name)
    if len({gpu.capacity_bytes for gpu in matches}) > 1:
        raise InputError(
            f"--devices names {text!r}, which could be {listing(gpu.name for gpu in matches)}.",
            f"add its memory, as in {text}-{matches[-1].capacity_bytes / GIB:.0f}GB.",
        )
    if not matches:
        models = {_parse(gpu.name).model for gpu in catalogue()}
        nearest = difflib.get_close_matches(name.model, models, n=3, cutoff=0)
        names = [gpu.name for model in nearest for gpu in catalogue() if _parse(gpu.name).model == model]
        raise InputError(
            f"--devices names {text!r}, which is not a known GPU. The nearest are {listing(names, 6)}.",
            "choose one of those, or give only the memory, as in 4x24GiB.",
        )
    return matches[0]


def in_any_size(text: str) -> str:
    """Resolve a name to one GPU, where memory does not matter: `A100` becomes the first of them."""
    return next((gpu.name for gpu in _matches(_parse(text))), text)


def listed_gpu(name: str, capacity_bytes: int | None) -> Device | None:
    """Find a local GPU's row by NVML's name for it. Of several, the one with the nearest memory."""
    parsed = _parse(name)
    matches = _matches(parsed) or _matches(replace(parsed, form=None))
    return min(matches, key=lambda gpu: abs(gpu.capacity_bytes - (capacity_bytes or 0)), default=None)


def nearest_gpu(name: str, capability: float, capacity_bytes: int | None) -> Device:
    """Find a local GPU's row, or else the slowest of its generation."""
    return listed_gpu(name, capacity_bytes) or min(_generation(capability), key=lambda gpu: gpu.rates.half_tflops)


def estimated_rates(name: str, capability: float, fp32_tflops: float, memory_gbps: float) -> Rates:
    """Rate a GPU that has no row. A figure that is not known is given as 0, and taken from the slowest sibling.

    Its tensor cores are taken to be as much faster than its fp32 as those of the sibling that is most like it.
    """

    def distance(gpu: Device) -> tuple[bool, float]:
        other_line = bool(_GEFORCE.search(gpu.name)) != bool(_GEFORCE.search(name))
        return other_line, abs(gpu.rates.fp32_tflops - fp32_tflops)

    like = min(_generation(capability), key=distance).rates
    fp32_tflops = fp32_tflops or like.fp32_tflops
    speedup = 1 if "GTX" in name else like.half_tflops / like.fp32_tflops  # No GTX has tensor cores.
    return replace(
        like,
        half_tflops=fp32_tflops * speedup,
        fp32_tflops=fp32_tflops,
        memory_gbps=memory_gbps or like.memory_gbps,
        nvlink_gbps=0.0,
    )


def _generation(capability: float) -> list[Device]:
    nearest = min((gpu.capability or 0 for gpu in catalogue()), key=lambda each: abs(each - capability))
    return [gpu for gpu in catalogue() if gpu.capability == nearest]


Factors = Mapping[str, Mapping[str, float]]  # By the name of a device, then by the field of its `Rates`.


def save_factors(factors: Factors) -> Path:
    """Store measured factors. What was not measured this time stays."""
    path, saved = _file(), _read()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_text(
        json.dumps({**saved, **{name: {**saved.get(name, {}), **each} for name, each in factors.items()}}, indent=1)
    )
    return partial.replace(path)


def with_measured_rates(devices: Sequence[Device]) -> tuple[Device, ...]:
    saved = _read()

    def measured(device: Device) -> Device:
        with contextlib.suppress(LookupError, TypeError, AttributeError):  # Not measured, or no file of ours.
            rates = {name: getattr(device.rates, name) * factor for name, factor in saved[device.name].items()}
            if all(0 < rate < math.inf for rate in rates.values()):
                return replace(device, rates=replace(device.rates, **rates, measured=True))
        return device

    return tuple(map(measured, devices))


def _file() -> Path:
    """Name this machine's file. Each has its own, since a cluster's nodes share a home."""
    return cache_folder() / "rates" / f"{hashlib.sha256(platform.node().encode()).hexdigest()[:16]}.json"


def _read() -> Factors:
    try:
        return {name: dict(each) for name, each in json.loads(_file().read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}
