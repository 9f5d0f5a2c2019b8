"""What a script's expression is known to be, and operators on that. Constants and containers stand for themselves."""

import ast
import contextlib
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from loadmaster.diagnose.commands.flags import Setting


@dataclass(frozen=True)
class Name:
    """Something that is known only by its dotted name, such as `torch.bfloat16`."""

    dotted: str


UNKNOWN = Name("?")


class Rank(int):
    """A number or a device that is this process's own. The script is read as its second rank would run it."""


@dataclass(frozen=True, eq=False)
class ScriptCall:
    """A call that the script makes, and its result. Assignment to an attribute is a call of `setattr`."""

    name: str
    arguments: list[Any]
    keywords: dict[str, Any]
    line: int
    source: str
    certain: bool  # False under a condition that is not known.
    open_ended: bool = False  # It has `**keywords` that are not known.

    @property
    def last(self) -> str:
        return self.name.rpartition(".")[2]

    def given(self, place: int, keyword: str) -> Any:
        return self.keywords.get(keyword, self.arguments[place] if place < len(self.arguments) else None)


@dataclass(frozen=True, eq=False)
class Arguments:
    """The result of parsing the command line."""

    assigned: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Instance:
    """An instance of a class of the script's own."""

    assigned: dict[str, Any]
    methods: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """What the script would find when it runs."""

    environment: dict[str, Any]
    options: dict[str, Setting]  # Its own flags.
    argv: tuple[Any, ...]
    gpus: int | None
    capability: float | None


def is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or isinstance(value, str | int | float)


def from_text(text: str) -> Any:
    """Convert a flag's value as a parser of arguments would."""
    named = {"true": True, "false": False, "none": None}
    if text.lower() in named:
        return named[text.lower()]
    return int(text) if text.removeprefix("-").isdecimal() and len(text) < 18 else text


def dtype_of(value: Any) -> str | None:
    """Name a dtype: `bfloat16` for `torch.bfloat16`, "bfloat16" or "bf16"."""
    name = (value.dotted if isinstance(value, Name) else value if isinstance(value, str) else "").removeprefix("torch.")
    name = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}.get(
        name, name
    )
    return name if name in {"bfloat16", "float16", "float32", "uint8", "int8"} else None


_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}


def truth(value: Any) -> bool | None:
    return bool(value) if is_plain(value) or isinstance(value, dict) else None


def compared(left: Any, operation: ast.cmpop, right: Any) -> Any:
    built = isinstance(left, dict | Instance) or (isinstance(left, ScriptCall) and left.last[:1].isupper())
    if (is_plain(left) and is_plain(right)) or (built and right is None):
        with contextlib.suppress(TypeError):
            return _COMPARISONS[type(operation)](left, right)
    return UNKNOWN


def joined(parts: list[Any]) -> Any:
    if len(parts) in {1, 2} and isinstance(parts[-1], Rank) and parts[:-1] in ([], ["cuda:"]):
        return parts[-1]
    known = all(type(part) in {str, int} for part in parts)
    return "".join(map(str, parts))[:4096] if known else UNKNOWN
