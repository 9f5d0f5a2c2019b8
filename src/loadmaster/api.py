"""The functions that `import loadmaster` offers."""

import os

from loadmaster.job import Job
from loadmaster.plans import Pins
from loadmaster.report import summaries
from loadmaster.report.progress import ProgressView
from loadmaster.report.trackers import Trackers
from loadmaster.training.conductor import conduct
from loadmaster.training.events import Event
from loadmaster.training.run import Run


def train(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str],
    job: Job | None = None,
    *,
    out: str | os.PathLike[str] = "out",
    devices: str | None = None,
    layout: str | None = None,
    micro_batch: int | None = None,
    recompute: str | int | None = None,
) -> Run:
    """Fine-tune `model`, a hub id or a folder, on `data`, and save the result in `out`.

    Workers are processes of their own, so this works from a notebook and needs no `__main__` guard.
    Raises `InputError` for what cannot be used as given, and `RunError` if training fails.
    """
    job = job or Job()
    pins = Pins(layout=layout, micro_batch=micro_batch, recompute=recompute)
    with ProgressView() as view, Trackers(job.report_to) as trackers:

        def listen(event: Event) -> None:
            trackers(event)
            view(event)

        run = conduct(os.fspath(model), os.fspath(data), job, pins, devices, out, listen)
        view.say(summaries.result(run))
    return run
