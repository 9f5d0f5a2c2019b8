"""Where a run's time goes outside its steps, on two CPU workers: starting, evaluating, saving and resuming.

    python benchmarks/phases.py gsm8k.jsonl pairs.csv    # pairs in two columns, separated by semicolons

Each run is stopped by SIGTERM after its first step, and started again. Run it on an otherwise idle machine.
"""

import collections
import contextlib
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from loadmaster import Job, RunError
from loadmaster.config.plan import Overrides
from loadmaster.hardware.selection import Hardware
from loadmaster.training.driver import run_training
from loadmaster.training.events import Activity, Loaded, Prepared, Step

CHAT, TRANSLATOR = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
PHASES = ("reading and planning", "starting workers", "evaluating", "saving a checkpoint", "resuming", "saving")


def timed(model, data, job, layout, out, stop):
    """Seconds by phase. Each lasts until the next event."""
    marks = [(time.perf_counter(), "reading and planning")]

    def listen(event):
        after = {Prepared: "starting workers", Loaded: "resuming", Step: "stepping"}.get(type(event), "stepping")
        if isinstance(event, Activity):
            after = event.name if event.name in PHASES else marks[-1][1]
        elif type(event).__name__ == "Notice":
            return
        marks.append((time.perf_counter(), after))
        if isinstance(event, Step):  # What came before it, but for the step itself.
            marks.insert(-1, (max(marks[-1][0] - event.seconds, marks[-2][0]), "stepping"))
            if stop and event.step == 1:
                os.kill(os.getpid(), signal.SIGTERM)

    with contextlib.suppress(*[RunError] * stop):
        run_training(model, str(data), job, Hardware(devices=("2xcpu",)), Overrides(layout=layout), out, listen)
    seconds = collections.Counter()
    for (start, phase), (end, _) in zip(marks, [*marks[1:], (time.perf_counter(), "")], strict=True):
        seconds[phase] += end - start
    return seconds


def main():
    chats, pairs = map(Path, sys.argv[1:])
    rows = {
        "SmolLM2-135M LoRA, ddp, 16 held out": (CHAT, chats, {"eval_split": 16}, "ddp"),
        "SmolLM2-135M QLoRA, pipeline, 16 held out": (CHAT, chats, {"method": "qlora", "eval_split": 16}, "pipeline"),
        "SmolLM2-135M full, zero3": (CHAT, chats, {"method": "full"}, "zero3"),
        "t5-small full, ddp, 32 held out and translated": (
            TRANSLATOR,
            pairs,
            {"method": "full", "eval_split": 32},
            "ddp",
        ),
    }
    print("| Seconds |", " | ".join(phase.capitalize() for phase in PHASES), "|\n|---|" + "--:|" * len(PHASES))
    for name, (model, data, settings, layout) in rows.items():
        job = Job(steps=3, batch_size=2, **settings)
        with tempfile.TemporaryDirectory() as out:
            first, second = (timed(model, data, job, layout, out, stop) for stop in (True, False))
        figures = {phase: first[phase] for phase in PHASES} | {
            phase: second[phase] for phase in ("evaluating", "resuming", "saving")
        }
        print(f"| {name} |", " | ".join(f"{figures[phase]:.1f}" for phase in PHASES), "|", flush=True)


if __name__ == "__main__":
    main()
