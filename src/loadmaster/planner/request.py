"""From what a user gives to the question that the planner answers."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

from loadmaster.config.devices import Machine
from loadmaster.config.errors import Log
from loadmaster.config.job import Job
from loadmaster.config.plan import Loop, Overrides, Plan
from loadmaster.config.pretrained.source import ModelSource, open_source
from loadmaster.config.pretrained.tokenizer import NoTokenizerError, read_tokenizer, rough_tokenizer
from loadmaster.hardware.compatibility import torch_problem, usable_gpus
from loadmaster.hardware.measured import with_measured_rates
from loadmaster.hardware.overhead import ALLOCATOR_SETTINGS, expands_segments
from loadmaster.hardware.selection import Hardware, select_machine
from loadmaster.models.lora import resolve_lora
from loadmaster.models.quantization import check_stored_format
from loadmaster.planner.advice import plan_with_advice
from loadmaster.planner.disk import room_for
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
    """The model's config, and the job with the defaults that follow from it. Its length waits for the data."""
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
