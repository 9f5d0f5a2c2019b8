"""How this process was started, and so which GPUs it may use. No other is touched."""

import functools
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from transformers.integrations.deepspeed import deepspeed_config

from loadmaster.config.devices import Device, Machine
from loadmaster.config.errors import InputError
from loadmaster.config.pretrained.hub import read_json
from loadmaster.hardware.catalogue import nearest_gpu
from loadmaster.hardware.compatibility import torch_problem, usable_gpus
from loadmaster.hardware.discovery import visible_gpus
from loadmaster.hardware.overhead import CONTEXT_BYTES
from loadmaster.hardware.selection import Hardware, select_machine
from loadmaster.hardware.slurm import Slurm, number_in


@dataclass(frozen=True, kw_only=True)
class Launcher:
    local_rank: int | None = None  # None for a plain `python script.py`.
    local_ranks: int | None = None  # None if the launcher does not say.
    ranks: int = 1
    by_slurm: bool = False  # srun started each rank itself, and may have shown each only its own GPUs.
    bound: bool = False  # It has.
    engine: str | None = None  # "fsdp" or "deepspeed".
    shards_weights: bool = False


def detect_launcher(environment: Mapping[str, str], will_shard: bool = False) -> Launcher:
    """Read how this process was started. `will_shard` is the word of a script that has no TrainingArguments yet."""
    slurm, number = Slurm(environment), functools.partial(number_in, environment)
    task = slurm.local_task if slurm.tasks > 1 or slurm.local_task else None
    local_rank = number("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")
    local_ranks = number("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
    by_slurm = task is not None and "TORCHELASTIC_RUN_ID" not in environment and local_rank in {None, task}
    if by_slurm:
        local_rank, local_ranks = task, local_ranks or slurm.local_tasks
    stage = _zero_stage(environment)
    fsdp = environment.get("ACCELERATE_USE_FSDP", "").lower() in {"1", "true"} or will_shard
    fsdp |= local_rank is not None and "FSDP_CPU_RAM_EFFICIENT_LOADING" in environment  # TrainingArguments sets it.
    return Launcher(
        local_rank=local_rank,
        local_ranks=local_ranks,
        ranks=number("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE") or (slurm.tasks if by_slurm else local_ranks) or 1,
        by_slurm=by_slurm,
        bound=by_slurm and slurm.binds_gpus,
        engine="deepspeed" if stage else "fsdp" if fsdp else None,
        shards_weights=stage == 3 if stage else fsdp,
    )


def _zero_stage(environment: Mapping[str, str]) -> int:
    """Read the ZeRO stage from TrainingArguments, if they exist yet, or else from what `accelerate launch` set."""
    config = deepspeed_config()
    if config is None and environment.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        path = Path(environment.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", ""))
        config = read_json(path) if path.is_file() else {}
    if config is None:
        return 0
    stage = str(config.get("zero_optimization", {}).get("stage", "auto"))
    stage = stage if stage.isdigit() else environment.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "")
    return int(stage) if stage.isdigit() else 2  # accelerate's default.


@dataclass(frozen=True, kw_only=True)
class OwnGpus:
    machine: Machine  # A rank's own GPU comes first.
    ordinals: dict[int, int]  # CUDA's number for each of nvidia-smi's.
    # For a rank with a group: the room on the smallest GPU of all. DDP needs the same cuts on every rank, and
    # what is free changes while they load.
    common_bytes: int | None = None


def find_own_gpus(
    launcher: Launcher, hardware: Hardware, max_memory: Mapping[int | str, int], named: Collection[int]
) -> OwnGpus:
    """Find this process's GPUs, and the room on each.

    `max_memory` and `named`, the GPUs of a written device map, go by CUDA's numbers. What they leave out is not used.
    """
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count and not hardware.devices and (unseen := usable_gpus(os.environ, lambda _: None, named=True)):
        _require_usable(unseen)  # torch sees none of them.
    known = {str(gpu.uuid): gpu for gpu in visible_gpus({})} if count else {}
    visible = _visible(count, known)
    ordinals = {gpu.index: ordinal for ordinal, gpu in enumerate(visible)}
    every = tuple(str(gpu.index) for gpu in visible) or None
    machine = select_machine(replace(hardware, devices=hardware.devices or every), lambda: visible, lambda _: None)
    if not machine.devices[0].is_gpu:
        _check_named(named, [], launcher)
        return OwnGpus(machine=machine, ordinals={gpu.index: gpu.index for gpu in machine.devices})
    if machine.described:
        ordinals = {gpu.index: gpu.index for gpu in machine.devices}
        launcher = replace(launcher, local_rank=None)
    _require_usable([gpu for gpu in machine.devices if gpu.uuid in known])
    # So far each GPU counts as empty, less what is reserved.
    allowed = {ordinals[gpu.index]: gpu for gpu in machine.devices}
    allowed = {ordinal: gpu for ordinal, gpu in allowed.items() if not max_memory or max_memory.get(ordinal)}
    own = list(allowed) if launcher.local_rank is None else _own(launcher, len(visible), list(allowed))
    if not own:
        raise InputError(f"max_memory={max_memory} leaves room on none of the GPUs.", "give some, or leave it out.")
    _check_named(named, own, launcher)
    own = [ordinal for ordinal in own if not named or ordinal in named]

    def room(ordinal: int, taken: int) -> int:
        return max(0, min(allowed[ordinal].free_bytes - taken, max_memory.get(ordinal, allowed[ordinal].free_bytes)))

    taken = {each: 0 if machine.described else _taken(each, visible[each], known) for each in own}
    gpus = tuple(replace(allowed[each], free_bytes=room(each, taken[each])) for each in own)
    grouped = launcher.local_rank is not None and len(own) > 1
    return OwnGpus(
        machine=replace(machine, devices=gpus),
        ordinals=ordinals,
        common_bytes=min(room(each, 0) for each in allowed) if grouped else None,
    )


def _check_named(named: Collection[int], own: list[int], launcher: Launcher) -> None:
    """Refuse a written map on GPUs that are not this process's, or that misses the one where a rank trains."""
    asked = f"device_map names {_spelt(named)}"
    strays = set(named) - set(own)
    if named and own and launcher.local_rank is not None and (strays or own[0] not in named):
        group = f", and may add {_spelt(own[1:])}" if own[1:] else ""
        raise InputError(
            f"{asked}, but rank {launcher.local_rank} trains on cuda:{own[0]}{group}.",
            "leave device_map out, and each rank gets its own GPU.",
        )
    if strays:
        usable = f"only {_spelt(own)}" if own else "no GPU"
        raise InputError(
            f"{asked}, but CUDA_VISIBLE_DEVICES, `devices` and `max_memory` leave this process {usable}.",
            "leave device_map out, or make them agree.",
        )


def _spelt(ordinals: Collection[int]) -> str:
    return ", ".join(f"cuda:{each}" for each in sorted(ordinals))


def _require_usable(gpus: list[Device]) -> None:
    if problem := torch_problem(gpus):
        raise problem


def _visible(count: int, known: dict[str, Device]) -> list[Device]:
    """List the visible GPUs in CUDA's order. Reading a GPU's properties creates no context on it."""
    named = [entry.strip() for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")][:count]
    indices = list(map(int, named)) if len(named) == count and all(map(str.isdigit, named)) else range(count)
    gpus = []
    for ordinal, index in zip(range(count), indices, strict=False):
        facts = torch.cuda.get_device_properties(ordinal)
        uuid, capability = f"GPU-{getattr(facts, 'uuid', ordinal)}", float(f"{facts.major}.{facts.minor}")
        gpu = known.get(uuid) or replace(
            nearest_gpu(facts.name, capability, facts.total_memory),
            index=index,
            name=facts.name,
            uuid=uuid,
            capability=capability,
            capacity_bytes=facts.total_memory,
        )
        gpus.append(replace(gpu, free_bytes=gpu.capacity_bytes))
    return gpus


def _taken(ordinal: int, gpu: Device, known: dict[str, Device]) -> int:
    """Count the bytes in use. Where NVML does not know the GPU, ask CUDA: plans count the context that it starts."""
    free = known[gpu.uuid].free_bytes if gpu.uuid in known else torch.cuda.mem_get_info(ordinal)[0] + CONTEXT_BYTES
    cached = torch.cuda.memory_reserved(ordinal) - torch.cuda.memory_allocated(ordinal)
    return max(0, gpu.capacity_bytes - free - cached)


def _own(launcher: Launcher, visible: int, allowed: list[int]) -> list[int]:
    """List a rank's GPUs: the one that Trainer and accelerate give it, and every nth from there."""
    assert launcher.local_rank is not None
    rank = launcher.local_rank
    ranks = launcher.local_ranks or max(min(launcher.ranks, visible), rank + 1)
    if launcher.bound or (launcher.by_slurm and visible == 1):
        return sorted(allowed, key=lambda ordinal: ordinal != rank % visible)
    if max(ranks, rank + 1) > visible:
        setting = os.environ.get("CUDA_VISIBLE_DEVICES")
        raise InputError(
            f"{max(ranks, rank + 1)} processes, but only {visible} GPUs are visible"
            f"{'' if setting is None else f' (CUDA_VISIBLE_DEVICES={setting})'}. Ranks would share a GPU and crash.",
            f"start {visible} processes, as `loadmaster launch` does, and accumulate more to keep the batch size.",
        )
    if missing := sorted(set(range(ranks)) - set(allowed)):
        raise InputError(
            f"rank {missing[0]} trains on cuda:{missing[0]}, which `devices` or `max_memory` leaves out.",
            "choose a launch's GPUs with `loadmaster launch --devices`, or with CUDA_VISIBLE_DEVICES.",
        )
    ordered = sorted(allowed)
    return ordered[rank : len(ordered) // ranks * ranks : ranks]
