"""`loadmaster selftest`."""

import json
import sys
from typing import Annotated

import typer

from loadmaster.config.imports import without_collecting
from loadmaster.hardware.selection import Hardware


def selftest(
    devices: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="Local GPUs as 0,2, or CPU workers as 2xcpu. Default: all usable GPUs."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Prove this machine and these libraries in about two minutes, with no network."""
    hardware = Hardware(devices=devices)  # type: ignore[arg-type]
    with without_collecting():
        from loadmaster.training.selftest.driver import run_selftest
        from loadmaster.training.selftest.results import row, summary

    table = sys.stderr if as_json else sys.stdout
    found = run_selftest(hardware, lambda result: print(row(result), file=table, flush=True))
    print(summary(found), file=table)
    if as_json:
        print(json.dumps(found.to_dict()))
    raise typer.Exit(0 if found.ok else 1)
