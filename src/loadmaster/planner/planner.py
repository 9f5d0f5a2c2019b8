"""From a model, a job and a machine to a plan: measure, then decide."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

from loadmaster.config.devices import AMPERE, Machine
from loadmaster.config.errors import InputError
from loadmaster.config.job import Job
from loadmaster.config.plan import Loop, Overrides, Plan
from loadmaster.config.precision import PRECISIONS
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.data.preparation import PreparedData
from loadmaster.data.store import Examples
from loadmaster.models.compat import overflows_in_fp16
from loadmaster.parallel.pipeline.verification import why_not_staged
from loadmaster.planner import presentation
from loadmaster.planner.constraints import layout_constraints
from loadmaster.planner.cost import LAYOUTS
from loadmaster.planner.cost.context import CostContext, Estimate
from loadmaster.planner.defaults import native_precision
from loadmaster.planner.profile.config import TraceConfig
from loadmaster.planner.profile.measures import TracedMeasures
from loadmaster.planner.profile.profiler import Profiler
from loadmaster.planner.profile.workload import Workload
from loadmaster.planner.search import search
from loadmaster.planner.worst_case import sharpen

# The least and most tokens of a micro-batch. Past the most, a pass gets no faster per token.
_TOKENS = {"cpu": (128, 512), "cuda": (512, 16384)}


@dataclass(frozen=True, kw_only=True)
class PlanRequest:
    source: ModelSource
    job: Job  # With its defaults filled in.
    machine: Machine
    overrides: Overrides
    loop: Loop
    data: PreparedData | None = None
    stages: Mapping[str, int] | None = None  # Those of a pipeline that is replayed.

    @property
    def precision(self) -> str:
        overflows = overflows_in_fp16(self.source.auto_class(media=True), self.source.config)
        return native_precision(self.job.precision, self.machine.devices, overflows)


class Planner:
    def __init__(self, request: PlanRequest) -> None:
        self.request = request
        job, devices, loop = request.job, request.machine.devices, request.loop
        self.precision = request.precision
        oldest = min(device.capability or 0 for device in devices)
        if oldest < AMPERE and (loop.tf32 or (loop.attention or "").startswith("flash")):
            raise InputError(
                f"{'--tf32' if loop.tf32 else '--attention flash'} needs compute capability {AMPERE}, "
                f"but a device has {oldest or 'none'}.",
                "leave that flag out.",
            )
        trace_config = TraceConfig(
            source=request.source,
            job=job,
            precision=self.precision,
            capability=None if not oldest else AMPERE if oldest >= AMPERE else 7.0,
            stock=loop.stock,
            attention=loop.attention,
            media=request.data is None or request.data.has_media or not request.source.takes_text_alone,
            text_is_given=request.data is not None,
            processed=bool(request.data and request.data.train.processor),
        )
        self._workload = workload = _workload(request)
        self._sizes = self._micro_batch_sizes()
        counts = [max(1, tokens / workload.width) for tokens in (self._sizes[0], self._sizes[-1])]
        counts = [min(count, workload.batch_size) if not loop.stock else count for count in counts]
        traced = [math.floor(counts[0]), math.ceil(counts[1])]
        beams = request.source.beams if workload.evaluated and workload.encoder_decoder else 1
        self._measures = TracedMeasures(Profiler(trace_config), workload, traced, request.overrides.micro_batch, beams)
        self._constraints = layout_constraints(request.source, job, loop, bool(self._measures.structure.inputs))
        self._refusals: list[str] = []

        if request.data is None and (media_tokens := self._measures.structure.media_tokens) >= workload.width:
            raise InputError(
                f"--max-length {workload.width} leaves no room for text beside an image of {media_tokens} tokens.",
                f"raise --max-length above {media_tokens}.",
            )

    def estimates(self, machine: Machine | None = None) -> list[Estimate]:
        """The best of each layout, the winner first."""
        request = self.request
        context = self._context(machine)
        found = search(context, self._layouts(), request.overrides, self._sizes)
        found = [each for each in found if not (each.choice.offload and "offload" in self._constraints)]
        if not found:
            raise self._impossible_override(context.machine)
        # CPU workers are asked for by number, so all of them work if they can.
        if found[0].choice.devices[0].kind == "cpu":
            found.sort(key=lambda each: (not each.fits, each.fits and each.choice.layout == "single"))
        return found

    def plan(self) -> Plan:
        if self.request.overrides == Overrides() and "zero3" in self._layouts():
            self._measures.trace_all()
        tried = set()
        while True:
            winner, *others = self.estimates()
            exact = self._exact(winner)
            if not self._cuts_hold(exact):
                continue
            if not winner.fits or exact.fits or winner.choice in tried:
                break
            tried.add(winner.choice)  # Its size is traced now, so ask again.
        plans = [self._plan(each) for each in (exact, *others)]
        structure = self._measures.structure
        return replace(
            plans[0],
            model=self.request.source.name,
            job=asdict(self.request.job) | ({} if self.request.data else {"max_length": self._workload.width}),
            block_classes=tuple(structure.block_classes),
            why=presentation.why(plans),
            notes=(*presentation.notes(plans, self._workload, structure), *self._refusals),
            timeline=presentation.fullest_timeline(exact),
            alternatives=tuple(plans[1:]),
        )

    def _cuts_hold(self, estimate: Estimate) -> bool:
        """A pipeline that would change the gradients is barred from then on."""
        if (stages := self._plan(estimate).stages) is None:
            return True
        source = self.request.source
        if reason := why_not_staged(source, source.auto_class(media=True), stages, estimate.choice.group):
            self._constraints["pipeline"] = reason
            self._refusals.append(f"A pipeline is left out: {reason}.")
        return reason is None

    def _exact(self, estimate: Estimate) -> Estimate:
        """The same choice, with its own micro-batch traced in place of one between two others."""
        context, choice = self._context(), estimate.choice
        sharpened = sharpen(context, self._measures, estimate)
        if sharpened is not estimate:
            return sharpened
        # Memory between two sizes is at most what the line says, unless the chunk of logits is still growing.
        if self._workload.stock or self._workload.longest.labelled >= self._measures.structure.chunk_rows:
            return estimate
        size = estimate.load.worst_size
        self._measures.sizes = sorted({*self._measures.sizes, math.floor(size), math.ceil(size)})
        return LAYOUTS[choice.layout].estimate(context, choice)

    def _impossible_override(self, machine: Machine) -> InputError:
        overrides = self.request.overrides
        reason = self._constraints.get(overrides.layout or "zero3") or (
            self._constraints.get("offload") if overrides.offload else None
        )
        reason = (
            reason
            or f"it needs several devices and blocks, and there is {len(machine.devices)} {machine.devices[0].name}"
        )
        if overrides.replicas and overrides.layout not in self._constraints:
            return InputError(
                f"--replicas {overrides.replicas} cannot be used: {overrides.layout or 'no layout'} "
                f"{'does not divide' if overrides.layout else 'divides'} {len(machine.devices)} devices so.",
                "leave a pipeline two devices or more for each copy; give zero2 or zero3 one copy a node.",
            )
        pinned = f"--layout {overrides.layout}" if overrides.layout else "--offload"
        return InputError(
            f"{pinned} cannot be used: {reason}.", "leave that override out, or change what is in its way."
        )

    def _plan(self, estimate: Estimate) -> Plan:
        return presentation.as_plan(estimate, self._context(), self._workload, self.precision, self.request.overrides)

    def _context(self, machine: Machine | None = None) -> CostContext:
        request = self.request
        precision = PRECISIONS[self.precision]
        loaded = precision.trainable if request.job.method == "full" else precision.compute
        return CostContext(
            self._measures,
            machine or request.machine,
            precision,
            request.loop,
            converts=loaded != (request.source.config.dtype or PRECISIONS["fp32"].compute),
            stages=request.stages,
        )

    def _layouts(self) -> list[str]:
        return [
            name for name in LAYOUTS if name not in self._constraints and self.request.overrides.layout in {None, name}
        ]

    def _micro_batch_sizes(self) -> list[int]:
        """In tokens."""
        overrides, workload = self.request.overrides, self._workload
        in_examples = workload.stock or workload.examples is None
        each = workload.width if in_examples else max(workload.job.max_length or 0, workload.width)
        if workload.stock and (overrides.micro_batch or 0) > workload.batch_size:
            raise InputError(
                f"--micro-batch {overrides.micro_batch} is more than the batch of {workload.batch_size}.",
                "raise --batch-size.",
            )
        if pinned := list(filter(None, (overrides.micro_batch_tokens, (overrides.micro_batch or 0) * each))):
            return [min(pinned)]
        least, most = _TOKENS[self.request.machine.devices[0].kind]
        if not in_examples:
            return [least << doublings for doublings in range((most // least).bit_length())]
        room = min(workload.batch_size, max(1, most // workload.width))
        counts = (
            range(1, room + 1)
            if workload.stock
            else {1 << doublings for doublings in range(room.bit_length())} | {room}
        )
        return [count * workload.width for count in sorted(counts)]


def _workload(request: PlanRequest) -> Workload:
    job, source, data = request.job, request.source, request.data
    if data is None:
        assert job.max_length is not None
        length = min(job.max_length, source.position_limit or job.max_length)
        return Workload.of_full_length(job, length, source.encoder_decoder, request.loop.stock)
    held_out = Examples(data.held_out) if data.held_out else None
    return Workload.of_examples(job, Examples(data.train), held_out, source.encoder_decoder, request.loop.stock)
