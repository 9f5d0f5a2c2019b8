"""`loadmaster check` and `loadmaster explain`."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from loadmaster.config.errors import InputError

Json = Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")]


def check(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="COMMAND", help="A launch command in quotes, a shell script, or - for standard input."),
    ] = None,
    devices: Annotated[
        str | None, typer.Option(metavar="LIST", help="The whole machine, as 8xA100-80GB. Default: this one.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Find the faults of a launch without running it, or those of this machine."""
    from loadmaster.diagnose import checking
    from loadmaster.diagnose.files import MAX_FILE_BYTES

    text = None
    if command == ["-"]:
        text = sys.stdin.buffer.read(MAX_FILE_BYTES + 1).decode(errors="replace")
    elif command:
        text = command[0] if len(command) == 1 else _as_typed(command)
    found = checking.check(text, devices=devices)
    if as_json:
        print(json.dumps(found.to_dict()))
    else:
        from loadmaster.report.findings import print_check

        print_check(found)
    raise typer.Exit(0 if found.ok else 1)


def _as_typed(words: list[str]) -> str:
    """Join a command that was given without quotes. In `NAME=value`, quotes around the name would end its meaning."""
    parts = (word.partition("=") for word in words)
    return " ".join(shlex.quote(name) + equals + (value and shlex.quote(value)) for name, equals, value in parts)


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
        from loadmaster.report.findings import print_explanation

        print_explanation(found)
    raise typer.Exit(0 if found.ok else 1)
