"""The functions that `import loadmaster` offers."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from loadmaster.config.errors import explaining_full_disk
from loadmaster.config.findings import Finding
from loadmaster.config.job import Job
from loadmaster.config.options import sort_into
from loadmaster.config.plan import Loop, Overrides, Plan, read_plan
from loadmaster.config.pretrained.hub import at_revision
from loadmaster.hardware.selection import Hardware
from loadmaster.integration import adapters, mending
from loadmaster.integration.loading import choose_map, load_model, mend_model
from loadmaster.planner.request import plan_job
from loadmaster.rehearsal.cuda.gpus import VirtualGpus
from loadmaster.rehearsal.cuda.machine import virtual_machine
from loadmaster.rehearsal.driver import run_rehearsal, virtual_machine_of
from loadmaster.rehearsal.patching import Patches
from loadmaster.rehearsal.results import Rehearsal
from loadmaster.report.plan_table import print_plan
from loadmaster.training import summaries
from loadmaster.training.driver import run_training
from loadmaster.training.events import Event
from loadmaster.training.progress import ProgressView
from loadmaster.training.replay import replay
from loadmaster.training.run import Run
from loadmaster.training.trackers import Trackers

PathLike = str | os.PathLike[str]


def plan(
    model: PathLike, job: Job | None = None, *, data: PathLike | None = None, out: PathLike = "out", **options: Any
) -> Plan:
    """Predict each device's peak memory and choose the fastest layout that fits, from the model's config alone.

    `options` are the other flags of `loadmaster plan`, such as `devices="2xA6000"`, `layout="split"` or
    `stock=True`. `out` is where the run would be written, whose disk must have room. If nothing fits, the plan's `fits`
    is false and its `advice` says what would.
    """
    hardware, overrides, loop = sort_into(options, Hardware, Overrides, Loop)
    job = job or Job()
    with explaining_full_disk(), at_revision(os.fspath(model), job.revision) as name:
        found = plan_job(name, None if data is None else os.fspath(data), job, hardware, overrides, loop, out)
    return replace(found, model=os.fspath(model)) if job.revision else found


def show(plan: Plan) -> None:
    """Print a plan as the command does."""
    print_plan(plan)


def train(
    model: PathLike,
    data: PathLike,
    job: Job | None = None,
    *,
    out: PathLike = "out",
    plan: Plan | PathLike | None = None,
    **options: Any,
) -> Run:
    """Fine-tune `model`, a hub id or a folder, on `data`, and save the result in `out`.

    `options` are the devices and the overrides, such as `devices="0,2"` or `recompute="all"`; `plan` pins everything.
    Workers are processes of their own, so this works from a notebook and needs no `__main__` guard.
    Raises `InputError` for what cannot be used as given, and `RunError` if training fails.
    """
    job = job or Job()
    hardware, overrides = sort_into(options, Hardware, Overrides)
    saved = plan if plan is None or isinstance(plan, Plan) else read_plan(Path(plan))
    if saved:
        hardware, overrides = replay(saved, hardware, overrides)
    with ProgressView() as view, Trackers(job.report_to) as trackers:

        def listen(event: Event) -> None:
            trackers(event)
            view(event)

        run = run_training(os.fspath(model), os.fspath(data), job, hardware, overrides, out, listen, saved)
        view.say(summaries.result(run))
    return run


def load(model: PathLike, job: Job | None = None, *, chunked_loss: bool = False, **options: Any) -> Any:
    """Load the base model as `from_pretrained` does, placed for training in the way that this process was started.

    `job`, `micro_batch` and `recompute` say what the script will do, so that there is room for it. `devices`
    and `reserve` choose among the GPUs. With `chunked_loss`, training builds no full logits unless they are
    read. Other `options` are those of `from_pretrained`, `device_map` among them. Before any weights are
    downloaded, it raises `InputError` for one that cannot be honoured, and `LoadmasterError` if the job will not fit.
    """
    return load_model(os.fspath(model), job, chunked_loss, options)


def device_map(model: PathLike, job: Job | None = None, **options: Any) -> dict[str, Any] | None:
    """Choose the map alone, for a script's own `from_pretrained`. It is None under FSDP and ZeRO-3, which take none.

    `options` are those of `load`, and `devices` may also describe a machine. `mend` makes the cuts safe.
    """
    return choose_map(os.fspath(model), job, options)


def load_adapter(
    model: Any, adapter: PathLike, adapter_name: str | None = None, *, is_trainable: bool | None = None
) -> Any:
    """A PeftModel with `adapter`, a folder or a hub id, each tensor on the device of the layer that owns it.

    With no `adapter_name` it becomes the active adapter. It is trainable if it is active, unless told otherwise.
    Raises `InputError`, and leaves the model as it was, if the adapter is empty or its keys do not match.
    """
    return adapters.load_adapter(model, os.fspath(adapter), adapter_name, is_trainable)


def check_placement(model: Any) -> list[Finding]:
    """What would go wrong in training a model that lies where a hand-written or automatic map put it."""
    return mending.check_placement(model)


def mend(model: Any) -> Any:
    """Make cut blocks whole and every cut safe, in place. All else stays on the GPU that it was given."""
    return mend_model(model)


def rehearse(
    script: PathLike,
    arguments: Sequence[str] = (),
    *,
    compute: bool = False,
    processes: int | None = None,
    steps: int | None = None,
    module: bool = False,
    **options: Any,
) -> Rehearsal:
    """Run an unmodified script on virtual GPUs, in processes of its own.

    With `module`, `script` is a module's name, as `python -m` takes it. `options` are `devices`, `reserve` and
    `host_memory`.
    """
    (hardware,) = sort_into(options, Hardware)
    words = list(map(str, arguments))
    with explaining_full_disk():
        return run_rehearsal(os.fspath(script), words, hardware, compute, processes, steps, module)


@contextlib.contextmanager
def virtual_gpus(devices: str, *, compute: bool = True) -> Iterator[VirtualGpus]:
    """Virtual GPUs in this process, as the pytest fixture gives them. Files and the network are not guarded."""
    from loadmaster.rehearsal.weights import use_shape_only_weights

    cards = virtual_machine_of(Hardware(devices=(devices,))).devices
    with virtual_machine(cards, shape_only=not compute) as gpus, Patches() as patches:
        if not compute:
            use_shape_only_weights(patches, gpus)
        yield gpus
