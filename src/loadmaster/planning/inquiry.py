"""From what a user gives to the question that the planner answers."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from loadmaster.data.preparation import prepare_data
from loadmaster.errors import InputError
from loadmaster.hardware.devices import Device, Machine
from loadmaster.hardware.discovery import visible_gpus
from loadmaster.hardware.selection import Hardware, select_machine
from loadmaster.job import Job
from loadmaster.models.lora import resolve_lora
from loadmaster.models.source import ModelSource, open_source
from loadmaster.models.tokenizer import read_tokenizer, rough_tokenizer
from loadmaster.planning.advice import plan_with_advice
from loadmaster.planning.disk import room_for
from loadmaster.planning.planner import Question
from loadmaster.plans import Loop, Pins, Plan

Tell = Callable[[str], None]


def find_machine(hardware: Hardware, tell: Tell) -> Machine:
    def usable_gpus() -> list[Device]:
        gpus = visible_gpus(os.environ)
        if gpus and not torch.backends.cuda.is_built():
            tell(f"torch {torch.__version__} was built without CUDA, so it cannot use this machine's GPUs.")
            return []
        return gpus

    return select_machine(hardware, usable_gpus, tell)


def open_job(model: str, job: Job) -> tuple[ModelSource, Job]:
    """The model's config, and the job with the defaults that follow from it."""
    source = open_source(model, job.trust_remote_code)
    return source, resolve_lora(job.with_defaults(max_length=source.default_max_length), source)


def inquire(
    model: str, data: str | None, job: Job, hardware: Hardware, pins: Pins, loop: Loop, out: str | os.PathLike[str]
) -> Plan:
    notes: list[str] = []
    machine = find_machine(hardware, notes.append)
    machine = machine if machine.described else replace(machine, disk_bytes=room_for(out))
    source, job = open_job(model, job)
    question = Question(source=source, job=job, machine=machine, pins=pins, loop=loop)
    with tempfile.TemporaryDirectory(prefix="loadmaster-") as folder:
        if data is not None:
            try:
                tokenizer = read_tokenizer(source, job.adapter)
            except InputError:
                tokenizer = rough_tokenizer()
                notes.append("The model has no tokenizer here, so lengths are guessed at four characters a token.")
            question = replace(question, data=prepare_data(data, job, source, tokenizer, Path(folder), notes.append))
        plan = plan_with_advice(question)
    return replace(plan, notes=(*notes, *plan.notes))
