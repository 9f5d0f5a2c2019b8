"""One worker's part of a run, assembled in order: join, load, tune, lay out, train."""

from dataclasses import replace
from pathlib import Path

from transformers import AutoTokenizer

from loadmaster.data.feed import Feed
from loadmaster.data.languages import use_languages
from loadmaster.data.store import Examples
from loadmaster.errors import RunError
from loadmaster.layouts import RUNNABLE
from loadmaster.models.precision import PRECISIONS
from loadmaster.placement.loading import load_for_training
from loadmaster.step.objective import Objective
from loadmaster.step.stepper import Stepper
from loadmaster.step.tuning import tune
from loadmaster.training.assignment import Assignment
from loadmaster.training.evaluation import Evaluator, Translator, generate_target_language
from loadmaster.training.events import Activity, Finished, Loaded, Notice, WorkerEvent, send
from loadmaster.training.group import gather, join
from loadmaster.training.loop import Loop
from loadmaster.training.meter import PeakMeter
from loadmaster.training.saving import save_model


def train_rank(folder: Path, rank: int) -> None:
    assignment = Assignment.read(folder)
    job, plan = assignment.job, assignment.plan

    def emit(event: WorkerEvent) -> None:
        if rank == 0:
            send(folder, event)

    def save(destination: Path) -> None:
        if rank == 0:  # Replicas are equal.
            emit(Activity("saving"))
            save_model(model, Path(assignment.tokenizer), destination)

    device = join(plan, rank, folder)
    model = load_for_training(
        assignment.model, job, PRECISIONS[plan.precision], device, lambda message: emit(Notice(message))
    )
    objective, batching = tune(
        model, plan, assignment.pad_id, device, assignment.steps, lambda message: emit(Notice(message))
    )
    if len(set(gather(batching))) > 1:
        raise RunError("the devices disagree on whether packed rows are exact.", "use cards of one kind.")
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    emit(Loaded(trainable_parameters=trainable, packed=objective.route.packed, chunked=objective.route.chunked))

    meter = PeakMeter(model, device)
    feed = Feed(Examples(assignment.train), batching, rank, [each.share for each in plan.devices])
    held_out = replace(feed, examples=Examples(assignment.held_out)) if assignment.held_out else None
    translator = _translator(assignment, objective, held_out) if batching.encoder_decoder else None
    evaluator = Evaluator(objective, held_out, translator, meter.tally) if held_out else None
    stepper = Stepper(objective, RUNNABLE[plan.layout](objective), job, assignment.steps, meter.tally)
    loop = Loop(assignment, feed, stepper, evaluator, save, emit)
    loop.run()
    emit(Finished(saved_step=loop.saved_step, peak_bytes=gather(meter.finish())))
    gather(None)  # No rank leaves while another still needs it.


def _translator(assignment: Assignment, objective: Objective, held_out: Feed | None) -> Translator | None:
    tokenizer = AutoTokenizer.from_pretrained(assignment.tokenizer, trust_remote_code=assignment.job.trust_remote_code)
    if assignment.languages:
        use_languages(tokenizer, assignment.languages)
        generate_target_language(objective.model, tokenizer)
    if held_out is None:
        return None
    assert assignment.job.max_length is not None
    most_tokens = held_out.examples.generation_limit(assignment.job.max_length)
    language = assignment.languages[1] if assignment.languages else assignment.target_lang
    return Translator(objective, tokenizer, most_tokens, language)
