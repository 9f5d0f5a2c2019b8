"""One command, as it would start."""

from dataclasses import dataclass, field
from pathlib import Path

from loadmaster.diagnose.commands.scheduler import Allocation


@dataclass(frozen=True, kw_only=True)
class Command:
    words: list[str]
    environment: dict[str, str]
    folder: Path
    assigned: frozenset[str] = frozenset()  # Variables that the text sets, and does not inherit.
    prefixed: frozenset[str] = frozenset()  # Those that it sets for this command alone.
    unexported: frozenset[str] = frozenset()  # Those that it sets, but that the command never sees.
    wrappers: list[str] = field(default_factory=list)  # Such as `srun -N2` or `nohup`.
    job: Allocation | None = None
    step: Allocation | None = None  # If srun starts it.
    beside: tuple["Command", ...] = ()  # Earlier ones that still run in the background.
    file: str | None = None
    line: int | None = None
