"""Shell words of which a part may be unknown, such as the output of a command.

An unknown part is its own source text, moved into a private-use plane of Unicode. It then passes through assignment,
splitting and `bash -c` like any other text, and can be printed again as it was written.
"""

import itertools
import re
import shlex
from collections.abc import Iterable

_PLANE = 0xF0000
_UNKNOWN = re.compile(f"([{chr(_PLANE)}-{chr(_PLANE + 255)}]+)")


def unknown(source: str) -> str:
    return "".join(chr(_PLANE + byte) for byte in shown(source).encode(errors="replace"))


def is_known(word: str) -> bool:
    return not _UNKNOWN.search(word)


def is_wholly_unknown(word: str) -> bool:
    return bool(_UNKNOWN.fullmatch(word))


def shown(word: str) -> str:
    return _UNKNOWN.sub(lambda part: bytes(ord(each) - _PLANE for each in part[0]).decode(errors="replace"), word)


def whole_number(word: object) -> int | None:
    text = str(word).strip()
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else None


def quote(word: str) -> str:
    """Quote a word for the shell, but leave its unknown parts for the shell to expand."""
    parts = zip(_UNKNOWN.split(word), itertools.cycle((False, True)))
    return "".join(f'"{shown(part)}"' if hidden else shlex.quote(part) for part, hidden in parts if part) or "''"


def command_line(variables: dict[str, str], words: Iterable[str]) -> str:
    return " ".join([*(f"{name}={quote(value)}" for name, value in variables.items()), *map(quote, words)])
