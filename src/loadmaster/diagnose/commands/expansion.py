"""What the shell would make of a word, as far as that follows from the text and the environment."""

import ast
import fnmatch
import operator
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from tree_sitter import Node

from loadmaster.diagnose.commands.words import is_known, is_wholly_unknown, unknown, whole_number

_MAX_WORD = 2**16  # A variable that doubles in a loop must not fill the memory.
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}
_COUNTS_GPUS = r"nvidia-smi (-L|--list-gpus|--query-gpu=\S+ --format=csv,noheader\S*) ?\| ?(wc -l|grep -c \S+)"
_COUNTS_FIELDS = (
    r"""echo "?\$\{?(\w+)\}?"? ?\| ?(tr ['"]?,['"]? .{3,5} ?\| ?wc -[lw]|awk -F ?['"]?,['"]? .\{ ?print NF ?\}.)"""
)
_SPLIT = "\0"  # Stands between the words that one piece of source becomes.


@dataclass
class Scope:
    values: dict[str, list[str]]  # A plain variable is an array of one.
    exported: set[str]
    folder: Path
    gpus: int | None = None  # What `nvidia-smi -L | wc -l` would print.
    assigned: set[str] = field(default_factory=set)  # By the text, and not inherited.
    arguments: list[str] = field(default_factory=lambda: ["bash"])  # From $0.

    def copy(self) -> "Scope":
        return replace(self, values=dict(self.values), exported=set(self.exported), assigned=set(self.assigned))

    def set(self, name: str, value: str, export: bool = False) -> None:
        self.values[name] = [value]
        self.assigned.add(name)
        if export:
            self.exported.add(name)

    def environment(self) -> dict[str, str]:
        return {name: self.values[name][0] for name in sorted(self.exported) if self.values.get(name)}


def source(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def words_of(node: Node, scope: Scope) -> list[str]:
    text = _expand(node, scope, splits=True)[:_MAX_WORD]
    if node.type in {"string", "raw_string"} and "@" not in source(node):
        return [text]
    return [word for word in text.split(_SPLIT) if word]


def value_of(node: Node | None, scope: Scope) -> str:
    """Expand a word as on the right of an assignment, where nothing is split."""
    return _expand(node, scope, splits=False).replace(_SPLIT, " ")[:_MAX_WORD] if node else ""


def _expand(node: Node, scope: Scope, splits: bool) -> str:
    text = source(node)
    match node.type:
        case "raw_string" | "ansi_c_string":
            return text.removeprefix("$")[1:-1]
        case "string":
            return "".join(_interpolated(node, scope, margin=1))
        case "heredoc_body":
            return "".join(_interpolated(node, scope, margin=0))
        case "concatenation" | "command_name":
            return "".join(_expand(child, scope, splits) for child in node.children)
        case "brace_expression":
            first, last = (whole_number(source(each)) or 0 for each in node.named_children)
            return _SPLIT.join(map(str, range(first, last + 1)[:1024]))
        case "simple_expansion" | "expansion":
            value = _variable(node, scope)
        case "arithmetic_expansion":
            value = _arithmetic(_with_outputs(node, scope).strip("$[]"), scope) or unknown(text)
        case "command_substitution":
            value = _output(node, scope) or unknown(text)
        case _:
            home = scope.values.get("HOME", ["~"])[0]
            return re.sub(r"\\(.)", r"\1", home + text[1:] if text.startswith("~/") else text)
    return re.sub(r"\s+", _SPLIT, value) if splits else value


def _interpolated(node: Node, scope: Scope, margin: int) -> Iterator[str]:
    raw, at = node.text or b"", margin

    def literal(end: int) -> str:
        return re.sub(r'\\([$`"\\])', r"\1", raw[at:end].decode(errors="replace"))

    for child in node.named_children:
        if not child.type.endswith("_content"):
            # The grammar counts the spaces before an expansion as part of it.
            start = child.end_byte - len((child.text or b"").lstrip())
            yield literal(start - node.start_byte)
            yield _expand(child, scope, splits=False)
            at = child.end_byte - node.start_byte
    yield literal(len(raw) - margin)


def _variable(node: Node, scope: Scope) -> str:
    text = source(node).strip()
    found = re.fullmatch(r"\$\{?(#?)(\w+|[@*#])(?:\[([^\]]*)\])?(:?[-=+?]|//?|%%?|##?)?(.*?)\}?", text, re.DOTALL)
    if not found:
        return unknown(text)
    counted, name, index, operation, operand = found.groups()
    values = _values(name, index, scope)
    value = None if values is None else (" " if "*" in (name, index) else _SPLIT).join(values)
    if counted:
        return unknown(text) if not value or not is_known(value) else str(len(values or ()) if index else len(value))
    if operation and operation[-1] in "-=+":
        absent = value is None or (operation[0] == ":" and not value)
        parts = [child for child in node.named_children if child.start_byte >= node.end_byte - 1 - len(operand)]
        other = "".join(value_of(part, scope) for part in parts) if re.search(r"""[$"'`]""", operand) else operand
        if absent and operation[-1] == "=":
            scope.set(name, other)
        return ("" if absent else other) if operation[-1] == "+" else other if absent else value or ""
    if value is None or is_wholly_unknown(value):
        return unknown(text)
    if operation and operation[-1] != "?":
        return _edited(value, operation, operand) if is_known(value) and "$" not in operand else unknown(text)
    return unknown(text) if operand and not operation else value


def _values(name: str, index: str | None, scope: Scope) -> list[str] | None:
    if name in {"@", "*", "#"}:
        return [str(len(scope.arguments) - 1)] if name == "#" else scope.arguments[1:]
    if (place := whole_number(name)) is not None:
        return scope.arguments[place : place + 1] or None
    values = {"PWD": [str(scope.folder)], "BASH_SOURCE": scope.arguments[:1]}.get(name) or scope.values.get(name)
    if values is None or index in {"@", "*"}:
        return values
    place = whole_number(_arithmetic(index or "0", scope))
    return None if place is None else values[place : place + 1] or None


def _edited(value: str, operation: str, operand: str) -> str:
    """Apply `${name//old/new}`, `${name%suffix}` and their kin."""
    if operation[0] == "/":
        old, _, new = operand.partition("/")
        if re.fullmatch(r"\[[^\\\[\]]+\]", old):
            return "".join(new if fnmatch.fnmatchcase(each, old) else each for each in value)
        return value.replace(old, new, -1 if operation == "//" else 1)
    lengths = range(min(len(value), 1024) + 1)
    for length in reversed(lengths) if len(operation) == 2 else lengths:
        cut = length if operation[0] == "#" else len(value) - length
        dropped, kept = (value[:cut], value[cut:]) if operation[0] == "#" else (value[cut:], value[:cut])
        if fnmatch.fnmatchcase(dropped, operand):
            return kept
    return value


def _with_outputs(node: Node, scope: Scope) -> str:
    if node.type in {"command_substitution", "expansion"}:
        return value_of(node, scope)
    return " ".join(_with_outputs(child, scope) for child in node.children) if node.children else source(node)


def _arithmetic(expression: str, scope: Scope) -> str | None:
    def evaluate(tree: ast.expr) -> int:
        match tree:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return int(scope.values[name][0])
            case ast.BinOp(left, operation, right):
                return _ARITHMETIC[type(operation)](evaluate(left), evaluate(right))
        raise ValueError

    try:
        return str(evaluate(ast.parse(re.sub(r"[${}]", "", expression).strip(), mode="eval").body))
    except (SyntaxError, ValueError, LookupError, ZeroDivisionError):
        return None


def _output(node: Node, scope: Scope) -> str | None:
    """Predict the output of the few commands with which launch scripts count GPUs and find their folder."""
    text = " ".join(source(node).strip().removeprefix("$(")[:-1].lstrip("`").split())
    if re.fullmatch(_COUNTS_GPUS, text):
        return str(scope.gpus) if scope.gpus else None
    if found := re.fullmatch(_COUNTS_FIELDS, text):
        value = scope.values.get(found[1], [""])[0]
        return str(len(value.split(","))) if value and is_known(value) else None
    commands = [
        each for child in node.named_children for each in (child.named_children if child.type == "list" else [child])
    ]
    if any(command.type != "command" for command in commands):
        return None
    match [word for command in commands for child in command.named_children for word in words_of(child, scope)]:
        case ["pwd"]:
            return str(scope.folder)
        case ["cd", folder, "pwd"] | ["realpath", folder] | ["readlink", "-f", folder] if is_known(folder):
            return os.path.normpath(scope.folder / folder)
        case ["dirname", path] if is_known(path):
            return str(Path(path).parent)
        case ["expr", *terms]:
            return _arithmetic(" ".join(terms), scope)
        case ["echo", *terms] if len(commands) == 1:
            return " ".join(terms)
    return None
