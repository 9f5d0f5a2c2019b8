"""`loadmaster explain`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from loadmaster.cli.check import Json
from loadmaster.config.errors import InputError


def explain(
    log: Annotated[
        Path, typer.Argument(metavar="LOG", help="A log, a traceback or nvidia-smi's output.", readable=False)
    ] = Path("-"),
    as_json: Json = False,
) -> None:
    """Name the cause of a failed run, and its fix. With no LOG, read standard input."""
    from loadmaster.diagnose import explaining

    if log != Path("-"):
        found = explaining.explain(log)
    elif sys.stdin is None:
        raise InputError("there is no standard input to read.", "give the log's file.")
    else:
        if sys.stdin.isatty():
            print("Paste the log, then press Ctrl-D.", file=sys.stderr)
        found = explaining.explain_log(sys.stdin.buffer)
    if as_json:
        print(json.dumps(found.to_dict()))
    else:
        from loadmaster.report.diagnosis_view import print_explanation

        print_explanation(found)
    raise typer.Exit(0 if found.ok else 1)
