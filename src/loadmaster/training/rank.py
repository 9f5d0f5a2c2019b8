"""One worker's part of a run, assembled in order: join, lay out, train."""

import signal
from pathlib import Path

import torch
from transformers import AutoTokenizer

from loadmaster.config.errors import RunError
from loadmaster.config.pretrained.hub import find_commit
from loadmaster.data.batching.feed import Feed, media_sample
from loadmaster.data.languages import use_languages
from loadmaster.data.media.transcripts import generate_as_transcribed
from loadmaster.data.store import Examples
from loadmaster.launch.heartbeat import tick
from loadmaster.parallel.collectives import gather
from loadmaster.parallel.engine import Engine, RankContext
from loadmaster.planner.cost import LAYOUTS
from loadmaster.training.checkpoints import Checkpoints
from loadmaster.training.evaluation import Evaluator, Translator, generate_target_language
from loadmaster.training.events import Activity, Finished, Loaded, Notice, WorkerEvent, send
from loadmaster.training.loop import TrainingLoop
from loadmaster.training.meter import PeakMeter
from loadmaster.training.process_group import check_links, join
from loadmaster.training.results import name_base, put_in_place, staging_for
from loadmaster.training.saving import save_from
from loadmaster.training.stepper import Stepper
from loadmaster.training.worker_config import WorkerConfig


def train_rank(folder: Path, rank: int) -> None:
    worker_config = WorkerConfig.read(folder)
    job, plan = worker_config.job, worker_config.plan

    def emit(event: WorkerEvent) -> None:
        tick()
        if rank == 0:
            send(folder, event)

    def log(message: str) -> None:
        emit(Notice(message))

    def save(destination: Path) -> None:
        emit(Activity("saving", on_disk=True))
        save_from(engine, Path(worker_config.tokenizer), staging_for(destination), folder)
        if rank == 0:
            if job.method != "full":
                name_base(staging_for(destination), model.name, model.commit)
            put_in_place(destination)

    model = find_commit(worker_config.model, job.revision)
    device = join(plan, rank, worker_config.store)
    check_links(plan, rank, device)
    context = RankContext(
        model=model.folder,
        job=job,
        plan=plan,
        pad_id=worker_config.pad_id,
        rank=rank,
        device=device,
        log=log,
        steps=worker_config.steps,
        media=media_sample(worker_config.train),
    )
    engine = LAYOUTS[plan.layout].apply(context)
    if len(set(gather(engine.batching))) > 1:
        raise RunError("the devices disagree on whether packed rows are exact.", "use GPUs of one kind.")
    sizes = {name: engine.placed(name, weight.detach()).numel() for name, weight in engine.parameters.items()}
    trainable = sum({name: count for each in gather(sizes) for name, count in each.items()}.values())
    route = engine.objective.route

    meter = PeakMeter(engine.held_bytes(), device)

    def after_pass() -> None:
        meter.tally()
        tick()

    held_out = engine.feed(Examples(worker_config.held_out)) if worker_config.held_out else None
    translator = _translator(worker_config, engine, held_out) if engine.batching.encoder_decoder else None
    evaluator = Evaluator(engine, held_out, translator, after_pass) if held_out else None
    stepper = Stepper(engine.objective, engine, job, worker_config.steps, after_pass)
    checkpoints = Checkpoints(Path(worker_config.checkpoints), engine, stepper.update.optimizer)
    feed = engine.feed(Examples(worker_config.train))
    saving = meter.transient()(save)
    loop = TrainingLoop(
        worker_config, rank, feed, stepper, evaluator, checkpoints, meter, saving, emit, engine.holds_whole_model
    )
    signal.signal(signal.SIGTERM, lambda *_: setattr(loop, "stop_asked", True))
    emit(Loaded(trainable_parameters=trainable, packed=route.packed, chunked=route.chunked))
    if loop.run():
        peaks = gather(meter.finish())
        if plan.layout == "split":  # CPU workers are one process then, and each reports all of it.
            places = range(len(plan.devices))
            peaks = [torch.cuda.max_memory_allocated(place) if device.type == "cuda" else peaks[0] for place in places]
        emit(Finished(saved_step=loop.progress.saved_step, peak_bytes=peaks))
    gather(None)  # No rank leaves while another still needs it.


def _translator(worker_config: WorkerConfig, engine: Engine, held_out: Feed | None) -> Translator | None:
    tokenizer = AutoTokenizer.from_pretrained(
        worker_config.tokenizer, trust_remote_code=worker_config.job.trust_remote_code
    )
    generate_as_transcribed(engine.model.generation_config, tokenizer)
    if worker_config.languages:
        use_languages(tokenizer, worker_config.languages)
        generate_target_language(engine.model, tokenizer)
    if held_out is None:
        return None
    assert worker_config.job.max_length is not None
    max_tokens = held_out.examples.generation_limit(worker_config.job.max_length)
    language = worker_config.languages[1] if worker_config.languages else worker_config.target_lang
    return Translator(engine, tokenizer, max_tokens, language)
