"""`loadmaster plan`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from loadmaster.cli.flags import ConfigFile, Model, settings_of, split_job, with_flags, write_file
from loadmaster.errors import InputError
from loadmaster.hardware.selection import Hardware
from loadmaster.imports import without_collecting
from loadmaster.job import Job
from loadmaster.options import PATH, convert
from loadmaster.plans import Loop, Pins


@with_flags(Hardware, Job, Pins, Loop)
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
        from loadmaster import api
    from loadmaster.report import emission, page

    options |= {"stock": True} if emit else {}
    found = api.plan(model, job, data=data, **options)
    written = []
    try:
        if emit and found.fits:
            written += emission.emit(found, emit)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be written: {error.strerror}.", "give another path.") from None
    if html:
        write_file(html, page.render_plan(found))
        written.append(html)
    if as_json:
        print(json.dumps(found.to_dict()))
    else:
        api.show(found)
    for path in written:
        print(f"wrote {path}", file=sys.stderr if as_json else sys.stdout)
    if emit and not found.fits:
        print(f"nothing fits, so nothing was written to {emit}; anything there is of an earlier plan", file=sys.stderr)
    raise typer.Exit(0 if found.fits else 1)
