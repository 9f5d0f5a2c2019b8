"""Running the workers from the latest checkpoint, and again if what failed can be got round."""

import collections
import itertools
import os
from dataclasses import replace
from pathlib import Path

from loadmaster.config.files import write_dataclass
from loadmaster.launch.environment import find_workaround
from loadmaster.launch.failures import (
    AllocatorError,
    BrokenLinkError,
    Fp16OverflowError,
    OutOfMemoryError,
    PlanMismatchError,
    SnapshotError,
    StoppedError,
)
from loadmaster.launch.heartbeat import Watchdog
from loadmaster.planner.planner import PlanRequest
from loadmaster.training.events import (
    WORKER_CONFIG,
    Activity,
    EventReader,
    Listener,
    Loaded,
    Notice,
    Prepared,
    Replanned,
    Step,
    WorkerConfig,
    as_notices,
)
from loadmaster.training.nodes import SingleNode
from loadmaster.training.output import Output
from loadmaster.training.planning import plan_without, same_job_plan, smaller_plan, wider_plan
from loadmaster.training.resumption import checkpoints_in, latest_checkpoint
from loadmaster.training.run import MetricsRecorder, Run

_MAX_SMALLER_PLANS = 4
_RECENT_STEPS = 8


def train_to_the_end(
    config: WorkerConfig, prepared: Prepared, request: PlanRequest, output: Output, nodes: SingleNode, listen: Listener
) -> Run:
    environment: dict[str, str] = {}
    smaller_plans = 0
    for attempt in itertools.count(1):
        plan = prepared.plan
        try:
            config = replace(config, plan=prepared.plan, store=nodes.store(output.scratch, attempt))
            return _attempt(config, prepared, output, nodes, environment, listen)
        except OutOfMemoryError as error:
            smaller_plans += 1
            if smaller_plans > _MAX_SMALLER_PLANS or (smaller := smaller_plan(request, plan)) is None:
                raise
            plan = smaller
            listen(Replanned(error.problem, "a smaller plan, and the same arithmetic", plan))
        except Fp16OverflowError as error:
            plan = wider_plan(request, prepared.plan, error.problem)
            listen(Replanned(error.problem, f"{plan.precision} in place of fp16, from that step", plan))
        except PlanMismatchError as error:
            request, plan = plan_without(request, plan, error)
            listen(Replanned(error.problem, "a plan that does without, to the same result", plan))
        except SnapshotError as error:
            listen(Notice(f"{error.problem} Going on without snapshots."))
            config = replace(config, snapshots=None)
        except (BrokenLinkError, AllocatorError) as error:
            workaround = find_workaround(error, {**os.environ, **environment})
            if workaround is None or (isinstance(error, BrokenLinkError) and plan.parallel.device_mapped):
                raise
            listen(Notice(f"{error.problem} Trying again {workaround.text}."))
            environment |= workaround.variables
            if isinstance(error, AllocatorError):
                request = replace(request, machine=replace(request.machine, fixed_segments=True))
                plan = same_job_plan(request, plan)
        prepared = replace(prepared, plan=replace(plan, model=prepared.model))
    raise AssertionError


def _attempt(
    config: WorkerConfig,
    prepared: Prepared,
    output: Output,
    nodes: SingleNode,
    environment: dict[str, str],
    listen: Listener,
) -> Run:
    log = as_notices(listen)
    checkpoint, progress = latest_checkpoint(Path(config.checkpoints), config.job.overwrite, log)
    if checkpoint:
        config = replace(config, resume=str(checkpoint))
        log(f"resuming after step {progress.step} of {config.steps}.")
    for report in output.scratch.glob("failure-*.json"):
        report.unlink()
    write_dataclass(output.scratch / WORKER_CONFIG, config)
    recorder, events = MetricsRecorder(prepared, output.live, progress.history), EventReader(output.scratch)
    plan = prepared.plan
    watchdog = Watchdog(output.scratch, plan.devices[: plan.processes], log)
    recent_seconds, on_disk = collections.deque[float](maxlen=_RECENT_STEPS), True

    def forward_events() -> None:
        nonlocal on_disk
        for event in events.read_new():
            recorder(event)
            listen(event)
            if isinstance(event, Loaded | Step | Activity):
                on_disk = event.on_disk if isinstance(event, Activity) else False
            if isinstance(event, Step):
                recent_seconds.append(event.seconds)

    def poll() -> None:
        forward_events()
        watchdog.poll(max([plan.step_seconds, *recent_seconds]), on_disk)

    try:
        with output.logging() as logs:
            nodes.work(output.scratch, logs, environment, poll)
        forward_events()
        if recorder.finished is None:  # The scheduler signalled the workers alone.
            raise StoppedError("training was stopped by SIGTERM.", "run the same command again.")
    except (StoppedError, KeyboardInterrupt):
        forward_events()
        if recorder.finished is None:  # Else it was done by then.
            if found := checkpoints_in(Path(config.checkpoints)):
                log(f"the same command will go on from {found[-1]}.")
            raise
    return recorder.run(output.folder)
