"""What a run needs on the disk of `--out`, and what is free there."""

import os
import shutil
from pathlib import Path

from loadmaster.config.job import Job
from loadmaster.planner.cost.context import CostContext, Estimate

_SHORT_RUN_SECONDS = 15  # Even if it takes four times as long, it is over before its first checkpoint.


def room_for(out: str | os.PathLike[str], replaced_bytes: int = 0) -> int | None:
    """Measure the disk that `out` is on, or will be on once it exists. None if its file system does not say."""
    folder = Path(out).expanduser().absolute()
    usage = shutil.disk_usage(next(each for each in (folder, *folder.parents) if os.path.exists(each)))  # noqa: PTH110
    return usage.free + replaced_bytes if usage.total else None


def disk_use(context: CostContext, estimate: Estimate, job: Job, steps: int | None) -> dict[str, int]:
    """Count the bytes at the fullest moment, by what they are for. `steps` is None if only the data could tell."""
    if not context.loop.model.streams_weights:  # A stock loop saves what it likes.
        return {}
    structure = context.structure
    result = round(structure.result_bytes)
    checkpoint = round(structure.weights.trainable_bytes.sum() + structure.weights.state_bytes.sum())
    # The parts of a sharded or cast model meet in files, and the best model so far stays until a better one is whole.
    in_parts = structure.result_is_cast or not estimate.choice.parallel.holds_whole_model
    saving = result * (1 + in_parts + job.keep_best)
    if job.save_every:
        snapshots = result * (steps // job.save_every if steps else 1)
        return {"checkpoints": 2 * checkpoint, "result": saving, "snapshots": snapshots}
    if steps and steps * estimate.seconds < _SHORT_RUN_SECONDS:
        return {"result": saving}
    if job.keep_best:
        return {"checkpoints": 2 * checkpoint, "result": saving}
    # A checkpoint stays until the next has proved good. By the time of the result, only one is left.
    return {"checkpoints": max(2 * checkpoint - saving, checkpoint), "result": saving}
