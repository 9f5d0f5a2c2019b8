"""Dataclass fields that are also flags and config keys.

A field's converter takes the text a user typed or the Python value, so the command line, a config file
and the API share one check and one message.
"""

import codecs
import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

from loadmaster.config.errors import InputError, excerpt, suggestion


@dataclasses.dataclass(frozen=True)
class Kind:
    """What an option accepts. `convert` raises ValueError, TypeError or LookupError on anything else."""

    metavar: str
    expected: str
    convert: Callable[[Any], Any]


def option(default: Any, kind: Kind, summary: str) -> Any:
    return dataclasses.field(default=default, metadata={"kind": kind, "summary": summary})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def convert(name: str, value: Any, kind: Kind) -> Any:
    try:
        return kind.convert(value)
    except (ValueError, TypeError, LookupError, OverflowError):
        raise InputError(f"{flag(name)} cannot be {excerpt(value)}.", f"give {kind.expected}.") from None


def convert_fields(options: Any) -> None:
    """Replace each field of a frozen dataclass with its checked value. None means the default."""
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        value = field.default if value is None else convert(field.name, value, field.metadata["kind"])
        object.__setattr__(options, field.name, value)


def sort_into(options: dict[str, Any], *groups: Any) -> list[Any]:
    """Build each dataclass from the options that are its fields."""
    names = [{field.name for field in dataclasses.fields(group)} for group in groups]
    known = sorted(set().union(*names))
    for name in options.keys() - set(known):
        raise InputError(
            f"there is no option {name!r}.{suggestion(name, known)}",
            f"use one of {', '.join(known)}, or a field of the Job.",
        )
    return [
        group(**{name: options[name] for name in own & options.keys()})
        for group, own in zip(groups, names, strict=True)
    ]


def whole(least: int, most: int = 10**9) -> Kind:
    def parse(value: Any) -> int:
        number = float(value)
        if isinstance(value, bool) or not number.is_integer() or not least <= number <= most:
            raise ValueError(value)
        return int(number)

    return Kind("N", f"a whole number from {least} to {most:,}", parse)


def real(expected: str, accepts: Callable[[float], bool]) -> Kind:
    def parse(value: Any) -> float:
        number = float(value)
        if isinstance(value, bool) or not math.isfinite(number) or not accepts(number):
            raise ValueError(value)
        return number

    return Kind("X", expected, parse)


def choice(*names: str) -> Kind:
    def parse(value: Any) -> str:
        return names[names.index(str(value).strip().lower().replace("_", "-"))]

    return Kind("|".join(names), f"one of {', '.join(names)}", parse)


def several(kind: Kind) -> Kind:
    def parse(value: Any) -> tuple[Any, ...]:
        items = [item.strip() for item in str(value).split(",")] if isinstance(value, str | int) else value
        return tuple(kind.convert(item) for item in items if item != "")

    return Kind("A,B", f"{kind.expected}, or several with commas between them", parse)


def either(first: Kind, second: Kind) -> Kind:
    def parse(value: Any) -> Any:
        try:
            return first.convert(value)
        except ValueError:
            return second.convert(value)

    return Kind(f"{first.metavar}|{second.metavar}", f"{first.expected}, or {second.expected}", parse)


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(value)
    return value


def _name(value: Any) -> str:
    if not _text(value)[0].isalpha():
        raise ValueError(value)
    return value


def _delimiter(value: Any) -> str:
    character = {"tab": "\t", "\\t": "\t"}.get(_text(value).lower(), value)
    if len(character) != 1 or character in '"\r\n':
        raise ValueError(value)
    return character


_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

TEXT = Kind("TEXT", "some text", _text)
WORD = Kind("TEXT", "some text", lambda value: _text(str(value) if isinstance(value, int) else value))
NAME = Kind("NAME", "a name", _name)
PATH = Kind("PATH", "a path", lambda value: _text(os.path.expanduser(value)))  # noqa: PTH111 (hub ids too)
SWITCH = Kind("", "true or false", lambda value: _TRUTHS[str(value).lower()])
_REDUCE_DTYPES = {"fp32": "fp32", "float32": "fp32", "bf16": "bf16", "bfloat16": "bf16"}
REDUCE_DTYPE = Kind("fp32|bf16", "fp32 or bf16", lambda value: _REDUCE_DTYPES[str(value).lower()])
DELIMITER = Kind("CHAR", "one character, or the word tab", _delimiter)
ENCODING = Kind(
    "NAME", "an encoding such as utf-16 or cp1252", lambda value: "a".encode(value) and codecs.lookup(value).name
)
POSITIVE = real("a number above 0", lambda number: number > 0)
NOT_NEGATIVE = real("a number that is 0 or more", lambda number: number >= 0)
PROBABILITY = real("a number that is 0 or more and below 1", lambda number: 0 <= number < 1)
SHARE_OR_COUNT = real(
    "a share below 1 or a whole count", lambda number: number >= 0 and (number < 1 or number.is_integer())
)
