"""The `loadmaster` command. A subcommand imports its machinery only when it runs."""

import atexit
import gc
import io
import json
import sys
from typing import Annotated

import typer

from loadmaster.cli.check import check
from loadmaster.cli.explain import explain
from loadmaster.cli.launch import launch
from loadmaster.cli.plan import plan
from loadmaster.cli.rehearse import SETTINGS, rehearse
from loadmaster.cli.train import train
from loadmaster.errors import LoadmasterError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(train)
app.command()(plan)
app.command(context_settings=SETTINGS)(rehearse)
app.command(context_settings=SETTINGS)(launch)
app.command(context_settings={"ignore_unknown_options": True})(check)
app.command()(explain)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"loadmaster {version('loadmaster')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Fine-tune Hugging Face models on every device you have, with the result of one."""


def main() -> None:
    if sys.argv[1:2] in (["check"], ["explain"]):
        # Most of their time goes to imports, during which collecting finds nothing. Nor does it at exit.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the locale cannot spell must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="loadmaster")
    except LoadmasterError as error:
        print(f"error: {error}", file=sys.stderr)
        if error.status == 1 and "--json" in sys.argv:  # Status 1 always comes with a JSON value.
            print(json.dumps({"error": error.problem, "fix": error.fix}))
        sys.exit(error.status)
