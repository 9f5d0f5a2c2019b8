"""Devices, and the machine that they are in."""

from collections.abc import Sequence
from dataclasses import dataclass

MARGIN = 0.03  # A plan fits if its predicted total, and this share more, is within each device's free memory.
GIB = 2**30
AMPERE = 8.0  # The compute capability that brought bf16, TF32 and flash attention.
_LINK_EFFICIENCY = 0.75  # Of a link's rated speed, what a collective reaches.


def size(size_bytes: float) -> str:
    """Format bytes for a person."""
    if abs(size_bytes) >= GIB:
        return f"{size_bytes / GIB:.1f} GiB"
    return f"{size_bytes / 2**20:.{0 if abs(size_bytes) >= 10 * 2**20 else 1}f} MiB"


@dataclass(frozen=True, kw_only=True)
class Backend:
    """What depends on the kind of device."""

    is_gpu: bool
    process_group: str
    process_bytes: int  # Of host RAM before any tensor: Python, torch, transformers and the device's libraries.
    micro_batch_tokens: tuple[int, int]  # The range that is searched. Past it, a token gets no faster.
    untraced_tokens: int  # Of a micro-batch, for a model whose memory cannot be predicted.
    pass_tokens: int  # Reading every weight and launching every operator takes as long as so many tokens.
    chunk_logits: int  # How many the chunked loss holds at once.


# By torch's name for the device type.
BACKENDS = {
    "cpu": Backend(
        is_gpu=False,
        process_group="gloo",
        process_bytes=GIB // 2,
        micro_batch_tokens=(128, 512),
        untraced_tokens=512,
        pass_tokens=48,
        chunk_logits=2**23,
    ),
    "cuda": Backend(
        is_gpu=True,
        process_group="cpu:gloo,cuda:nccl",
        process_bytes=3 * GIB // 2,
        micro_batch_tokens=(512, 16384),
        untraced_tokens=2048,
        pass_tokens=512,
        chunk_logits=2**26,
    ),
}


@dataclass(frozen=True, kw_only=True)
class Rates:
    """Rated speeds. Links are in GB/s, one way."""

    half_tflops: float
    fp32_tflops: float
    memory_gbps: float
    pcie_gbps: float
    nvlink_gbps: float = 0.0
    peer_copies: bool = False  # Over PCIe; without them, data crosses it twice, through the host.
    link_factor: float = 1.0  # What collectives were measured to reach, over what the links suggest.
    measured: bool = False  # By a selftest on this machine, in place of the catalogue's.


@dataclass(frozen=True, kw_only=True)
class Device:
    kind: str  # "cpu" or "cuda", as torch names them.
    index: int  # nvidia-smi's for a GPU; the worker's number on the CPU.
    name: str
    capacity_bytes: int
    free_bytes: int  # Less what others hold and what is reserved.
    rates: Rates
    capability: float | None = None  # CUDA compute capability.
    uuid: str | None = None  # None for a described GPU.
    node: int = 0
    nvlink_group: int | None = None  # GPUs of a node with the same one are joined by NVLink.
    unified_memory: bool = False  # Its memory is the host's RAM, as on a GB10 or a Jetson.

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.kind]

    @property
    def is_gpu(self) -> bool:
        return self.backend.is_gpu

    @property
    def has_bf16(self) -> bool:
        """Whether it is a GPU with bf16, and so with TF32, flash attention and Triton."""
        return (self.capability or 0) >= AMPERE

    @property
    def uses_host_memory(self) -> bool:
        """Whether what it holds comes out of the host's RAM. A CPU worker's stated budget is taken at its word."""
        return self.unified_memory or (self.kind == "cpu" and self.free_bytes != self.capacity_bytes)

    def __str__(self) -> str:
        node = f" of node {self.node}" if self.node else ""
        return f"GPU {self.index}{node} ({self.name})" if self.kind == "cuda" else f"CPU worker {self.index}{node}"


def is_taken(gpu: Device) -> bool:
    """Say whether other processes hold most of its memory."""
    return gpu.free_bytes < gpu.capacity_bytes / 2


@dataclass(frozen=True, kw_only=True)
class Machine:
    devices: tuple[Device, ...]  # Of all nodes, node by node.
    described: bool = False  # Not this machine, so nothing can run on it.
    host_bytes: int | None = None  # Free RAM of a node, if known.
    host_assumed: bool = False  # Nobody said how much, so it is the usual amount.
    fixed_segments: bool = False  # Workers cannot have expandable ones.
    disk_bytes: int | None = None  # Free where the run is written, if known.
    link_gbps: float | None = None  # What a collective reaches inside a node, if the user knows it.
    network_gbps: float | None = None  # The same between nodes.

    def bandwidth(self, group: Sequence[Device]) -> float:
        """Return the bytes a second that each member of a group can send, over the slowest link among them."""
        if len({(device.node, device.nvlink_group) for device in group}) == 1 and group[0].nvlink_group is not None:
            inside = min(device.rates.nvlink_gbps for device in group) * _LINK_EFFICIENCY
        else:
            inside = min(each.rates.pcie_gbps / (1 if each.rates.peer_copies else 2) for each in group)
            inside *= _LINK_EFFICIENCY
        inside = self.link_gbps or inside * min(device.rates.link_factor for device in group)
        if len({device.node for device in group}) == 1:
            return inside * 1e9
        # NVLink servers are sold with a 200 Gbit/s adapter for each GPU; others share one of 100 Gbit/s.
        clustered = all(device.nvlink_group is not None for device in group)
        first_node = [device for device in group if device.node == group[0].node]
        usual = (25 * len(first_node) if clustered else 12.5) * _LINK_EFFICIENCY
        return min((self.network_gbps or usual) * 1e9, self.bandwidth(first_node))
