"""`loadmaster train` and `loadmaster plan`, which take the same job."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from loadmaster.cli.flags import ConfigFile, Model, settings_of, split_job, with_flags
from loadmaster.cli.reports import ReportFile
from loadmaster.config.errors import InputError, visible
from loadmaster.config.imports import without_collecting
from loadmaster.config.job import Job
from loadmaster.config.options import PATH, convert
from loadmaster.config.plan import Loop, Overrides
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


@with_flags(Hardware, Job, Overrides, Loop)
def plan(
    model: Model,
    data: Annotated[str | None, typer.Argument(metavar="DATA", help="Plan with this data's real lengths.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write it as a page.")] = None,
    emit: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the configs for your own script. Implies --stock.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where the run would go, for its disk. Default: out.")
    ] = None,
    config: ConfigFile = None,
    **flags: Any,
) -> None:
    """Predict each device's peak memory, and choose the fastest layout that fits."""
    job, options = split_job(settings_of(flags | {"out": out}, config, ignored=("plan",)))
    options["out"] = convert("out", options.get("out", "out"), PATH)

    with without_collecting():
        from loadmaster.planner import request
        from loadmaster.report.plan_table import show
    from loadmaster.integration.emit import check_folder, write_configs
    from loadmaster.report import page

    page_file = ReportFile("--html", html, page.is_our_page) if html else None
    if page_file:
        page_file.check()
    if emit:
        check_folder(emit, on_deepspeed=options.get("engine") == "deepspeed")
        options["stock"] = True
    found = request.plan(model, job, data=data, **options)
    written = []
    try:
        if emit and found.fits:
            written += write_configs(found, emit)
    except OSError as error:
        raise InputError(
            f"{error.filename or emit} cannot be written: {error.strerror}.", "give another path."
        ) from None
    if page_file:
        page_file.write(page.render_plan(found))
        written.append(page_file.path)
    if as_json:
        print(json.dumps(found.to_dict()))
    else:
        show(found)
    for path in written:
        print(visible(f"wrote {path}"), file=sys.stderr if as_json else sys.stdout)
    if emit and not found.fits:
        print(
            visible(f"nothing fits, so nothing was written to {emit}; anything there is of an earlier plan"),
            file=sys.stderr,
        )
    raise typer.Exit(0 if found.fits else 1)
