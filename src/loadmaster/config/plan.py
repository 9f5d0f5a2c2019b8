"""The plan: how devices carry out a job. Plain data, and it never changes the result."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from loadmaster.config import options as kinds
from loadmaster.config.devices import MARGIN, Device
from loadmaster.config.errors import InputError, first_line
from loadmaster.config.files import load_json
from loadmaster.config.options import choice, convert_fields, either, flag, option, whole

VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """The parts of the plan that the user fixes. The planner chooses the rest."""

    layout: str | None = option(
        None, choice("single", "ddp", "zero2", "zero3", "pipeline", "split"), "How the devices share the work."
    )
    offload: bool | None = option(None, kinds.SWITCH, "Keep the shards of zero2 or zero3 in host memory.")
    replicas: int | None = option(None, whole(1), "Copies of the model, each over its share of the devices.")
    micro_batch: int | None = option(
        None, whole(1, 2**20), "Examples per forward pass; when packing, room for N × max-length tokens."
    )
    micro_batch_tokens: int | None = option(None, whole(1), "Tokens per forward pass. A longer example runs alone.")
    recompute: str | int | None = option(
        None, either(choice("none", "all"), whole(0)), "Blocks to recompute in the backward pass."
    )

    def __post_init__(self) -> None:
        convert_fields(self)
        if self.offload and self.layout not in {None, "zero2", "zero3"}:
            raise InputError(f"--offload moves shards, but --layout {self.layout} has none.", "use zero2 or zero3.")


@dataclass(frozen=True, kw_only=True)
class Loop:
    """The training loop that is planned for: ours, or a stock one."""

    stock: bool = option(False, kinds.SWITCH, "Plan for an unmodified transformers loop.")
    engine: str = option("fsdp", choice("fsdp", "deepspeed"), "What shards the stock loop.")
    attention: str | None = option(
        None, choice("sdpa", "eager", "flash", "flash-attention-2", "flash-attention-3"), "Default: transformers' own."
    )
    tf32: bool = option(False, kinds.SWITCH, "The stock loop multiplies fp32 matrices in TF32.")
    reduce_dtype: str | None = option(
        None, kinds.REDUCE_DTYPE, "Of gradients between ranks. Default: the engine's own."
    )

    def __post_init__(self) -> None:
        convert_fields(self)
        for name, default in (("engine", "fsdp"), ("attention", None), ("tf32", False), ("reduce_dtype", None)):
            if getattr(self, name) != default and not self.stock:
                raise InputError(f"{flag(name)} describes a stock loop, but ours is being planned.", "add --stock.")


@dataclass(frozen=True, kw_only=True)
class DevicePlan(Device):
    """A device with its part of the work. Bytes are estimates, and are 0 if the model could not be traced."""

    share: float = 1.0  # Of a step's examples, by cost.
    holds: str = "the whole model"
    peak_allocated_bytes: int = 0  # As `torch.cuda.max_memory_allocated`.
    peak_total_bytes: int = 0  # As nvidia-smi.
    peak_phase: str = ""
    breakdown: dict[str, int] = field(default_factory=dict, hash=False)  # Of the total, at the peak.

    @property
    def spare_bytes(self) -> int:
        """Free memory beyond the total and its margin; negative if it does not fit."""
        return self.free_bytes - round(self.peak_total_bytes * (1 + MARGIN))


@dataclass(frozen=True, kw_only=True)
class Plan:
    version: int = VERSION
    layout: str
    fits: bool = True
    step_seconds: float = 0.0
    tokens_per_second: float = 0.0
    devices: tuple[DevicePlan, ...]
    precision: str
    loop: Loop = field(default_factory=Loop)
    replicas: int = 1  # Copies of the model.
    offload: bool = False
    host_bytes: int = 0  # Of each node's RAM.
    host_breakdown: dict[str, int] = field(default_factory=dict)
    host_free_bytes: int | None = None
    host_assumed: bool = False  # Nobody said how much RAM the machine has.
    disk_bytes: int = 0  # Under `--out`, at the fullest. It is 0 for a stock loop, which saves what it likes.
    disk_breakdown: dict[str, int] = field(default_factory=dict)
    disk_free_bytes: int | None = None
    rates: str = "catalogue"  # Or "measured", by a selftest on this machine.
    excess_bytes: int = 0  # By how much it does not fit.
    micro_batch: int | None = None  # Most examples in a padded forward pass; None leaves it to the token count.
    micro_batch_tokens: int  # Most tokens in a forward pass. A longer example runs alone.
    passes: int = 1  # Micro-batches that a device runs in a step.
    recompute: str | int = "none"  # "none", "all", or a number of blocks.
    device_map: dict[str, int] | None = None  # For `split`: modules to places in `devices`.
    stages: dict[str, int] | None = None  # For `pipeline`: each block's stage, in the order in which they run.
    # The rest is filled in on the winner only.
    model: str = ""
    job: dict[str, Any] = field(default_factory=dict)
    block_classes: tuple[str, ...] = ()
    why: str = ""
    advice: tuple[str, ...] = ()  # When nothing fits, the smallest changes that would.
    notes: tuple[str, ...] = ()
    timeline: tuple[tuple[Any, ...], ...] = field(
        default=(), repr=False
    )  # Of the fullest device: a phase, then the bytes of each part.
    alternatives: tuple["Plan", ...] = field(default=(), repr=False)

    @property
    def name(self) -> str:
        nodes = len({device.node for device in self.devices})
        if self.layout == "pipeline" and self.replicas > 1:
            return f"pipeline of {len(self.devices) // self.replicas} × {self.replicas}"
        inside = " in each node" if self.layout.startswith("zero") and self.replicas == nodes > 1 else ""
        return self.layout + inside + " + offload" * self.offload

    @property
    def shortage(self) -> str | None:
        """What it misses first: "device memory", "host RAM" or "disk"."""
        if self.fits:
            return None
        if any(device.spare_bytes < 0 for device in self.devices):
            return "device memory"
        if self.host_free_bytes is not None and self.host_bytes * (1 + MARGIN) > self.host_free_bytes:
            return "host RAM"
        return "disk" if self.disk_bytes else "host RAM"

    @property
    def processes(self) -> int:
        return 1 if self.layout == "split" else len(self.devices)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Plan":
        plan = cls(**fields)
        return replace(
            plan,
            devices=tuple(map(DevicePlan.from_dict, fields["devices"])),
            loop=Loop(**fields["loop"]),
            timeline=tuple(map(tuple, plan.timeline)),
            alternatives=tuple(map(cls.from_dict, fields["alternatives"])),
            block_classes=tuple(plan.block_classes),
            advice=tuple(plan.advice),
            notes=tuple(plan.notes),
        )


def read_plan(path: Path) -> Plan:
    """From the output of `plan --json`, or from a run's `run.json`."""
    fix = "save one with `loadmaster plan MODEL --json > plan.json`."
    try:
        fields = load_json(path)
        fields = fields.get("plan", fields)
        if fields["version"] > VERSION:
            raise InputError(f"{path} is a plan of version {fields['version']}, not {VERSION}.", "upgrade loadmaster.")
        return Plan.from_dict(fields)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"--plan {path} is not a saved plan: {first_line(error)}", fix) from None
