"""The one planner, behind `plan`, `train` and `load`: measure, then decide."""

import math
from dataclasses import asdict, dataclass, replace

from loadmaster.config.devices import AMPERE, Machine
from loadmaster.config.errors import InputError
from loadmaster.config.job import Job
from loadmaster.config.plan import Loop, Overrides, Plan
from loadmaster.config.precision import PRECISIONS
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.data.preparation import PreparedData
from loadmaster.data.store import Examples
from loadmaster.kernels.registry import COMPILE, OPTIMIZATIONS
from loadmaster.models.compat import overflows_in_fp16
from loadmaster.planner import cost, presentation
from loadmaster.planner.cost.context import CostContext, Estimate
from loadmaster.planner.defaults import native_precision
from loadmaster.planner.profile.config import Script, TraceConfig
from loadmaster.planner.profile.profiler import Profiler, TracedMeasures
from loadmaster.planner.profile.workload import Workload
from loadmaster.planner.search import find_constraints, search
from loadmaster.planner.worst_case import sharpen
from loadmaster.tasks import find_task

# By the bytes that they no longer move, compiled kernels save about a twentieth; compiling takes up to half a minute.
_MIN_COMPILED_SECONDS = 600


@dataclass(frozen=True, kw_only=True)
class PlanRequest:
    source: ModelSource
    job: Job  # With its defaults filled in.
    machine: Machine
    overrides: Overrides
    loop: Loop
    data: PreparedData | None = None
    saved: Plan | None = None  # That is replayed.
    optimizations: tuple[str, ...] = OPTIMIZATIONS  # Those that the plan may use.
    script: Script | None = None  # What a user's script does to its model, for `load`.

    @property
    def precision(self) -> str:
        if self.script:  # Its own dtypes are traced, and this only says whether the loss is scaled.
            return "fp16-mixed" if (self.script.weights, self.script.autocast) == ("float32", "float16") else "fp32"
        overflows = overflows_in_fp16(find_task(self.job).model_class(self.source, media=True), self.source.config)
        return native_precision(self.job.precision, self.machine.devices, overflows)


class Planner:
    def __init__(self, request: PlanRequest) -> None:
        self.request = request
        job, devices, loop = request.job, request.machine.devices, request.loop
        self.precision = request.precision
        oldest = min(device.capability or 0 for device in devices)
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
            script=request.script,
            optimizations=request.optimizations,
        )
        self._workload = workload = _workload(request)
        self._sizes = self._micro_batch_sizes()
        counts = [max(1, tokens / workload.width) for tokens in (self._sizes[0], self._sizes[-1])]
        counts = [min(count, workload.batch_size) if not workload.whole_micro_batches else count for count in counts]
        traced = [math.floor(counts[0]), math.ceil(counts[1])]
        beams = request.source.beams if workload.evaluated and workload.encoder_decoder else 1
        self._measures = TracedMeasures(Profiler(trace_config), workload, traced, request.overrides.micro_batch, beams)
        self._constraints = find_constraints(request.source, job, loop, bool(self._measures.structure.inputs))
        self._refusals: list[str] = []

    def estimates(self, machine: Machine | None = None) -> list[Estimate]:
        """Find the best estimate of each layout, the winner first."""
        context = self.context(machine)
        found = search(context, self._constraints, self.request.overrides, self._sizes)
        if not found:
            raise self._impossible_override(context.machine)
        # CPU workers are asked for by number, so all of them work if they can.
        if not context.machine.devices[0].is_gpu:
            found.sort(key=lambda each: (not each.fits, each.fits and not each.choice.parallel.uses))
        return found

    def plan(self) -> Plan:
        request, structure = self.request, self._measures.structure
        self._check_request()
        if request.overrides == Overrides() and "shard" not in self._constraints:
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
        return replace(
            plans[0],
            optimizations=(*structure.optimizations, COMPILE) if self._compiles(exact) else structure.optimizations,
            model=request.source.name,
            job=asdict(request.job) | ({} if request.data else {"max_length": self._workload.width}),
            steps=self._workload.steps,
            block_classes=tuple(structure.block_classes),
            why=presentation.why(plans),
            notes=(*presentation.notes(plans, self._workload, structure), *self._refusals),
            timeline=presentation.fullest_timeline(exact),
            alternatives=tuple(plans[1:]),
        )

    def _check_request(self) -> None:
        loop, width = self.request.loop, self._workload.width
        oldest = min(device.capability or 0 for device in self.request.machine.devices)
        if oldest < AMPERE and (loop.tf32 or (loop.attention or "").startswith("flash")):
            raise InputError(
                f"{'--tf32' if loop.tf32 else '--attention flash'} needs compute capability {AMPERE}, "
                f"but a device has {oldest or 'none'}.",
                "leave that flag out.",
            )
        if self.request.data is None and (media_tokens := self._measures.structure.media_tokens) >= width:
            raise InputError(
                f"--max-length {width} leaves no room for text beside an image of {media_tokens} tokens.",
                f"raise --max-length above {media_tokens}.",
            )

    def _compiles(self, estimate: Estimate) -> bool:
        """Say whether to compile the kernels. A run of unknown length is taken to be long enough to repay it."""
        request, steps = self.request, self._workload.steps
        can = request.loop.model.optimized and all(device.has_bf16 for device in estimate.choice.devices)
        replayed = request.saved and request.saved.optimizations == request.optimizations
        repays = steps is None or steps * estimate.seconds >= _MIN_COMPILED_SECONDS
        return can and COMPILE in request.optimizations and bool(replayed or repays)

    def _cuts_hold(self, estimate: Estimate) -> bool:
        """Say whether a pipeline's cuts keep the gradients. If not, pipelines are ruled out from then on."""
        stages = self._plan(estimate).stages
        if reason := stages and self._measures.profiler.why_not_staged(stages, estimate.choice.parallel.pipeline):
            self._constraints["pipeline"] = reason
            self._refusals.append(f"A pipeline is left out: {reason}.")
        return not reason

    def _exact(self, estimate: Estimate) -> Estimate:
        """Estimate the same choice again, with its own micro-batch traced in place of one between two others."""
        context, choice = self.context(), estimate.choice
        sharpened = sharpen(context, self._measures, estimate)
        if sharpened is not estimate:
            return sharpened
        # Memory between two sizes is at most what the line says, unless the chunk of logits is still growing.
        if self._workload.whole_micro_batches or self._workload.longest.labelled >= self._measures.structure.chunk_rows:
            return estimate
        size = estimate.load.worst_size
        self._measures.sizes = sorted({*self._measures.sizes, math.floor(size), math.ceil(size)})
        return cost.estimate(context, choice)

    def _impossible_override(self, machine: Machine) -> InputError:
        overrides, count = self.request.overrides, len(machine.devices)
        stages, fix = overrides.pipeline_parallel, "leave that override out, or change what is in its way."
        asked = {f"--layout {overrides.layout}": overrides.preset.uses} if overrides.layout else {}
        asked |= {f"--pipeline-parallel {stages}": {"pipeline"}} if stages else {}
        asked |= {"--offload": {"shard", "offload"}} if overrides.offload else {}
        for name, needs in asked.items():
            for reason in (reason for axis, reason in self._constraints.items() if axis in needs):
                return InputError(f"{name} cannot be used: {reason}.", fix)
        if stages:
            copies = f" of each of {overrides.replicas} replicas" if overrides.replicas else ""
            return InputError(
                f"--pipeline-parallel {stages} cannot be used: each stage{copies} needs a block and an equal share of "
                f"the devices, and there are {self._measures.structure.blocks} blocks and {count} devices.",
                "give a number of stages that divides the devices, and is no more than the blocks.",
            )
        if overrides.replicas:
            return InputError(
                f"--replicas {overrides.replicas} cannot be used: {overrides.layout or 'no layout'} "
                f"{'does not divide' if overrides.layout else 'divides'} {count} devices so.",
                "leave a pipeline two devices or more for each copy; give zero2 or zero3 one copy a node.",
            )
        reason = f"it needs several devices and blocks, and there is {count} {machine.devices[0].name}"
        return InputError(f"{next(iter(asked))} cannot be used: {reason}.", fix)

    def _plan(self, estimate: Estimate) -> Plan:
        return presentation.as_plan(estimate, self.context(), self._workload, self.precision, self.request.overrides)

    def context(self, machine: Machine | None = None) -> CostContext:
        request = self.request
        precision = request.script.precision if request.script else PRECISIONS[self.precision]
        loaded = precision.loaded(request.job.method)
        return CostContext(
            self._measures,
            machine or request.machine,
            precision.compute.itemsize,
            precision.trainable.itemsize,
            request.loop,
            converts=loaded != (request.source.config.dtype or PRECISIONS["fp32"].compute),
            saved=request.saved,
        )

    def _micro_batch_sizes(self) -> list[int]:
        """List the sizes to try, in tokens."""
        overrides, workload = self.request.overrides, self._workload
        in_examples = workload.whole_micro_batches or workload.examples is None
        each = workload.width if in_examples else max(workload.job.max_length or 0, workload.width)
        if workload.whole_micro_batches and (overrides.micro_batch or 0) > workload.batch_size:
            raise InputError(
                f"--micro-batch {overrides.micro_batch} is more than the batch of {workload.batch_size}.",
                "raise --batch-size.",
            )
        if stated := list(filter(None, (overrides.micro_batch_tokens, (overrides.micro_batch or 0) * each))):
            return [min(stated)]
        min_tokens, max_tokens = self.request.machine.devices[0].backend.micro_batch_tokens
        if not in_examples:
            return [min_tokens << doublings for doublings in range((max_tokens // min_tokens).bit_length())]
        room = min(workload.batch_size, max(1, max_tokens // workload.width))
        if workload.whole_micro_batches:
            return [count * workload.width for count in range(1, room + 1)]
        counts = {1 << doublings for doublings in range(room.bit_length())} | {room}
        return [count * workload.width for count in sorted(counts)]


def _workload(request: PlanRequest) -> Workload:
    job, source, data, whole = request.job, request.source, request.data, request.loop.model.whole_micro_batches
    if data is None:
        assert job.max_length is not None
        length = min(job.max_length, source.position_limit or job.max_length)
        return Workload.of_full_length(job, length, source.encoder_decoder, whole)
    held_out = Examples(data.held_out) if data.held_out else None
    return Workload.of_examples(job, Examples(data.train), held_out, source.encoder_decoder, whole)
