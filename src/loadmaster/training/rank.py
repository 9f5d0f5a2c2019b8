"""One worker's part of a run: join, load, verify the plan, parallelize and train. It decides nothing anew."""

import signal
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from loadmaster.config.errors import Log
from loadmaster.config.files import read_dataclass
from loadmaster.config.plan import Plan
from loadmaster.config.precision import PRECISIONS
from loadmaster.config.pretrained.hub import find_commit
from loadmaster.config.pretrained.source import ModelSource, open_source
from loadmaster.data.batching.collation import MicroBatch
from loadmaster.data.batching.feed import media_sample
from loadmaster.data.store import Examples
from loadmaster.kernels.attention import attend_per_document, avoid_cudnn_attention
from loadmaster.kernels.checks import Checks, KernelTarget
from loadmaster.kernels.compat import compiler_is_off
from loadmaster.kernels.compiling import start_compiling
from loadmaster.kernels.registry import (
    CHUNKED_LOSS,
    COMPILE,
    KERNELS,
    PACKING,
    apply_checkpointing,
    apply_kernels,
    packed_kernel,
)
from loadmaster.launch.failures import PlanMismatchError
from loadmaster.launch.heartbeat import tick
from loadmaster.models.builder import ModelSpec
from loadmaster.models.skeleton import TinyModelError, find_blocks, isolated
from loadmaster.parallel.collectives import gather
from loadmaster.parallel.engine import Engine
from loadmaster.parallel.mesh import RankContext
from loadmaster.tasks import find_task, model_spec
from loadmaster.tasks.objective import Objective
from loadmaster.tasks.probe import check_packing_and_loss, require_causal, require_causal_in_parts
from loadmaster.training.checkpoints import Checkpoints
from loadmaster.training.evaluation import Evaluator
from loadmaster.training.events import (
    WORKER_CONFIG,
    Activity,
    Finished,
    Loaded,
    Notice,
    WorkerConfig,
    WorkerEvent,
    send,
)
from loadmaster.training.loop import TrainingLoop
from loadmaster.training.meter import PeakMeter
from loadmaster.training.process_group import check_links, join
from loadmaster.training.results import name_base, put_in_place, staging_for
from loadmaster.training.saving import save_from
from loadmaster.training.stepper import Stepper


def train_rank(folder: Path, rank: int) -> None:
    config = read_dataclass(WorkerConfig, folder / WORKER_CONFIG)
    job, plan = config.job, config.plan

    def emit(event: WorkerEvent) -> None:
        tick()
        if rank == 0:
            send(folder, event)

    def log(message: str) -> None:
        emit(Notice(message))

    def save(destination: Path) -> None:
        emit(Activity("saving", on_disk=True))
        save_from(engine, Path(config.tokenizer), staging_for(destination), folder)
        if rank == 0:
            if job.method != "full":
                name_base(staging_for(destination), model.name, model.commit)
            put_in_place(destination)

    model = find_commit(config.model, job.revision)
    device = join(plan, rank, config.store)
    check_links(plan, rank, device)
    context = RankContext(job=job, plan=plan, rank=rank, device=device, media=media_sample(config.train))
    engine = build_engine(open_source(model.folder, job.trust_remote_code), context, config.pad_id, log)
    sizes = {name: engine.weights.placed(name, weight.detach()).numel() for name, weight in engine.parameters.items()}
    trainable = sum({name: count for each in gather(sizes) for name, count in each.items()}.values())
    meter = PeakMeter(engine.weights.held_bytes(), device)

    def after_micro_batch() -> None:
        meter.tally()
        tick()

    text_metrics = find_task(job).text_metrics(engine.model, job, config.tokenizer, config.summary)
    held_out = engine.feed(Examples(config.held_out)) if config.held_out else None
    evaluator = None if held_out is None else Evaluator(engine, held_out, text_metrics, after_micro_batch)
    stepper = Stepper(engine, config.steps, after_micro_batch)
    checkpoints = Checkpoints(Path(config.checkpoints), engine, stepper.update.optimizer)
    feed = engine.feed(Examples(config.train))
    saving = meter.transient()(save)
    loop = TrainingLoop(config, rank, feed, stepper, evaluator, checkpoints, meter, saving, emit)
    signal.signal(signal.SIGTERM, lambda *_: setattr(loop, "stop_asked", True))
    chunked = CHUNKED_LOSS in engine.objective.optimizations
    emit(Loaded(trainable_parameters=trainable, packed=engine.batching.packed, chunked=chunked))
    if loop.run():
        peaks = gather(meter.finish())
        if plan.parallel.device_mapped:  # CPU workers are one process then, and each reports all of it.
            places = range(len(plan.devices))
            peaks = [torch.cuda.max_memory_allocated(place) if device.type == "cuda" else peaks[0] for place in places]
        emit(Finished(saved_step=loop.progress.saved_step, peak_bytes=peaks))
    gather(None)  # No rank leaves while another still needs it.


def build_engine(source: ModelSource, context: RankContext, pad_id: int, log: Log) -> Engine:
    """Load, optimize and parallelize the model. Raises `PlanMismatchError` if an optimization is not exact here."""
    plan, precision, names = context.plan, context.precision, context.plan.optimizations or ()
    spec, engine = model_spec(source, context.job, precision, bool(context.media)), Engine(context)
    checks, whole = Checks(context.device), probes_whole_model(plan)
    # Before the weights are there, so that the tiny model is no part of the peak.
    probed = whole or probe_tiny_model(spec, names, checks, context.media)
    model = engine.load(spec, log)
    context, blocks = replace(context, device=engine.device), find_blocks(model)
    optimize(model, context, replace(checks, device=context.device), whole)
    start_compiling(Checks(context.device, log) if COMPILE in names and not compiler_is_off() else None)
    apply_checkpointing(blocks, plan.recompute)
    objective = Objective(model, find_task(context.job), names, precision, context.device)
    limits = {"max_tokens": plan.micro_batch_tokens, "max_examples": plan.micro_batch}
    engine.apply(objective, objective.batching(blocks, pad_id=pad_id, **limits))
    if not probed:
        require_causal_in_parts(model, precision, context.media, lambda batch: engine.score([batch]))
    return engine


def probes_whole_model(plan: Plan) -> bool:
    """Say whether a rank probes the model that it has loaded. If not, a tiny one of its architecture stands in."""
    return plan.parallel.holds_whole_model


def optimize(model: Any, context: RankContext, checks: Checks, whole: bool) -> None:
    """Verify and apply the plan's optimizations."""
    names = context.plan.optimizations or ()
    target = KernelTarget(find_blocks(model), context.precision, _capability(context.device))
    if target.is_gpu:
        avoid_cudnn_attention()
    unapplied = set(names) & set(KERNELS) - set(apply_kernels(model, names, target, checks))
    if context.plan.step_seconds:  # It was traced, so its memory counts on each kernel that it names.
        checks.outcomes |= {name: checks.outcomes.get(name) or "no layer takes it" for name in unapplied}
    kernel = packed_kernel(model, names, target, checks)
    if whole:
        require_causal(model, context.precision, context.device, context.media)
        check_packing_and_loss(model, names, context.precision, checks, context.media, kernel)
    if failures := checks.failures:
        reasons = "; ".join(f"{name}, since {reason}" for name, reason in failures.items())
        raise PlanMismatchError(f"{context.plan.devices[context.rank]} cannot use {reasons}.", "plan again.", *failures)
    if PACKING in names:
        attend_per_document(model.config, kernel)


def probe_tiny_model(spec: ModelSpec, names: Collection[str], checks: Checks, media: MicroBatch | None) -> bool:
    """Probe a tiny model, and return whether one could be built to show that the model does not read its labels."""
    with isolated():
        try:
            model = spec.tiny(checks.device)
        except TinyModelError as error:
            checks.outcomes |= dict.fromkeys({PACKING, CHUNKED_LOSS} & set(names), error.problem)
            return False
        if media:  # Its vocabulary is smaller.
            media = replace(media, inputs=media.inputs | {"labels": media.inputs["labels"].clamp(max=9)})
        require_causal(model, PRECISIONS["fp32"], checks.device, media)
        check_packing_and_loss(model, names, PRECISIONS["fp32"], checks, media)
    return True


def _capability(device: torch.device) -> float | None:
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return major + minor / 10
