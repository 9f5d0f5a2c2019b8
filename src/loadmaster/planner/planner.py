"""From a model, a job and a machine to a plan: measure, then decide."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

from loadmaster.data.preparation import PreparedData
from loadmaster.data.store import Examples
from loadmaster.parallel.pipeline.verification import why_not_staged
from loadmaster.config.errors import InputError
from loadmaster.config.devices import AMPERE, Machine
from loadmaster.config.job import Job
from loadmaster.planner.cost import LAYOUTS
from loadmaster.planner.cost.context import Estimate, Setting
from loadmaster.models.compat import overflows_in_fp16
from loadmaster.config.precision import PRECISIONS
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.planner import presentation
from loadmaster.planner.constraints import barred_layouts
from loadmaster.planner.defaults import native_precision
from loadmaster.planner.profile.measures import TracedMeasures
from loadmaster.planner.profile.profiler import Profiler
from loadmaster.planner.search import search
from loadmaster.planner.profile.config import Subject
from loadmaster.planner.profile.workload import Workload
from loadmaster.planner.worst_case import sharpen
from loadmaster.config.plan import Loop, Pins, Plan

# The least and most tokens of a micro-batch. Past the most, a pass gets no faster per token.
_TOKENS = {"cpu": (128, 512), "cuda": (512, 16384)}


@dataclass(frozen=True, kw_only=True)
class Question:
    source: ModelSource
    job: Job  # With its defaults filled in.
    machine: Machine
    pins: Pins
    loop: Loop
    data: PreparedData | None = None
    stages: Mapping[str, int] | None = None  # Those of a pipeline that is replayed.

    @property
    def precision(self) -> str:
        overflows = overflows_in_fp16(self.source.auto_class(media=True), self.source.config)
        return native_precision(self.job.precision, self.machine.devices, overflows)


class Planner:
    def __init__(self, question: Question) -> None:
        self.question = question
        job, devices, loop = question.job, question.machine.devices, question.loop
        self.precision = question.precision
        oldest = min(device.capability or 0 for device in devices)
        if oldest < AMPERE and (loop.tf32 or (loop.attention or "").startswith("flash")):
            raise InputError(
                f"{'--tf32' if loop.tf32 else '--attention flash'} needs compute capability {AMPERE}, "
                f"but a device has {oldest or 'none'}.",
                "leave that flag out.",
            )
        subject = Subject(
            source=question.source,
            job=job,
            precision=self.precision,
            capability=None if not oldest else AMPERE if oldest >= AMPERE else 7.0,
            stock=loop.stock,
            attention=loop.attention,
            media=question.data is None or question.data.has_media or not question.source.takes_text_alone,
            text_is_given=question.data is not None,
            processed=bool(question.data and question.data.train.processor),
        )
        self._workload = workload = _workload(question)
        self._sizes = self._micro_batch_sizes()
        counts = [max(1, tokens / workload.width) for tokens in (self._sizes[0], self._sizes[-1])]
        counts = [min(count, workload.batch_size) if not loop.stock else count for count in counts]
        traced = [math.floor(counts[0]), math.ceil(counts[1])]
        beams = question.source.beams if workload.evaluated and workload.encoder_decoder else 1
        self._measures = TracedMeasures(Profiler(subject), workload, traced, question.pins.micro_batch, beams)
        self._bars = barred_layouts(question.source, job, loop, bool(self._measures.structure.inputs))
        self._refusals: list[str] = []

        if question.data is None and (media_tokens := self._measures.structure.media_tokens) >= workload.width:
            raise InputError(
                f"--max-length {workload.width} leaves no room for text beside an image of {media_tokens} tokens.",
                f"raise --max-length above {media_tokens}.",
            )

    def estimates(self, machine: Machine | None = None) -> list[Estimate]:
        """The best of each layout, the winner first."""
        question = self.question
        setting = self._setting(machine)
        found = search(setting, self._layouts(), question.pins, self._sizes)
        found = [each for each in found if not (each.choice.offload and "offload" in self._bars)]
        if not found:
            raise self._impossible_pin(setting.machine)
        # CPU workers are asked for by number, so all of them work if they can.
        if found[0].choice.devices[0].kind == "cpu":
            found.sort(key=lambda each: (not each.fits, each.fits and each.choice.layout == "single"))
        return found

    def plan(self) -> Plan:
        if self.question.pins == Pins() and "zero3" in self._layouts():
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
            model=self.question.source.name,
            job=asdict(self.question.job) | ({} if self.question.data else {"max_length": self._workload.width}),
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
        source = self.question.source
        if reason := why_not_staged(source, source.auto_class(media=True), stages, estimate.choice.group):
            self._bars["pipeline"] = reason
            self._refusals.append(f"A pipeline is left out: {reason}.")
        return reason is None

    def _exact(self, estimate: Estimate) -> Estimate:
        """The same choice, with its own micro-batch traced in place of one between two others."""
        setting, choice = self._setting(), estimate.choice
        sharpened = sharpen(setting, self._measures, estimate)
        if sharpened is not estimate:
            return sharpened
        # Memory between two sizes is at most what the line says, unless the chunk of logits is still growing.
        if self._workload.stock or self._workload.longest.labelled >= self._measures.structure.chunk_rows:
            return estimate
        size = estimate.load.worst_size
        self._measures.sizes = sorted({*self._measures.sizes, math.floor(size), math.ceil(size)})
        return LAYOUTS[choice.layout].estimate(setting, choice)

    def _impossible_pin(self, machine: Machine) -> InputError:
        pins = self.question.pins
        reason = self._bars.get(pins.layout or "zero3") or (self._bars.get("offload") if pins.offload else None)
        reason = (
            reason
            or f"it needs several devices and blocks, and there is {len(machine.devices)} {machine.devices[0].name}"
        )
        if pins.replicas and pins.layout not in self._bars:
            return InputError(
                f"--replicas {pins.replicas} cannot be used: {pins.layout or 'no layout'} "
                f"{'does not divide' if pins.layout else 'divides'} {len(machine.devices)} devices so.",
                "leave a pipeline two devices or more for each copy; give zero2 or zero3 one copy a node.",
            )
        pinned = f"--layout {pins.layout}" if pins.layout else "--offload"
        return InputError(f"{pinned} cannot be used: {reason}.", "leave that pin out, or change what is in its way.")

    def _plan(self, estimate: Estimate) -> Plan:
        return presentation.as_plan(estimate, self._setting(), self._workload, self.precision, self.question.pins)

    def _setting(self, machine: Machine | None = None) -> Setting:
        question = self.question
        precision = PRECISIONS[self.precision]
        loaded = precision.trainable if question.job.method == "full" else precision.compute
        return Setting(
            self._measures,
            machine or question.machine,
            precision,
            question.loop,
            converts=loaded != (question.source.config.dtype or PRECISIONS["fp32"].compute),
            stages=question.stages,
        )

    def _layouts(self) -> list[str]:
        return [name for name in LAYOUTS if name not in self._bars and self.question.pins.layout in {None, name}]

    def _micro_batch_sizes(self) -> list[int]:
        """In tokens."""
        pins, workload = self.question.pins, self._workload
        in_examples = workload.stock or workload.examples is None
        each = workload.width if in_examples else max(workload.job.max_length or 0, workload.width)
        if workload.stock and (pins.micro_batch or 0) > workload.batch_size:
            raise InputError(
                f"--micro-batch {pins.micro_batch} is more than the batch of {workload.batch_size}.",
                "raise --batch-size.",
            )
        if pinned := list(filter(None, (pins.micro_batch_tokens, (pins.micro_batch or 0) * each))):
            return [min(pinned)]
        least, most = _TOKENS[self.question.machine.devices[0].kind]
        if not in_examples:
            return [least << doublings for doublings in range((most // least).bit_length())]
        room = min(workload.batch_size, max(1, most // workload.width))
        counts = (
            range(1, room + 1)
            if workload.stock
            else {1 << doublings for doublings in range(room.bit_length())} | {room}
        )
        return [count * workload.width for count in sorted(counts)]


def _workload(question: Question) -> Workload:
    job, source, data = question.job, question.source, question.data
    if data is None:
        assert job.max_length is not None
        length = min(job.max_length, source.position_limit or job.max_length)
        return Workload.of_full_length(job, length, source.encoder_decoder, question.loop.stock)
    held_out = Examples(data.held_out) if data.held_out else None
    return Workload.of_examples(job, Examples(data.train), held_out, source.encoder_decoder, question.loop.stock)
