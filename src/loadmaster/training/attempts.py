"""Running the workers from the latest checkpoint, and again if what failed can be got round."""

import itertools
from dataclasses import replace
from pathlib import Path

from loadmaster.launching.failures import BrokenLinkError, OutOfMemoryError, StoppedError
from loadmaster.planning.planner import Question
from loadmaster.training.assignment import Assignment
from loadmaster.training.events import Inbox, Listener, Notice, Prepared, Replanned
from loadmaster.training.nodes import Alone
from loadmaster.training.output import LOGS, Output
from loadmaster.training.planning import smaller_plan
from loadmaster.training.resumption import Progress, checkpoints_in
from loadmaster.training.run import Recorder, Run

_MOST_ATTEMPTS = 5
_THROUGH_THE_HOST = {"NCCL_P2P_DISABLE": "1"}


def train_to_the_end(
    assignment: Assignment, prepared: Prepared, question: Question, output: Output, nodes: Alone, listen: Listener
) -> Run:
    environment: dict[str, str] = {}
    for attempt in itertools.count(1):
        try:
            assignment = replace(assignment, plan=prepared.plan, store=nodes.store(output.scratch, attempt))
            return _attempt(assignment, prepared, output, nodes, environment, listen)
        except OutOfMemoryError as error:
            plan = smaller_plan(question, prepared.plan) if attempt < _MOST_ATTEMPTS else None
            if plan is None:
                raise
            listen(Replanned(error.problem, plan))
            prepared = replace(prepared, plan=plan)
        except BrokenLinkError as error:
            if environment or prepared.plan.layout == "split":
                raise
            listen(Notice(f"{error.problem} Trying again through host memory (NCCL_P2P_DISABLE=1), which is slower."))
            environment = _THROUGH_THE_HOST
    raise AssertionError


def _attempt(
    assignment: Assignment,
    prepared: Prepared,
    output: Output,
    nodes: Alone,
    environment: dict[str, str],
    listen: Listener,
) -> Run:
    progress = Progress()
    if found := checkpoints_in(Path(assignment.checkpoints)):
        assignment, progress = replace(assignment, resume=str(found[-1])), Progress.read(found[-1])
        listen(Notice(f"resuming after step {progress.step} of {assignment.steps}."))
    for report in output.scratch.glob("failure-*.json"):
        report.unlink()
    assignment.write(output.scratch)
    recorder, inbox = Recorder(prepared, progress.history), Inbox(output.scratch)

    def relay() -> None:
        for event in inbox.take():
            recorder(event)
            listen(event)

    try:
        nodes.work(output.scratch, output.live / LOGS, environment, relay)
        relay()
        if recorder.finished is None:  # The scheduler signalled the workers alone.
            raise StoppedError("training was stopped by SIGTERM.", "run the same command again.")
    except (StoppedError, KeyboardInterrupt):
        relay()
        if recorder.finished is None:  # Else it was done by then.
            if found := checkpoints_in(Path(assignment.checkpoints)):
                listen(Notice(f"the same command will go on from {found[-1]}."))
            raise
    return recorder.run(output.folder)
