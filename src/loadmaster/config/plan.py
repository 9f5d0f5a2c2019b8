"""The plan: the whole decision on how devices carry out a job. Plain data, and it never changes the result."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from loadmaster.config import options as kinds
from loadmaster.config.devices import MARGIN, Device
from loadmaster.config.errors import InputError, first_line
from loadmaster.config.files import from_json, load_json
from loadmaster.config.options import choice, convert_fields, either, flag, option, whole
from loadmaster.config.parallelism import LAYOUTS, Parallelism

VERSION = 1
MAX_STAGES = 16


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """The parts of the plan that the user fixes. The planner chooses the rest."""

    layout: str | None = option(None, choice(*LAYOUTS), "How the devices share the work.")
    offload: bool | None = option(None, kinds.SWITCH, "Keep the shards of zero2 or zero3 in host memory.")
    replicas: int | None = option(None, whole(1), "Copies of the model, each over its share of the devices.")
    pipeline_parallel: int | None = option(
        None, whole(2, MAX_STAGES), "Pipeline stages. With zero2 or zero3, each is sharded over its share of devices."
    )
    micro_batch: int | None = option(
        None, whole(1, 2**20), "Examples per micro-batch; when packing, room for N × max-length tokens."
    )
    micro_batch_tokens: int | None = option(None, whole(1), "Tokens per micro-batch. A longer example runs alone.")
    recompute: str | int | None = option(
        None, either(choice("none", "all"), whole(0)), "Gradient checkpointing: the blocks to run again in backward."
    )

    def __post_init__(self) -> None:
        convert_fields(self)
        if self.offload and self.layout and not self.preset.sharded:
            raise InputError(f"--offload moves shards, but --layout {self.layout} has none.", "use zero2 or zero3.")
        if self.pipeline_parallel and (self.offload or (self.layout and not self.preset.distributed)):
            other = "--offload" if self.offload else f"--layout {self.layout}"
            raise InputError(f"--pipeline-parallel does not combine with {other}.", "leave one of them out.")

    @property
    def preset(self) -> Parallelism:
        """The layout on one device, which shows the axes that it uses. It uses none if no layout is given."""
        return Parallelism(self.layout or next(iter(LAYOUTS)))


class LoopModel(NamedTuple):
    """What a training loop does, as far as its memory and time depend on it."""

    optimized: bool  # It has packing, the chunked loss and fused kernels.
    whole_micro_batches: bool  # Every rank runs the same number, each of the same number of examples.
    checkpoints_by_block: bool  # Else gradient checkpointing is all or nothing.
    expandable_segments: bool
    gradients_in_buckets: bool  # Under DDP. Else they are held twice.
    tuned_fsdp: bool  # It reduces after every micro-batch, gathers zero2 once a step, and can shard inside nodes.
    streams_weights: bool  # One at a time, to load and to save. Else whole models pass through host RAM.
    pipelines: bool


_TRAIN_LOOP = LoopModel(
    optimized=True,
    whole_micro_batches=False,
    checkpoints_by_block=True,
    expandable_segments=True,
    gradients_in_buckets=True,
    tuned_fsdp=True,
    streams_weights=True,
    pipelines=True,
)
_STOCK_LOOP = LoopModel(
    optimized=False,
    whole_micro_batches=True,
    checkpoints_by_block=False,
    expandable_segments=False,
    gradients_in_buckets=False,
    tuned_fsdp=False,
    streams_weights=False,
    pipelines=False,
)


@dataclass(frozen=True, kw_only=True)
class Loop:
    """The training loop that is planned for: that of `loadmaster train`, or a stock one."""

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
                raise InputError(f"{flag(name)} describes a stock loop, not `loadmaster train`.", "add --stock.")

    @property
    def model(self) -> LoopModel:
        return _STOCK_LOOP if self.stock else _TRAIN_LOOP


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
    parallel: Parallelism
    layout: str = field(init=False)  # It, `replicas` and `offload` repeat `parallel` for readers of the JSON.
    fits: bool = True
    step_seconds: float = 0.0
    tokens_per_second: float = 0.0
    devices: tuple[DevicePlan, ...]
    precision: str
    loop: Loop = field(default_factory=Loop)
    replicas: int = field(init=False)
    offload: bool = field(init=False)
    host_bytes: int = 0  # Of each node's RAM.
    host_breakdown: dict[str, int] = field(default_factory=dict)
    host_free_bytes: int | None = None
    host_assumed: bool = False  # Nobody said how much RAM the machine has.
    disk_bytes: int = 0  # Under `--out`, at the fullest. It is 0 for a stock loop, which saves what it likes.
    disk_breakdown: dict[str, int] = field(default_factory=dict)
    disk_free_bytes: int | None = None
    rates: str = "catalogue"  # Or "measured", by a selftest on this machine.
    excess_bytes: int = 0  # By how much it does not fit.
    micro_batch: int | None = None  # Most examples in a padded micro-batch; None leaves it to the token count.
    micro_batch_tokens: int  # Most tokens in a micro-batch. A longer example runs alone.
    passes: int = 1  # Micro-batches that a device runs in a step.
    recompute: str | int = "none"  # "none", "all", or a number of blocks.
    optimizations: tuple[str, ...] | None = None  # Of `kernels.registry`. None in a plan of the first release.
    device_map: dict[str, int] | None = None  # For `split`: modules to places in `devices`.
    stages: dict[str, int] | None = None  # For `pipeline`: each block's stage, in the order in which they run.
    # The rest is filled in on the winner only.
    model: str = ""
    job: dict[str, Any] = field(default_factory=dict)
    block_classes: tuple[str, ...] = ()
    steps: int | None = None  # Of the whole run, if the data or the job tells.
    command: str = ""  # What runs it.
    why: str = ""
    advice: tuple[str, ...] = ()  # When nothing fits, the smallest changes that would.
    notes: tuple[str, ...] = ()
    # Of the fullest device: a phase, then the bytes of each part.
    timeline: tuple[tuple[Any, ...], ...] = field(default=(), repr=False)
    alternatives: tuple["Plan", ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        vars(self).update(layout=self.parallel.layout, replicas=self.parallel.replicate, offload=self.parallel.offload)

    @property
    def name(self) -> str:
        parallel, nodes = self.parallel, len({device.node for device in self.devices})
        if parallel.staged and parallel.sharded:
            return f"pipeline of {parallel.pipeline} × {self.layout} over {parallel.data_ranks}"
        if parallel.staged and self.replicas > 1:
            return f"pipeline of {parallel.pipeline} × {self.replicas}"
        inside = " in each node" if parallel.sharded and self.replicas == nodes > 1 else ""
        return self.layout + inside + (" + offload" if self.offload else "")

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
        return self.parallel.processes

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def with_degrees(plan: dict[str, Any]) -> dict[str, Any]:
    """Work out the parallel degrees of a plan's JSON from its layout, which a user may have edited."""
    stored, layout = plan.get("parallel", {}), plan["layout"]
    stages = stored["pipeline"] if stored.get("layout") == layout else 1
    degrees = Parallelism.over(
        layout, len(plan["devices"]), plan["offload"], replicate=plan["replicas"], pipeline=stages
    )
    return plan | {"parallel": degrees, "alternatives": list(map(with_degrees, plan["alternatives"]))}


def read_plan(path: Path) -> Plan:
    """Read the plan in the output of `plan --json`, or in a run's `run.json`."""
    fix = "save one with `loadmaster plan MODEL --json > plan.json`."
    try:
        fields = load_json(path)
        fields = fields.get("plan", fields)
        if fields["version"] > VERSION:
            raise InputError(f"{path} is a plan of version {fields['version']}, not {VERSION}.", "upgrade loadmaster.")
        return from_json(Plan, with_degrees(fields))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"--plan {path} is not a saved plan: {first_line(error)}", fix) from None
