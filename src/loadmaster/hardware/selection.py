"""From `--devices` to the devices that a run uses."""

import re
from collections.abc import Callable, Sequence

from loadmaster.errors import InputError, RunError
from loadmaster.hardware.devices import GIB, Device

MAX_CPU_WORKERS = 256
_CPU_WORKERS = re.compile(r"(?:(\d+)[x×])?cpu(?::(\d+(?:\.\d+)?)([kmgt])(i?)b?)?")
_FORMS = "give local GPUs as --devices 0,2 or CPU workers as --devices 2xcpu, or leave it out."


def select_devices(
    spec: str | None, find_gpus: Callable[[], Sequence[Device]], tell: Callable[[str], None]
) -> tuple[Device, ...]:
    """`find_gpus` gives the visible GPUs, and is not called for CPU workers. `tell` hears of skipped ones."""
    if spec is None:
        return _usable(find_gpus(), tell) or _cpu_workers(1, None)
    text = spec.replace(" ", "").lower()
    if match := _CPU_WORKERS.fullmatch(text):
        count, size, prefix, binary = match.groups()
        budget = int(float(size) * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1)) if size else None
        return _cpu_workers(int(count or 1), budget)
    if re.fullmatch(r"\d+(,\d+)*", text):
        return _by_index([int(index) for index in text.split(",")], find_gpus())
    if re.match(r"\d+[x×](?!cpu)", text):
        raise InputError(f"--devices {spec} describes a machine, but training needs devices of this one.", _FORMS)
    raise InputError(f"--devices {spec!r} is neither a list of GPUs nor a number of CPU workers.", _FORMS)


def _cpu_workers(count: int, budget_bytes: int | None) -> tuple[Device, ...]:
    if not 1 <= count <= MAX_CPU_WORKERS:
        raise InputError(f"--devices asks for {count} CPU workers.", f"ask for 1 to {MAX_CPU_WORKERS}.")
    return tuple(
        Device(kind="cpu", index=index, name="cpu", capacity_bytes=budget_bytes, free_bytes=budget_bytes)
        for index in range(count)
    )


def _usable(gpus: Sequence[Device], tell: Callable[[str], None]) -> tuple[Device, ...]:
    """The cards that other processes have not mostly taken."""
    taken = {
        gpu: f"{gpu} has {gpu.free_bytes / GIB:.1f} of {gpu.capacity_bytes / GIB:.1f} GiB free"
        for gpu in gpus
        if gpu.free_bytes is not None and gpu.capacity_bytes and gpu.free_bytes < gpu.capacity_bytes / 2
    }
    if gpus and len(taken) == len(gpus):
        raise RunError(
            f"every visible GPU is mostly taken: {'; '.join(taken.values())}.",
            f"wait for one, share one with --devices {gpus[0].index}, or train with --devices cpu.",
        )
    for reason in taken.values():
        tell(f"{reason}, so it is left out. Name it in --devices to use it.")
    return tuple(gpu for gpu in gpus if gpu not in taken)


def _by_index(indices: list[int], gpus: Sequence[Device]) -> tuple[Device, ...]:
    by_index = {gpu.index: gpu for gpu in gpus}
    for index in indices:
        if indices.count(index) > 1:
            raise InputError(f"--devices names GPU {index} twice.", "name each GPU once.")
        if not gpus:
            raise InputError(
                f"--devices names GPU {index}, but no GPU is usable here.",
                "check nvidia-smi and CUDA_VISIBLE_DEVICES, or train on CPU workers with --devices 2xcpu.",
            )
        if index not in by_index:
            raise InputError(
                f"--devices names GPU {index}, but the visible GPUs are {','.join(map(str, by_index))}.",
                "choose among those; the numbers are nvidia-smi's, whatever CUDA_VISIBLE_DEVICES is.",
            )
    return tuple(by_index[index] for index in indices)
