"""A run's model and data, read as an earlier run had them if it is resumed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from loadmaster.config.errors import Log
from loadmaster.config.job import Job
from loadmaster.config.pretrained.hub import Pinned, fetch_weights, pin
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.config.pretrained.tokenizer import read_tokenizer
from loadmaster.data.preparation import PreparedData
from loadmaster.models.vocabulary import untrained_tokens
from loadmaster.planner.request import open_job
from loadmaster.tasks import find_task, prepare_data
from loadmaster.training.resumption import Identity, Origin, differences, identify, identify_weights


@dataclass(frozen=True)
class Inputs:
    model: Pinned
    source: ModelSource
    job: Job  # With every default filled in.
    tokenizer: Any
    data: PreparedData
    origin: Origin  # Its identity lacks the weights, which are downloaded last.


class AnotherJobError(Exception):
    """Inputs that are not those of the earlier run. Its arguments are the differences."""


def read_inputs(name: str, data: str, given: Job, scratch: Path, log: Log, earlier: Origin | None) -> Inputs:
    """Read the model and the data, as the `earlier` run did if there is one. Raises as soon as they differ from its."""

    def compare(identify_part: Callable[[], Identity]) -> None:
        if earlier and (changes := earlier.differences(identify_part())):
            raise AnotherJobError(*changes)

    job = earlier.resuming(given, name) if earlier else given
    max_length = job.max_length
    date = earlier.date if earlier else datetime.now().isoformat()
    model = pin(name, job.revision)
    with model.named_in_errors():
        source, job = open_job(model.folder, replace(job, revision=model.commit))
        find_task(job).model_class(source, media=True)
        compare(lambda: identify(job))
        tokenizer = read_tokenizer(source, job)
        stored = prepare_data(data, job, source, tokenizer, scratch, log, datetime.fromisoformat(date))
    job = stored.job
    identity = identify(job, stored)
    compare(lambda: identity)
    compare(lambda: identify_weights(job, model))
    if earlier and earlier.version == 1:
        note = f"an earlier release began this run, so it goes on with --max-length {job.max_length} --line-by-line"
        note += " --truncate."
        if differences(earlier.identity, identity):
            note += " Its data is labelled slightly otherwise now, so only the count of examples could be compared."
        log(note)
    origin = Origin(
        identity=identity,
        date=date,
        model=name,
        revision=given.revision,
        commit=model.commit,
        max_length=max_length,
        implied=earlier.implied if earlier else {},
    )
    return Inputs(model, source, job, tokenizer, stored, origin)


def find_untrained_tokens(inputs: Inputs) -> tuple[str, ...]:
    """Find the tokens of the data that a new adapter could not learn without their rows.

    An empty --add-tokens turns this off. So does a run of the first format, whose checkpoints have no rows.
    """
    job, summary = inputs.job, inputs.data.summaries[0]
    if job.method == "full" or job.adapter or job.add_tokens == () or inputs.origin.implied:
        return ()
    weights = fetch_weights(inputs.model.name, inputs.model.commit)
    found = untrained_tokens(inputs.source, inputs.tokenizer, weights, summary.added_read, summary.added_written)
    return tuple(token for token in found if token not in (job.add_tokens or ()))
