"""A fault that was found, with its values, its cause and its fix."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Finding:
    code: str
    severity: str  # "error" or "warning".
    message: str
    fix: str
    file: str | None = None  # The place in the user's own code.
    line: int | None = None
    source: str | None = None
    module: str | None = None  # The part of the model.
