"""What `torch.cuda` and `torch.accelerator` say about the virtual GPUs."""

import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from loadmaster.config.devices import AMPERE
from loadmaster.rehearsal.cuda.gpus import VirtualGpus
from loadmaster.rehearsal.patching import Patches

_DO_NOTHING = (
    *("init", "_lazy_init", "synchronize", "empty_cache", "ipc_collect", "set_stream"),
    # The CPU's generator serves every device, so a computed rehearsal draws what the CPU would.
    *("manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state", "set_rng_state_all"),
)


class _Stream(contextlib.nullcontext[None]):
    """Everything here has finished when it returns, so streams and events have nothing to do."""

    cuda_stream = stream_id = device_index = 0
    device_type = 1  # CUDA's number in c10.

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def _nothing(self, *_: Any, **__: Any) -> None:
        return None

    wait = wait_event = wait_stream = record = synchronize = is_capturing = _nothing

    def record_event(self, event: Any = None) -> Any:
        return event or _Stream()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: Any) -> float:
        return 1.0


class _AnyGenerator(type):
    """A metaclass under which every device's generator is the CPU's."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator)


class _Generator(metaclass=_AnyGenerator):
    def __new__(cls, device: Any = None) -> Any:
        return torch._C.Generator()


def patch_cuda_api(patches: Patches, gpus: VirtualGpus) -> None:
    functions = _device_api(gpus) | _memory_api(gpus) | dict.fromkeys(_DO_NOTHING, lambda *_, **__: None)
    functions |= {
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "get_rng_state_all": lambda: [torch.get_rng_state() for _ in gpus.visible],
        "is_current_stream_capturing": lambda: False,
        **dict.fromkeys(("Stream", "Event", "stream", "current_stream", "default_stream"), _Stream),
    }
    modules = [torch.cuda, torch.cuda.memory, torch.cuda.random, torch.accelerator, torch.accelerator.memory]
    for module in [*modules, *filter(None, [getattr(torch.accelerator, "random", None)])]:
        for name in functions.keys() & vars(module).keys():
            patches.set(module, name, functions[name])
    patches.set(torch, "Generator", _Generator)
    patches.set(torch, "Event", _Stream)  # Generation with a static cache waits on one.
    patches.set(torch.Tensor, "record_stream", functions["synchronize"])
    patches.set(torch._C, "_get_accelerator", functions["current_accelerator"])
    for name in ("_accelerator_exchangeDevice", "_accelerator_maybeExchangeDevice"):
        patches.set(torch._C, name, functions["_exchange_device"])


def _device_api(gpus: VirtualGpus) -> dict[str, Callable[..., Any]]:
    def exchange(device: Any) -> int:
        if device == -1:
            return -1
        before, gpus.thread.current = gpus.thread.current, gpus.visible.index(gpus.gpu(device))
        return before

    def capability(device: Any = None) -> tuple[int, int]:
        return divmod(round((gpus.gpu(device).spec.capability or 0) * 10), 10)

    def properties(device: Any = None) -> SimpleNamespace:
        spec, (major, minor) = gpus.gpu(device).spec, capability(device)
        return SimpleNamespace(
            name=f"NVIDIA {spec.name}",
            total_memory=spec.capacity_bytes,
            major=major,
            minor=minor,
            uuid=str(spec.uuid).removeprefix("GPU-"),
            multi_processor_count=round(spec.rates.fp32_tflops * 2),
            memory_clock_rate=round(spec.rates.memory_gbps * 1e6 / 2 / 48),  # In kHz, over a 384-bit bus.
            memory_bus_width=384,
            is_integrated=0,
        )

    return {
        "is_available": lambda: bool(gpus.visible),
        "is_initialized": lambda: True,
        "device_count": lambda: len(gpus.visible),
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        **dict.fromkeys(("current_device", "current_device_index"), lambda: gpus.ordinal(None)),
        **dict.fromkeys(("set_device", "set_device_index", "_exchange_device", "_maybe_exchange_device"), exchange),
        "get_device_properties": properties,
        "get_device_name": lambda device=None: properties(device).name,
        "get_device_capability": capability,
        # Like the real one, it says yes to an emulation unless asked not to.
        "is_bf16_supported": lambda including_emulation=True: including_emulation or capability()[0] >= AMPERE,
        "can_device_access_peer": lambda device, peer: gpus.gpu(device).spec.rates.peer_copies,
    }


def _memory_api(gpus: VirtualGpus) -> dict[str, Callable[..., Any]]:
    def free_and_total(device: Any = None) -> tuple[int, int]:
        gpu = gpus.gpu(device)
        return gpu.room_bytes - gpu.live_bytes, gpu.spec.capacity_bytes

    def reset(device: Any = None) -> None:
        gpu = gpus.gpu(device)
        gpu.peak_bytes = gpu.live_bytes

    def statistics(device: Any = None) -> dict[str, int]:
        gpu = gpus.gpu(device)
        figures = {"current": gpu.live_bytes, "peak": gpu.peak_bytes}
        return {
            f"{kind}_bytes.all.{when}": each
            for kind in ("allocated", "reserved", "active")
            for when, each in figures.items()
        }

    return {
        **dict.fromkeys(("mem_get_info", "get_memory_info"), free_and_total),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda device=None: gpus.gpu(device).live_bytes),
        **dict.fromkeys(
            ("max_memory_allocated", "max_memory_reserved"), lambda device=None: gpus.gpu(device).peak_bytes
        ),
        **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated"), reset),
        "memory_stats": statistics,
        "memory_summary": lambda device=None, abbreviated=False: str(statistics(device)),
    }
