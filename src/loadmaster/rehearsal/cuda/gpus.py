"""The virtual GPUs: which are visible, what each of them and the host holds, and where a tensor is."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from loadmaster.config.devices import Device, size
from loadmaster.hardware.overhead import CONTEXT_BYTES, pinned_bytes
from loadmaster.hardware.visibility import visible
from loadmaster.rehearsal.cuda.compat import is_batched, unbatched
from loadmaster.rehearsal.frames import caller, current_stack, place
from loadmaster.rehearsal.patching import overridden
from loadmaster.tracing.cuda import run_like_cuda
from loadmaster.tracing.ledger import CUDA_BLOCK_BYTES, Account, Execute
from loadmaster.tracing.shape_only import ShapeOnly

HOST = -1
UNPLACED = -2  # Made inside C++, such as by a gradient formula. It joins the first GPU that it meets.


class Gpu(Account):
    def __init__(self, spec: Device, gpus: "VirtualGpus") -> None:
        super().__init__(CUDA_BLOCK_BYTES)
        self.spec = spec
        self.room_bytes = spec.free_bytes - CONTEXT_BYTES
        self.max_bytes = 0  # Unlike `peak_bytes`, a script cannot reset it.
        self.largest_bytes = 0
        self.projected_bytes = 0  # What a whole evaluation would gather here.
        self.generated_bytes = 0  # What generating to the full length would hold.
        self.phase = ""
        self.first_use: dict[str, Any] | None = None
        self._gpus = gpus
        self._lock = threading.RLock()

    def change(self, size_bytes: int, key: int = 0) -> None:
        with self._lock:
            if size_bytes > 0 and self.live_bytes + size_bytes > self.room_bytes:
                raise torch.OutOfMemoryError(
                    f"CUDA out of memory. Tried to allocate {size(size_bytes)}. GPU {self.spec.index} has a total "
                    f"capacity of {size(self.spec.capacity_bytes)} of which {size(self.room_bytes - self.live_bytes)} "
                    f"is free. (virtual GPU, in {self._gpus.phase})"
                )
            super().change(size_bytes, key)
            if self.live_bytes > self.max_bytes:
                self.max_bytes, self.phase = self.live_bytes, self._gpus.phase
                if self.phase != "load":
                    self.largest_bytes = max(self.largest_bytes, size_bytes)
                self.first_use = self.first_use or place(current_stack())


class Host(Account):
    """The host's RAM. `peak_bytes` is of ordinary and pinned tensors together."""

    def __init__(self) -> None:
        super().__init__()
        self.pinned = _Pinned(self)
        self._lock = threading.RLock()

    def change(self, size: int, key: int = 0) -> None:
        with self._lock:
            super().change(size, key)


class _Pinned(Account):
    """Pinned memory as torch keeps it: a freed block serves a later request of its size, and is never given back."""

    def __init__(self, host: Host) -> None:
        super().__init__()
        self.held_bytes = 0
        self._host = host
        self._free: Counter[int] = Counter()

    def rounded(self, size: int) -> int:
        return pinned_bytes(size)

    def change(self, size: int, key: int = 0) -> None:
        if size < 0:
            self._free[-size] += 1
        elif self._free[size]:
            self._free[size] -= 1
        else:
            self.held_bytes += size
            self._host.change(size)


class _PerThread(threading.local):
    current = 0
    wanted: int | None = None  # The device that the running Python call asked for.
    arguments: Any = None  # Of that call; None inside a backward pass.
    pinning = False  # What it makes on the host is pinned.
    in_p2p_batch = False  # In `batch_isend_irecv`, which uses the group's own communicator.


class VirtualGpus:
    """The virtual GPUs. `gpus` is in nvidia-smi's order; ordinals count the visible ones, as CUDA's do."""

    def __init__(self, specs: Sequence[Device], shape_only: bool) -> None:
        self.gpus = [Gpu(replace(spec, uuid=f"GPU-{spec.index:08x}-virtual"), self) for spec in specs]
        self.host = Host()
        self.nccl_only_groups: set[str] = set()  # Those that were given no backend for the CPU, by name.
        self.communicators: set[tuple[str, int | None]] = set()  # NCCL's: the group, and the peer if it is of a pair.
        self.execute: Execute = ShapeOnly() if shape_only else run_like_cuda
        self.suspended = False
        self.waits: Counter[str] | None = None  # While it is not None: where the host has waited for a GPU.
        self.thread = _PerThread()
        self.phase = "load"
        self.phase_is_fixed = False
        self.unsupported: list[tuple[str, dict[str, Any]]] = []  # Each with its place, even if the script goes on.
        self._started: list[Gpu] | None = None
        self._pid = 0

    @property
    def shape_only(self) -> bool:
        return self.execute is not run_like_cuda

    @property
    def visible(self) -> list[Gpu]:
        """The visible GPUs. CUDA_VISIBLE_DEVICES counts until the first use of one."""
        if self._started is not None:
            return self._started
        specs = visible([[gpu.spec] for gpu in self.gpus], {**os.environ, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"})
        return [self.gpus[spec.index] for spec in specs]

    def ordinal(self, device: Any) -> int:
        """Return the ordinal for any spelling of a device; None is the current GPU."""
        if isinstance(device, str | torch.device):
            device = torch.device(device)
            if device.type != "cuda":
                return HOST
            device = device.index
        if self._started is None:
            self._started, self._pid = self.visible, os.getpid()
        if self._pid != os.getpid():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess. Move tensors in the main process.")
        ordinal = self.thread.current if device is None else device
        if not self._started:
            raise RuntimeError("No CUDA GPUs are available")
        if not 0 <= ordinal < len(self._started):
            raise torch.AcceleratorError(
                f"CUDA error: invalid device ordinal (cuda:{ordinal}, with {len(self._started)} visible virtual GPUs)"
            )
        return ordinal

    def gpu(self, device: Any = None) -> Gpu:
        ordinal = self.ordinal(device)
        if ordinal == HOST:
            raise ValueError(f"Expected a cuda device, but got: {device}")
        return self.visible[ordinal]

    def put(self, storage: torch.UntypedStorage, ordinal: int) -> None:
        facts = storage.__dict__
        if ordinal >= 0:
            self.visible[ordinal].count(storage, storage.nbytes())
            if facts.get("ordinal") == HOST:  # It was only filled there.
                self.host.count(storage, 0)
        elif ordinal == HOST:
            facts["pinned"] = facts.get("pinned") or self.thread.pinning
            (self.host.pinned if facts["pinned"] else self.host).count(storage, storage.nbytes())
        facts["ordinal"] = ordinal

    def wait(self) -> None:
        """Note that the host stands still here until a GPU has caught up."""
        if self.waits is not None:
            self.waits[caller()] += 1

    def pinning(self, pinned: bool = True) -> contextlib.AbstractContextManager[None]:
        return overridden(self.thread, "pinning", pinned)

    def computing(self) -> contextlib.AbstractContextManager[None]:
        """Do the real arithmetic for a while, also in a shape-only run."""
        return overridden(self, "execute", run_like_cuda)

    def allocating_on(self, ordinal: int) -> contextlib.AbstractContextManager[None]:
        return overridden(self.thread, "wanted", ordinal)

    @contextlib.contextmanager
    def during(self, phase: str) -> Iterator[None]:
        """Name the phase inside a block. The outermost one counts."""
        phase = self.phase if self.phase_is_fixed else phase
        with overridden(self, "phase", phase), overridden(self, "phase_is_fixed", True):
            yield


def ordinal_of(tensor: Tensor) -> int:
    """Return a tensor's ordinal. Call it with torch functions disabled."""
    if type(tensor) is not Tensor and hasattr(tensor, "__tensor_flatten__"):  # A wrapper, such as a DTensor.
        return ordinal_of(getattr(tensor, tensor.__tensor_flatten__()[0][0]))
    if is_batched(tensor):
        return ordinal_of(unbatched(tensor))
    return tensor.untyped_storage().__dict__.get("ordinal", HOST) if tensor.layout == torch.strided else HOST


def device_name(ordinal: int) -> str:
    return f"cuda:{ordinal}" if ordinal >= 0 else "cpu"
