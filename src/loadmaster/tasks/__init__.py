"""Training objectives. A module here that has a `TASK` is the value of --task of the same name."""

import pkgutil
from datetime import datetime
from importlib import import_module
from pathlib import Path
from typing import Any

from loadmaster.config.errors import InputError, Log, excerpt, suggestion
from loadmaster.config.job import Job
from loadmaster.config.precision import Precision
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.data.preparation import PreparedData, tokenize_data
from loadmaster.models.builder import ModelSpec
from loadmaster.models.vocabulary import token_rows
from loadmaster.tasks.task import Task


def find_task(job: Job) -> Task:
    modules = {each.name.replace("_", "-"): f"{__name__}.{each.name}" for each in pkgutil.iter_modules(__path__)}
    name = job.task.lower().replace("_", "-")
    if not (task := name in modules and getattr(import_module(modules[name]), "TASK", None)):
        tasks = [each for each, module in modules.items() if hasattr(import_module(module), "TASK")]
        raise InputError(
            f"--task cannot be {excerpt(job.task)}.{suggestion(name, tasks)}", f"give one of {', '.join(tasks)}."
        )
    return task


def prepare_data(
    data: str, job: Job, source: ModelSource, tokenizer: Any, folder: Path, log: Log, today: datetime | None = None
) -> PreparedData:
    """Tokenize the columns that the job's task reads into `folder`. `today` is the date that a chat template sees."""
    vocabulary = token_rows(source, job, guess=True).size
    return tokenize_data(data, job, source, tokenizer, vocabulary, find_task(job).columns, folder, log, today)


def model_spec(source: ModelSource, job: Job, precision: Precision, media: bool) -> ModelSpec:
    """Describe the job's model, as the class that its task trains. With `media`, it has its image or audio towers."""
    return ModelSpec(source, find_task(job).model_class(source, media), job, precision)
