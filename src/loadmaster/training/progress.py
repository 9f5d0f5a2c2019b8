"""A run on the terminal or in a notebook: each choice, then a bar. Without a screen or widgets, plain lines."""

import math
import os
import time
from datetime import timedelta
from importlib.util import find_spec
from types import TracebackType

from rich.progress import BarColumn, Progress, TextColumn

from loadmaster.report.findings_view import PlainConsole
from loadmaster.training import summaries
from loadmaster.training.events import Activity, Evaluation, Event, Finished, Loaded, Notice, Prepared, Replanned, Step

_PLAIN_LINE_SECONDS = 10


class _Console(PlainConsole):
    def on_broken_pipe(self) -> None:
        """Ctrl-C also ends a `tee`, and the run must live to save its checkpoint."""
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

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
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
                self.say(*summaries.choices(event))
                self._bar.update(self._task, description="loading")
                self._bar.start()  # Only now, since downloads draw bars of their own.
            case Replanned():
                self.say(f"note: {event.problem}", f"Going on with {event.change}.")
                self.say(*summaries.plan_lines(event.plan))
            case Activity():
                self._bar.update(self._task, description=event.name)
            case Loaded():
                self.say(summaries.route(event))
                self._bar.update(self._task, description="training", total=self._steps)
            case Step():
                self._advance(event)
            case Evaluation():
                self.say(summaries.evaluation(event))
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
