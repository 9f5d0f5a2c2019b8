"""`loadmaster train`."""

from typing import Annotated, Any

import typer

from loadmaster.cli.flags import ConfigFile, Model, settings_of, split_job, with_flags
from loadmaster.config.imports import without_collecting
from loadmaster.config.job import Job
from loadmaster.config.options import PATH, convert
from loadmaster.config.plan import Overrides
from loadmaster.hardware.selection import Hardware


@with_flags(Hardware, Job, Overrides)
def train(
    model: Model,
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, a folder or a hub data set.")],
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Where the result goes. Default: out.")] = None,
    plan: Annotated[str | None, typer.Option(metavar="FILE", help="Replay a saved plan.")] = None,
    config: ConfigFile = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Check the data, show the first examples as the model sees them, and stop."),
    ] = False,
    **flags: Any,
) -> None:
    """Fine-tune MODEL on DATA."""
    job, options = split_job(settings_of(flags | {"out": out, "plan": plan}, config))
    options |= {name: convert(name, options[name], PATH) for name in ("out", "plan") if name in options}

    if dry_run:
        from loadmaster.config.pretrained.hub import at_revision
        from loadmaster.training.dry_run import print_examples

        with at_revision(model, job.revision) as name:
            print_examples(name, data, job)
        return

    with without_collecting():
        from loadmaster.training import driver

    driver.train(model, data, job, **options)
