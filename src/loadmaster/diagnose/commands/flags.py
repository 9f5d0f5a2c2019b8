"""A program's flags, with `--flag=value` and `--flag value`, dashes and underscores all alike."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Setting:
    """A value, and where a person would look for it."""

    value: str
    origin: str
    flag: str | None = None  # The launcher's flag that overrides it, as the user spells it.


@dataclass(frozen=True)
class Flag:
    spelling: str
    value: str  # "true" for a switch.
    start: int  # Its words in the command.
    end: int


@dataclass(frozen=True)
class Flags:
    given: dict[str, Flag] = field(default_factory=dict)  # Of a repeated flag, the last.
    end: int = 0  # The first word that is not theirs.

    def get(self, name: str, default: str = "") -> str:
        return self.given[name].value if name in self.given else default

    def setting(self, name: str) -> Setting | None:
        flag = self.given.get(name)
        return Setting(flag.value, f"{flag.spelling}={flag.value}", flag.spelling) if flag else None


def key(spelling: str) -> str:
    return spelling.lstrip("-").replace("-", "_")


def leading_flags(words: Sequence[str], start: int, switches: Collection[str], aliases: Mapping[str, str]) -> Flags:
    """Parse flags up to the first word that is neither a flag nor a flag's value."""
    given, at = {}, start
    while at < len(words) and words[at].startswith("-") and words[at] != "-":
        if words[at] == "--":
            at += 1
            break
        spelling, equals, value = words[at].partition("=")
        if re.match(r"-\w.", words[at]) and words[at][1] in aliases and len(spelling) > 2:  # As in -N2.
            spelling, equals, value = words[at][:2], "=", words[at][2:]
        name = aliases.get(key(spelling), key(spelling))
        takes_next = not equals and name not in switches and at + 1 < len(words)
        takes_next = takes_next and not words[at + 1].startswith("--") and not words[at + 1].endswith(".py")
        value = value if equals else words[at + 1] if takes_next else "true"
        given[name] = Flag(spelling, value, at, at + 1 + takes_next)
        at += 1 + takes_next
    return Flags(given, at)


def all_flags(words: Sequence[str], start: int) -> Flags:
    """Parse a script's own flags, among which other words may stand."""
    given = {}
    for at in range(start, len(words)):
        if words[at].startswith("--"):
            spelling, equals, value = words[at].partition("=")
            takes_next = not equals and at + 1 < len(words) and not words[at + 1].startswith("--")
            value = value if equals else words[at + 1] if takes_next else "true"
            given[key(spelling)] = Flag(spelling, value, at, at + 1 + takes_next)
    return Flags(given, len(words))


def is_true(value: object) -> bool:
    return str(value).lower() in {"true", "1", "yes", "y", "t", "on"}
