"""One worker's part of a run, assembled in order: join, lay out, train."""

import signal
from pathlib import Path

import torch

from loadmaster.config.files import read_dataclass
from loadmaster.config.pretrained.hub import find_commit
from loadmaster.config.pretrained.source import open_source
from loadmaster.data.batching.feed import media_sample
from loadmaster.data.store import Examples
from loadmaster.kernels.registry import CHUNKED_LOSS
from loadmaster.launch.heartbeat import tick
from loadmaster.parallel.collectives import gather
from loadmaster.parallel.mesh import RankContext
from loadmaster.tasks import find_task
from loadmaster.training.checkpoints import Checkpoints
from loadmaster.training.evaluation import Evaluator
from loadmaster.training.events import Activity, Finished, Loaded, Notice, WorkerEvent, send
from loadmaster.training.loop import TrainingLoop
from loadmaster.training.meter import PeakMeter
from loadmaster.training.process_group import check_links, join
from loadmaster.training.results import name_base, put_in_place, staging_for
from loadmaster.training.saving import save_from
from loadmaster.training.setup import build_engine
from loadmaster.training.stepper import Stepper
from loadmaster.training.worker_config import WORKER_CONFIG, WorkerConfig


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

    def after_pass() -> None:
        meter.tally()
        tick()

    text_metrics = find_task(job).text_metrics(engine.model, job, config.tokenizer, config.summary)
    evaluator = (
        Evaluator(engine, engine.feed(Examples(config.held_out)), text_metrics, after_pass) if config.held_out else None
    )
    stepper = Stepper(engine, config.steps, after_pass)
    checkpoints = Checkpoints(Path(config.checkpoints), engine, stepper.update.optimizer)
    feed = engine.feed(Examples(config.train))
    saving = meter.transient()(save)
    loop = TrainingLoop(config, rank, feed, stepper, evaluator, checkpoints, meter, saving, emit)
    signal.signal(signal.SIGTERM, lambda *_: setattr(loop, "stop_asked", True))
    emit(
        Loaded(
            trainable_parameters=trainable,
            packed=engine.batching.packed,
            chunked=CHUNKED_LOSS in engine.objective.optimizations,
        )
    )
    if loop.run():
        peaks = gather(meter.finish())
        if plan.parallel.device_mapped:  # CPU workers are one process then, and each reports all of it.
            places = range(len(plan.devices))
            peaks = [torch.cuda.max_memory_allocated(place) if device.type == "cuda" else peaks[0] for place in places]
        emit(Finished(saved_step=loop.progress.saved_step, peak_bytes=peaks))
    gather(None)  # No rank leaves while another still needs it.
