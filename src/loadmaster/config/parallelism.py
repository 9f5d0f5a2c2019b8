"""Parallel degrees, and the layouts, which are named presets of them."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

# The dimensions of the device mesh, outermost first. Neighbouring ranks differ in the last, which talks most.
MESH_AXES = ("replicate", "pipeline", "shard")
DATA_AXES = ("replicate", "shard")  # Those along which ranks get different examples.


class Preset(NamedTuple):
    axis: str | None  # The degree that takes all the devices which the others leave.
    strength: str  # Why it would win.
    reshard_after_forward: bool = False


# From the simplest. A later one must be clearly faster to win.
LAYOUTS = {
    "single": Preset(None, "it needs no communication"),
    "ddp": Preset("replicate", "every device holds the whole model and they talk once a step"),
    "zero2": Preset("shard", "it shards the weights between steps but gathers them less often than zero3"),
    "zero3": Preset("shard", "it holds only the block at hand, which leaves the most room for activations", True),
    "pipeline": Preset("pipeline", "only activations cross the links"),
    "split": Preset("split", "it needs no second copy of anything"),
}


@dataclass(frozen=True)
class Parallelism:
    """How devices share the work. The product of the degrees is the number of devices."""

    layout: str
    replicate: int = 1
    pipeline: int = 1
    shard: int = 1
    split: int = 1  # The devices that one process spans, by a device map.
    offload: bool = False  # The shards lie in host memory.

    @classmethod
    def over(cls, layout: str, devices: int, offload: bool = False, **degrees: int) -> Self:
        """Spread a layout over so many devices, beside the given `degrees` of other axes."""
        if axis := LAYOUTS[layout].axis:
            degrees[axis] = devices // math.prod(degree for name, degree in degrees.items() if name != axis)
        return cls(layout, offload=offload, **degrees)

    @property
    def uses(self) -> set[str]:
        """The axes that are applied. A layout's own is, even on one device."""
        wide = {axis for axis in (*MESH_AXES, "split") if getattr(self, axis) > 1}
        return wide | set(filter(None, [LAYOUTS[self.layout].axis]))

    @property
    def sharded(self) -> bool:
        return "shard" in self.uses

    @property
    def staged(self) -> bool:
        return "pipeline" in self.uses

    @property
    def device_mapped(self) -> bool:
        return "split" in self.uses

    @property
    def holds_whole_model(self) -> bool:
        """Whether each process does, so that the first can save it alone."""
        return not (self.sharded or self.staged)

    @property
    def ddp(self) -> bool:
        return self.uses == {"replicate"}

    @property
    def distributed(self) -> bool:
        return not self.uses.isdisjoint(MESH_AXES)

    @property
    def reshard_after_forward(self) -> bool:
        return LAYOUTS[self.layout].reshard_after_forward

    @property
    def keeps_weights_whole(self) -> bool:
        """Whether several devices each have all weights through a step, which is fastest where it fits."""
        return self.distributed and not (self.staged or self.reshard_after_forward or self.offload)

    @property
    def zero_stage(self) -> int:
        """DeepSpeed's number for the sharding, or 0."""
        return 3 if self.reshard_after_forward else 2 if self.sharded else 0

    @property
    def processes(self) -> int:
        return math.prod(getattr(self, axis) for axis in MESH_AXES)

    @property
    def data_ranks(self) -> int:
        """The number of ranks among which a step's examples are divided."""
        return math.prod(getattr(self, axis) for axis in DATA_AXES)
