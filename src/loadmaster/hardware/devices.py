"""One device that a worker runs on."""

from dataclasses import dataclass

GIB = 2**30


@dataclass(frozen=True, kw_only=True)
class Device:
    kind: str  # "cpu" or "cuda", as torch names them.
    index: int  # nvidia-smi's for a GPU; the worker's number on the CPU.
    name: str
    capacity_bytes: int | None = None  # None for a CPU worker without a budget.
    free_bytes: int | None = None
    capability: float | None = None  # CUDA compute capability.
    uuid: str | None = None

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name})" if self.kind == "cuda" else f"CPU worker {self.index}"
