"""Flags made from the fields of option dataclasses, and the config file that takes the same names."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from loadmaster.config.errors import InputError, excerpt
from loadmaster.config.files import LimitError, parse_yaml
from loadmaster.config.job import Job
from loadmaster.config.options import SWITCH, convert, flag, suggest_option

MAX_CONFIG_BYTES = 2**20
_NULLS = ("~", "null", "Null", "NULL")

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a folder.")]
ConfigFile = Annotated[Path | None, typer.Option(metavar="FILE", help="YAML with the same names. Flags override it.")]


def with_flags[Command: Callable[..., None]](*groups: Any) -> Callable[[Command], Command]:
    """Give a command that takes `**flags` one flag for each field. A flag that is not given is None."""

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        added = [_parameter(field, group.__name__) for group in groups for field in dataclasses.fields(group)]
        command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        command.__annotations__ |= {parameter.name: parameter.annotation for parameter in added}
        return command

    return decorate


def _parameter(field: dataclasses.Field[Any], panel: str) -> inspect.Parameter:
    kind, summary = field.metadata["kind"], field.metadata["summary"]
    name = flag(field.name)
    annotation: Any
    if kind is SWITCH:
        names = f"{name}/{flag('no_' + field.name)}" if field.default is not False else name
        annotation = Annotated[bool | None, typer.Option(names, help=summary, rich_help_panel=panel)]
    else:
        metavar = kind.metavar
        if "|" in metavar:  # A long list of choices would squeeze the help's columns.
            metavar, summary = "VALUE", f"{metavar.replace('|', ', ')}. {summary}"
        summary += f" Default: {field.default}." if field.default not in {None, ()} else ""
        annotation = Annotated[str | None, typer.Option(name, help=summary, metavar=metavar, rich_help_panel=panel)]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def settings_of(flags: dict[str, Any], config: Path | None, ignored: tuple[str, ...] = ()) -> dict[str, Any]:
    """Merge what was given, with flags over the file. The file may hold `ignored` names, for another command."""
    settings = read_config(config, [*flags, *ignored]) if config else {}
    settings |= {name: value for name, value in flags.items() if value is not None}
    return {name: value for name, value in settings.items() if value is not None and name not in ignored}


def split_job(settings: dict[str, Any]) -> tuple[Job, dict[str, Any]]:
    names = {field.name for field in dataclasses.fields(Job)}
    job = Job(**{name: value for name, value in settings.items() if name in names})
    return job, {name: value for name, value in settings.items() if name not in names}


def _entries(path: Path) -> list[tuple[str, Any]]:
    """Read the entries from the syntax tree, which keeps a repeated key and tells `null` from `"null"`."""
    import yaml

    example = "write one setting a line, such as `lr: 2e-5`."
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise InputError(f"--config {path} is larger than the limit of {MAX_CONFIG_BYTES:,} bytes.", example)
        document, tree = parse_yaml(content)
    except LimitError as reason:
        raise InputError(f"--config {path} {reason}.", example) from None
    except OSError as error:
        raise InputError(f"--config {path} cannot be read: {error.strerror}.", "check the path.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}", example) from None
    if document and not isinstance(document, dict):
        raise InputError(f"{path} should hold names with values; found {excerpt(document)}.", example)
    return [
        (key.value, None if node.value == "" or (node.value in _NULLS and not node.style) else document[key.value])
        for key, node in (tree.value if document else ())
    ]


def read_config(path: Path, names: Iterable[str]) -> dict[str, Any]:
    """Read the settings as text for the fields to convert, so `2e-5` is a number and the language `no` not false."""
    known = list(names)
    settings = {}
    for key, value in _entries(path):
        name = "_".join(key.lower().replace("-", " ").split())
        if name == "no_shuffle":
            name, value = "shuffle", value and not convert(name, value, SWITCH)
        if name not in known:
            raise InputError(
                f"{path}: there is no setting {key!r}.{suggest_option(name, known)}",
                "use the names of the command's flags; --help lists them.",
            )
        if name in settings:
            raise InputError(f"{path} sets {name} twice.", "keep one of the two lines.")
        settings[name] = value
    return settings
