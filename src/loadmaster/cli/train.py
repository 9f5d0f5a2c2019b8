"""`loadmaster train`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from loadmaster.cli.flags import fields_of, read_config, with_flags
from loadmaster.job import Job
from loadmaster.options import PATH, TEXT, convert, several
from loadmaster.plans import Pins


@with_flags(Job, Pins)
def train(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a folder.")],
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, a folder or a hub data set.")],
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Where the result goes. Default: out.")] = None,
    devices: Annotated[
        str | None,
        typer.Option(
            metavar="LIST",
            help="GPUs as 0,2 or CPU workers as 2xcpu. Default: all usable GPUs, else the CPU.",
        ),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="YAML with the same names. Flags override it.")
    ] = None,
    **flags: Any,
) -> None:
    """Fine-tune MODEL on DATA."""
    flags |= {"out": out, "devices": devices}
    settings = read_config(config, flags) if config else {}
    settings |= {name: value for name, value in flags.items() if value is not None}
    job, pins = Job(**fields_of(Job, settings)), Pins(**fields_of(Pins, settings))
    folder = convert("out", settings.get("out") or "out", PATH)
    if (listed := settings.get("devices")) is not None:
        devices = ",".join(convert("devices", listed, several(TEXT)))

    from loadmaster import api

    api.train(model, data, job, out=folder, devices=devices, **vars(pins))
