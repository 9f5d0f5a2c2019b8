"""A command with the changes that its findings ask for."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from loadmaster.diagnose.commands.command import Command
from loadmaster.diagnose.commands.flags import all_flags, key
from loadmaster.diagnose.commands.launchers import Launch
from loadmaster.diagnose.commands.words import command_line, unknown
from loadmaster.diagnose.secrets import scrub


@dataclass(frozen=True)
class Edit:
    """None removes a flag or a variable, and an empty value makes a switch."""

    flags: dict[str, str | None] = field(default_factory=dict)  # The launcher's, by their spelling.
    arguments: dict[str, str | None] = field(default_factory=dict)  # The script's.
    variables: dict[str, str | None] = field(default_factory=dict)
    launcher: tuple[str, ...] = ()  # To stand in place of `python`.


def corrected(command: Command, launch: Launch, edits: Iterable[Edit]) -> str:
    variables: dict[str, str | None] = {
        name: value
        for name, value in command.environment.items()
        if name in command.prefixed or (name in command.assigned and name.startswith(("CUDA_", "NCCL_")))
    }
    # One slot for each word, so that a change moves no other flag.
    slots = [[word] for word in command.words]
    own = all_flags(command.words, launch.script_at + 1)
    added: dict[str, list[str]] = {}
    for edit in edits:
        variables |= edit.variables
        if edit.launcher:
            slots[: launch.script_at] = [[] for _ in range(launch.script_at)]
            added[""] = [*edit.launcher, *["-m"] * launch.module]
        for changes, flags in ((edit.flags, launch.flags), (edit.arguments, own)):
            for spelling, value in changes.items():
                words = [] if value is None else [f"{spelling}={value}" if value else spelling]
                old = next((flag for flag in flags.given.values() if key(flag.spelling) == key(spelling)), None)
                if old and value and old.end - old.start == 2:
                    words = [spelling, value]
                if old:
                    slots[old.start : old.end] = [words, *([] for _ in range(old.end - old.start - 1))]
                elif flags is own or launch.launcher == "trl":
                    slots.append(words)
                else:
                    added[key(spelling)] = words
    slots.insert(launch.script_at, [word for words in added.values() for word in words])
    kept = {name: _unless_secret(name, value) for name, value in variables.items() if value is not None}
    return scrub(command_line(kept, [*command.wrappers, *(word for slot in slots for word in slot)]), only_sure=True)


def _unless_secret(name: str, value: str) -> str:
    return value if scrub(f"{name}={value}", only_sure=True) == f"{name}={value}" else unknown(f"${name}")
