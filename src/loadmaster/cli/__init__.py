"""The `loadmaster` command. A subcommand imports its machinery only when it runs."""

import atexit
import gc
import io
import json
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from loadmaster.config.errors import InputError, LoadmasterError, excerpt, explaining_full_disk
from loadmaster.config.options import flag, suggest_option

_RUNS_A_SCRIPT = {"allow_interspersed_args": False}  # What follows the script's name is its own.
# Each is the function of that name: its module, and how its arguments are parsed.
_COMMANDS = {
    "train": ("train", {}),
    "plan": ("train", {}),
    "rehearse": ("rehearse", _RUNS_A_SCRIPT),
    "launch": ("launch", _RUNS_A_SCRIPT),
    "check": ("diagnose", {"ignore_unknown_options": True}),
    "explain": ("diagnose", {}),
    "selftest": ("selftest", {}),
}


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse as ever, but answer an unknown flag with ours."""
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # typer does not export the class for an unknown option.
            if type(error).__name__ != "NoSuchOption":
                raise
            given = vars(error)["option_name"]
        flags = (
            each for param in self.params for each in (*param.opts, *param.secondary_opts) if each.startswith("--")
        )
        name, *known = (each.lstrip("-").lower().replace("-", "_") for each in (given, *flags))
        raise InputError(
            f"`loadmaster {self.name}` has no option {excerpt(given)}.{suggest_option(name, known, flag)}",
            f"see `loadmaster {self.name} --help`.",
        )


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"loadmaster {version('loadmaster')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Fine-tune Hugging Face models on every device you have, with the result of one."""


def _app(asked: str) -> typer.Typer:
    """Build the app, with only the `asked` command if it is one. The list does without rich, a slow import."""
    known = asked in _COMMANDS
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode="rich" if known else None)
    app.callback()(_root)
    for name in [asked] if known else _COMMANDS:
        module, settings = _COMMANDS[name]
        app.command(cls=_Command, context_settings=settings)(getattr(import_module(f"loadmaster.cli.{module}"), name))
    return app


def main() -> None:
    asked = "".join(sys.argv[1:2])
    if asked in {"check", "explain", "--help"}:
        # Most of their time goes to imports, during which collecting finds nothing. Nor does it at exit.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the locale cannot spell must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with explaining_full_disk():
            _app(asked)(prog_name="loadmaster")
    except LoadmasterError as error:
        print(f"error: {error}", file=sys.stderr)
        if error.status == 1 and "--json" in sys.argv:  # Status 1 always comes with a JSON value.
            print(json.dumps({"error": error.problem, "fix": error.fix}))
        sys.exit(error.status)
