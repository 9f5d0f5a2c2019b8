"""`loadmaster.plan`: from what a user gives to the request that the planner answers."""

import dataclasses
import os
import shlex
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from loadmaster.config.devices import Machine
from loadmaster.config.errors import Log, explaining_full_disk
from loadmaster.config.files import room_for
from loadmaster.config.job import Job
from loadmaster.config.options import PathLike, flag, sort_into
from loadmaster.config.plan import Loop, Overrides, Plan
from loadmaster.config.pretrained.hub import at_revision
from loadmaster.config.pretrained.source import ModelSource, open_source
from loadmaster.config.pretrained.tokenizer import NoTokenizerError, read_tokenizer, rough_tokenizer
from loadmaster.hardware.catalogue import with_measured_rates
from loadmaster.hardware.compatibility import torch_problem, usable_gpus
from loadmaster.hardware.overhead import ALLOCATOR_SETTINGS, expands_segments
from loadmaster.hardware.selection import Hardware, select_machine
from loadmaster.models.lora import resolve_lora
from loadmaster.models.quantization import check_stored_format
from loadmaster.planner.advice import plan_with_advice
from loadmaster.planner.planner import PlanRequest
from loadmaster.tasks import prepare_data


def find_machine(hardware: Hardware, log: Log) -> Machine:
    """Find the devices to plan for, with the rates that a selftest has measured of them."""
    machine = select_machine(hardware, lambda: usable_gpus(os.environ, log, named=bool(hardware.devices)), log)
    if machine.described:
        return machine
    fixed = bool(ALLOCATOR_SETTINGS & os.environ.keys()) and not expands_segments(os.environ)
    return replace(machine, devices=with_measured_rates(machine.devices), fixed_segments=fixed)


def open_job(model: str, job: Job) -> tuple[ModelSource, Job]:
    """Read the model's config, and give the job the defaults that follow from it. Its length waits for the data."""
    source = open_source(model, job.trust_remote_code)
    check_stored_format(source, job)
    return source, resolve_lora(job.with_defaults(), source)


def plan_job(
    model: str,
    data: str | None,
    job: Job,
    hardware: Hardware,
    overrides: Overrides,
    loop: Loop,
    out: str | os.PathLike[str],
) -> Plan:
    notes: list[str] = []
    machine = find_machine(hardware, notes.append)
    if problem := torch_problem([device for device in machine.devices if not device.node]):
        notes.append(f"{problem.problem} Before training, {problem.fix}")
    machine = machine if machine.described else replace(machine, disk_bytes=room_for(out))
    source, job = open_job(model, job)
    with tempfile.TemporaryDirectory(prefix="loadmaster-") as folder:
        if data is None:
            notes += filter(None, [source.past_its_context(job.max_length)])
            job, stored = job.with_defaults(max_length=source.default_max_length), None
        else:
            try:
                tokenizer = read_tokenizer(source, job)
            except NoTokenizerError:
                tokenizer = rough_tokenizer()
                notes.append("The model has no tokenizer here, so lengths are guessed at four characters a token.")
            stored = prepare_data(data, job, source, tokenizer, Path(folder), notes.append)
            job = stored.job
        request = PlanRequest(source=source, job=job, machine=machine, overrides=overrides, loop=loop, data=stored)
        plan = plan_with_advice(request)
    return replace(plan, notes=(*notes, *plan.notes))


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
    found = replace(found, model=os.fspath(model)) if job.revision else found
    return replace(found, command=_command(found, os.fspath(model), data, out, job, hardware, overrides, loop))


def _command(found: Plan, model: str, data: PathLike | None, out: PathLike, *groups: Any) -> str:
    """Write the command that trains as planned, or for a stock loop the one that writes its configs."""
    stock = found.loop.stock
    data_words = [os.fspath(data)] if data else [] if stock else ["DATA"]
    words = ["loadmaster", "plan" if stock else "train", model, *data_words]
    described = found.devices[0].is_gpu and found.devices[0].uuid is None
    for group in groups:
        for field in dataclasses.fields(group):
            value, name = getattr(group, field.name), flag(field.name)
            if value == field.default or (described and not stock and field.name in {"devices", "host_memory"}):
                continue
            if isinstance(value, bool):
                words.append(name if value else flag(f"no_{field.name}"))
            else:
                words += [name, ",".join(map(str, value)) if isinstance(value, tuple) else str(value)]
    words += ["--emit", "configs"] if stock else [] if out == "out" else ["--out", os.fspath(out)]
    return shlex.join(words)
