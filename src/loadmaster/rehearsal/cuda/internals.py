"""The parts of torch that go around both modes, or that look at a tensor's true device."""

import threading
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import comm

from loadmaster.rehearsal.cuda.functions import VirtualFunctionMode, move
from loadmaster.rehearsal.cuda.gpus import HOST, VirtualGpus, device_name
from loadmaster.rehearsal.cuda.operators import VirtualDispatchMode
from loadmaster.rehearsal.patching import Patches, overridden
from loadmaster.tracing.compat import modes_disabled


def keep_modes_on(patches: Patches, gpus: VirtualGpus, functions: VirtualFunctionMode) -> None:
    def in_thread(start: Any, thread: threading.Thread) -> None:
        # A dispatch mode remembers what it was entered over, so each thread has its own.
        if gpus.suspended:
            start(thread)
            return
        with functions, VirtualDispatchMode(gpus):
            start(thread)

    def in_backward(run: Any, *args: Any, **kwargs: Any) -> Any:
        with overridden(gpus.thread, "arguments", None), functions.ensured(), gpus.during("backward"):
            return run(*args, **kwargs)

    def in_hooks(push: Any, *hooks: Any) -> None:
        """Keep the mode on in saved-tensor hooks, where checkpointing compares devices and recomputes."""

        def seeing(hook: Any) -> Any:
            def call(value: Any) -> Any:
                with functions.ensured():
                    return hook(value)

            return call

        push(*map(seeing, hooks))

    patches.wrap(threading.Thread, "_bootstrap_inner", in_thread)
    patches.wrap(torch.autograd, "_engine_run_backward", in_backward)
    patches.wrap(torch._C._autograd, "_push_saved_tensors_default_hooks", in_hooks)


def mirror_autocast(patches: Patches) -> None:
    def also_on_the_cpu(setter: Any, *args: Any) -> None:
        setter(*args)
        if args[0] == "cuda":
            setter("cpu", *args[1:])

    for name in ("set_autocast_enabled", "set_autocast_dtype"):
        patches.wrap(torch, name, also_on_the_cpu)


def group_by_virtual_device(patches: Patches) -> None:
    """Group tensors by their virtual GPU, for clipping and the foreach and fused optimizers."""

    def group(lists: list[list[Tensor | None]], with_indices: bool = False) -> Any:
        groups: dict[Any, tuple[list[list[Tensor | None]], list[int]]] = {}
        for index, first in enumerate(lists[0]):
            assert first is not None
            columns, indices = groups.setdefault((first.device, first.dtype), ([[] for _ in lists], []))
            for column, tensors in zip(columns, lists, strict=True):
                column += tensors[index : index + 1]
            indices += [index] if with_indices else []
        return groups

    patches.set(torch._C, "_group_tensors_by_device_and_dtype", group)


def copy_between_gpus(patches: Patches, gpus: VirtualGpus) -> None:
    """Replace the copies that `nn.DataParallel` is made of."""

    def to(tensor: Tensor, device: Any) -> Tensor:
        return move(gpus, tensor, -1 if device == -1 else gpus.ordinal(device))

    def scatter(tensor: Tensor, devices: Any, chunk_sizes: Any = None, dim: int = 0, streams: Any = None) -> Any:
        chunks = tensor.split(list(chunk_sizes), dim) if chunk_sizes else tensor.chunk(len(devices), dim)
        return tuple(map(to, chunks, devices))

    def gather(tensors: Any, dim: int = 0, destination: Any = None) -> Tensor:
        return torch.cat([to(tensor, destination) for tensor in tensors], dim)

    def broadcast(tensors: Any, devices: Any, buffer_size: int = 0) -> Any:
        return [[to(tensor, device) for tensor in tensors] for device in devices]

    def reduce(inputs: Any, destination: Any = None, buffer_size: int = 0) -> Any:
        return tuple(sum(to(tensor, destination) for tensor in copies) for copies in zip(*inputs, strict=True))

    patches.set(comm, "scatter", scatter)
    patches.set(comm, "gather", gather)
    patches.set(comm, "broadcast_coalesced", broadcast)
    patches.set(comm, "reduce_add_coalesced", reduce)


def follow_storages(patches: Patches, gpus: VirtualGpus) -> None:
    """Track storages, which FSDP frees and refills in place, and whose devices `torch.save` notes."""

    def resize(real: Any, storage: torch.UntypedStorage, size_bytes: int) -> torch.UntypedStorage:
        facts = storage.__dict__
        if facts.get("ordinal", -1) >= 0:
            gpus.visible[facts["ordinal"]].count(storage, size_bytes)
        if facts.get("shape_only"):  # Its address space stays; only its answer changes.
            facts["size"] = lambda: size_bytes
            return storage
        with modes_disabled():
            return real(storage, size_bytes)

    def tag(storage: torch.UntypedStorage) -> str | None:
        return device_name(ordinal) if (ordinal := storage.__dict__.get("ordinal", -1)) >= 0 else None

    def restore(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
        if not location.startswith("cuda"):
            if location == "cpu" and not gpus.suspended:
                gpus.put(storage, HOST)
            return None
        gpus.put(storage, gpus.ordinal(location))
        return storage

    patches.wrap(torch.UntypedStorage, "resize_", resize)
    patches.wrap(
        torch.TypedStorage, "_size", lambda real, typed: typed._untyped_storage.size() // typed._element_size()
    )
    patches.set(torch.serialization, "_package_registry", [(0, tag, restore), *torch.serialization._package_registry])
