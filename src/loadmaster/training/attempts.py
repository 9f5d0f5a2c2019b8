"""Running the workers from the latest checkpoint, and again if what failed can be got round."""

import collections
import itertools
import os
from dataclasses import replace
from pathlib import Path

from loadmaster.launch.environment import way_round
from loadmaster.launch.failures import (
    AllocatorError,
    BrokenLinkError,
    Fp16OverflowError,
    OutOfMemoryError,
    SnapshotError,
    StoppedError,
)
from loadmaster.launch.heartbeat import Watchdog
from loadmaster.planner.planner import Question
from loadmaster.training.worker_config import Assignment
from loadmaster.training.events import Activity, Inbox, Listener, Loaded, Notice, Prepared, Replanned, Step, as_notices
from loadmaster.training.nodes import Alone
from loadmaster.training.output import Output
from loadmaster.training.planning import same_job_plan, smaller_plan, wider_plan
from loadmaster.training.resumption import checkpoints_in, latest_checkpoint
from loadmaster.training.run import Recorder, Run

_MAX_SMALLER_PLANS = 4
_RECENT_STEPS = 8


def train_to_the_end(
    assignment: Assignment, prepared: Prepared, question: Question, output: Output, nodes: Alone, listen: Listener
) -> Run:
    environment: dict[str, str] = {}
    smaller_plans = 0
    for attempt in itertools.count(1):
        plan = prepared.plan
        try:
            assignment = replace(assignment, plan=prepared.plan, store=nodes.store(output.scratch, attempt))
            return _attempt(assignment, prepared, output, nodes, environment, listen)
        except OutOfMemoryError as error:
            smaller_plans += 1
            if smaller_plans > _MAX_SMALLER_PLANS or (smaller := smaller_plan(question, plan)) is None:
                raise
            plan = smaller
            listen(Replanned(error.problem, "a smaller plan, and the same arithmetic", plan))
        except Fp16OverflowError as error:
            plan = wider_plan(question, prepared.plan, error.problem)
            listen(Replanned(error.problem, f"{plan.precision} in place of fp16, from that step", plan))
        except SnapshotError as error:
            listen(Notice(f"{error.problem} Going on without snapshots."))
            assignment = replace(assignment, snapshots=None)
        except (BrokenLinkError, AllocatorError) as error:
            way = way_round(error, {**os.environ, **environment})
            if way is None or (isinstance(error, BrokenLinkError) and plan.layout == "split"):
                raise
            listen(Notice(f"{error.problem} Trying again {way.text}."))
            environment |= way.variables
            if isinstance(error, AllocatorError):
                question = replace(question, machine=replace(question.machine, fixed_segments=True))
                plan = same_job_plan(question, plan)
        prepared = replace(prepared, plan=replace(plan, model=prepared.model))
    raise AssertionError


def _attempt(
    assignment: Assignment,
    prepared: Prepared,
    output: Output,
    nodes: Alone,
    environment: dict[str, str],
    listen: Listener,
) -> Run:
    tell = as_notices(listen)
    checkpoint, progress = latest_checkpoint(Path(assignment.checkpoints), assignment.job.overwrite, tell)
    if checkpoint:
        assignment = replace(assignment, resume=str(checkpoint))
        tell(f"resuming after step {progress.step} of {assignment.steps}.")
    for report in output.scratch.glob("failure-*.json"):
        report.unlink()
    assignment.write(output.scratch)
    recorder, inbox = Recorder(prepared, output.live, progress.history), Inbox(output.scratch)
    plan = prepared.plan
    watchdog = Watchdog(output.scratch, plan.devices[: plan.processes], tell)
    recent_seconds, on_disk = collections.deque[float](maxlen=_RECENT_STEPS), True

    def relay() -> None:
        nonlocal on_disk
        for event in inbox.take():
            recorder(event)
            listen(event)
            if isinstance(event, Loaded | Step | Activity):
                on_disk = event.on_disk if isinstance(event, Activity) else False
            if isinstance(event, Step):
                recent_seconds.append(event.seconds)

    def poll() -> None:
        relay()
        watchdog.poll(max([plan.step_seconds, *recent_seconds]), on_disk)

    try:
        with output.logging() as logs:
            nodes.work(output.scratch, logs, environment, poll)
        relay()
        if recorder.finished is None:  # The scheduler signalled the workers alone.
            raise StoppedError("training was stopped by SIGTERM.", "run the same command again.")
    except (StoppedError, KeyboardInterrupt):
        relay()
        if recorder.finished is None:  # Else it was done by then.
            if found := checkpoints_in(Path(assignment.checkpoints)):
                tell(f"the same command will go on from {found[-1]}.")
            raise
    return recorder.run(output.folder)
