"""A run on the terminal or in a notebook: each choice, then a bar. Without a screen or widgets, plain lines."""

import math
import os
import time
from datetime import timedelta
from importlib.util import find_spec

from rich.progress import BarColumn, Progress, TextColumn

from loadmaster.config.job import Job
from loadmaster.config.plan import Plan
from loadmaster.data.summary import DataSummary
from loadmaster.report import wording
from loadmaster.report.findings import PlainConsole
from loadmaster.report.wording import count
from loadmaster.training.events import Activity, Evaluation, Event, Finished, Loaded, Notice, Prepared, Replanned, Step
from loadmaster.training.run import Run

_PLAIN_LINE_SECONDS = 10


class _Console(PlainConsole):
    def on_broken_pipe(self) -> None:
        """Go quiet, since Ctrl-C also ends a `tee` and the run must live to save its checkpoint."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


class ProgressView:
    def __init__(self) -> None:
        self._console = _Console(soft_wrap=True)
        self._animated = bool(find_spec("ipywidgets")) if self._console.is_jupyter else self._console.is_terminal
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=None),
            TextColumn("{task.fields[figures]}"),
            console=self._console,
            transient=True,
            disable=not self._animated,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("starting", total=None, figures="")
        self._steps, self._timed_steps, self._tokens, self._seconds = 0, 0, 0, 0.0
        self._printed_at = -math.inf

    def __enter__(self) -> "ProgressView":
        return self

    def __exit__(self, *_: object) -> None:
        if self._animated:
            self._bar.stop()

    def say(self, *lines: str) -> None:
        try:
            self._console.print("\n".join(lines))
        except OSError:  # The terminal has closed, or the log's disk is full.
            self._console.on_broken_pipe()

    def __call__(self, event: Event) -> None:
        match event:
            case Notice():
                self.say(f"note: {event.message}")
            case Prepared():
                self._steps = event.steps
                self.say(*choices(event))
                self._bar.update(self._task, description="loading")
                self._bar.start()  # Only now, since downloads draw bars of their own.
            case Replanned():
                self.say(f"note: {event.problem}", f"Going on with {event.change}.", *plan_lines(event.plan))
            case Activity():
                self._bar.update(self._task, description=event.name)
            case Loaded():
                self.say(route(event))
                self._bar.update(self._task, description="training", total=self._steps)
            case Step():
                self._advance(event)
            case Evaluation():
                self.say(evaluation(event))
            case Finished():
                self._bar.update(self._task, visible=False)

    def _advance(self, step: Step) -> None:
        self._tokens += step.tokens
        self._seconds += step.seconds
        self._timed_steps += 1
        left = timedelta(seconds=round(self._seconds / self._timed_steps * (self._steps - step.step)))
        place = f"step {step.step}/{self._steps}"
        figures = f"loss {step.loss:.4f}  {self._tokens / self._seconds:,.0f} tokens/s  {left} left"
        self._bar.update(self._task, description=place, completed=step.step, figures=figures)
        due = not self._animated and time.monotonic() - self._printed_at >= _PLAIN_LINE_SECONDS
        if due or step.step == self._steps:
            self._printed_at = time.monotonic()
            self.say(f"{place}  {figures}")


def choices(prepared: Prepared) -> list[str]:
    job = prepared.job
    held_out = f", {prepared.held_out_examples:,} held out" if prepared.held_out_examples else ""
    return [
        f"model  {prepared.model}, {_method(job)}",
        *(line for summary in prepared.data for line in data_lines(summary, job)),
        f"job    {count(prepared.steps, 'step')} of {job.batch_size} over {count(prepared.examples, 'example')}"
        f"{held_out}; {job.optimizer}, lr {job.lr:g} {job.schedule}, weight decay {job.weight_decay:g}, "
        f"max grad norm {job.max_grad_norm:g}",
        *plan_lines(prepared.plan),
    ]


def route(loaded: Loaded) -> str:
    rows = "sequence packing" if loaded.packed else "batches grouped by length"
    logits = "logits for labelled tokens only" if loaded.chunked else "the model's own loss"
    return f"step   {rows}, {logits}; {loaded.trainable_parameters:,} trainable parameters"


def evaluation(scores: Evaluation) -> str:
    when = f"after step {scores.step}" if scores.step else "before training"
    generation = f", BLEU {scores.bleu:.2f}, chrF {scores.chrf:.2f}" if scores.bleu is not None else ""
    generation += f", WER {scores.wer:.2f}%" if scores.wer is not None else ""
    generation += "".join(f", {name} {score:.4g}" for name, score in scores.other.items())
    return f"held-out loss {scores.loss:.4f}{generation} {when}"


def result(run: Run) -> str:
    peak_bytes = max(device.peak_bytes for device in run.devices)
    best = f" (the best, from step {run.saved_step})" if run.job.keep_best else ""
    if run.evaluations and min(each.loss for each in run.evaluations[1:]) >= run.evaluations[0].loss:
        best += ", but no step lowered the held-out loss"
    return (
        f"saved to {run.out}{best}: {run.tokens:,} tokens in {run.train_seconds:,.1f} s, "
        f"{run.tokens_per_second:,.0f} tokens/s, peak {wording.size(peak_bytes)} a device"
    )


def _method(job: Job) -> str:
    if job.method == "full":
        return "all weights"
    targets = ", ".join(job.lora_targets or ["every linear layer"])
    start = f"continuing {job.adapter}" if job.adapter else f"on {targets}"
    return f"{job.method} of rank {job.lora_rank}, alpha {job.lora_alpha:g}, {start}"


def data_lines(summary: DataSummary, job: Job) -> list[str]:
    languages = " as {} -> {}".format(*summary.languages) if summary.languages else ""
    media = f" ({summary.with_media:,} with images or clips)" if summary.with_media else ""
    lost = f", which loses {count(summary.lost, 'labelled token')}" if summary.lost else ""
    empty = f"; {summary.empty:,} left out for an empty cell" if summary.empty else ""
    return [
        f"data   {summary.name}: {count(summary.examples, 'example')}{media}, {'; '.join(summary.formats)}{languages}",
        f"       {summary.cut:,} cut at --max-length {job.max_length}{lost}; "
        f"{summary.unlabelled:,} left out with no labelled token{empty}",
    ]


def plan_lines(plan: Plan) -> list[str]:
    gpus = f" (GPU {','.join(str(device.index) for device in plan.devices)})" if plan.devices[0].is_gpu else ""
    lines = [
        f"plan   {plan.name} on {wording.machine(plan)}{gpus}, {plan.precision}, "
        f"up to {plan.micro_batch_tokens:,} tokens a micro-batch, gradient checkpointing: {wording.recomputed(plan)}"
    ]
    if (fullest := wording.fullest(plan)).peak_total_bytes:
        memory = f"{wording.size(fullest.peak_total_bytes)} of {wording.size(fullest.free_bytes)}"
        host = f"{wording.size(plan.host_bytes)} of host RAM"
        lines.append(f"       estimated: {memory} on the fullest device, {host}, {wording.speed(plan)}")
    return lines
