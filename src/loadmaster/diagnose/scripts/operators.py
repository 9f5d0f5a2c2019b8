"""Python's operators, on values that may not be known."""

import ast
import contextlib
import operator
from collections.abc import Callable
from typing import Any

from loadmaster.diagnose.scripts.values import UNKNOWN, Call, Instance, Rank, is_plain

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
    built = isinstance(left, dict | Instance) or (isinstance(left, Call) and left.last[:1].isupper())
    if (is_plain(left) and is_plain(right)) or (built and right is None):
        with contextlib.suppress(TypeError):
            return _COMPARISONS[type(operation)](left, right)
    return UNKNOWN


def joined(parts: list[Any]) -> Any:
    if len(parts) in {1, 2} and isinstance(parts[-1], Rank) and parts[:-1] in ([], ["cuda:"]):
        return parts[-1]
    known = all(type(part) in {str, int} for part in parts)
    return "".join(map(str, parts))[:4096] if known else UNKNOWN
