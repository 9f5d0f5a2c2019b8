"""The rates that `loadmaster selftest` has measured on this machine, which take the place of the catalogue's.

Each is kept as a multiple of the catalogue's rate, so that it holds for any number of CPU workers.
"""

import contextlib
import hashlib
import json
import math
import os
import platform
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from loadmaster.config.devices import Device
from loadmaster.config.files import cache_folder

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
