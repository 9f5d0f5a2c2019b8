"""Training objectives. Each module here that defines a `Task` is the value of --task that has its name."""

from datetime import datetime
from pathlib import Path
from typing import Any

from loadmaster.config.errors import Log
from loadmaster.config.job import Job
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.data.columns import recognise
from loadmaster.data.preparation import PreparedData, tokenize_data
from loadmaster.models.vocabulary import token_rows


def prepare_data(
    data: str, job: Job, source: ModelSource, tokenizer: Any, folder: Path, log: Log, today: datetime | None = None
) -> PreparedData:
    """Tokenize the columns that the job's task reads into `folder`. `today` is the date that a chat template sees."""
    vocabulary = token_rows(source, job, guess=True).size
    return tokenize_data(data, job, source, tokenizer, vocabulary, recognise, folder, log, today)
