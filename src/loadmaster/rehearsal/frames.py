"""Where in the user's own code, and in which part of the model, something happens."""

import functools
import linecache
import sys
import sysconfig
import traceback
from collections.abc import Container
from pathlib import Path
from types import FrameType
from typing import Any

from torch import nn

Stack = list[tuple[FrameType, int]]  # From the outermost frame, with line numbers.
_PLUMBING = (
    *("loadmaster.rehearsal.", "loadmaster.tracing.", "torch._", "torch.overrides.", "torch.utils._"),
    *("torch.autograd.function.", "torch.distributed.distributed_c10d.", "torch.distributed.c10d_logger."),
)


@functools.cache
def is_users(filename: str) -> bool:
    path = Path(filename)
    if filename.startswith("<") or {"site-packages", "dist-packages"} & set(path.parts):
        return False
    return not any(path.is_relative_to(each) for each in (sysconfig.get_path("stdlib"), Path(__file__).parent.parent))


def current_stack() -> Stack:
    return list(traceback.walk_stack(sys._getframe(1)))[::-1]


def is_running(module: str) -> bool:
    return any(frame.f_globals.get("__name__") == module for frame, _ in current_stack())


def called_by_user(through: Container[str] = ()) -> bool:
    """Say whether the nearest caller is the user's code, not counting ours, the standard library and `through`."""
    for frame, _ in reversed(current_stack()):
        module = frame.f_globals.get("__name__", "")
        if is_users(frame.f_code.co_filename):
            return True
        if module not in through and module.partition(".")[0] not in {"loadmaster", *sys.stdlib_module_names}:
            return False
    return False


def caller() -> str:
    """Name the nearest line that is neither of the virtual GPUs nor of torch's own plumbing."""
    for frame, line in reversed(current_stack()):
        module = frame.f_globals.get("__name__", "")
        if not f"{module}.".startswith(_PLUMBING) and module.partition(".")[0] not in sys.stdlib_module_names:
            return f"{module}:{line}"
    return ""


def place(stack: Stack) -> dict[str, Any]:
    """Return the fields of a finding that say where it is."""
    own = [(frame.f_code.co_filename, line) for frame, line in stack if is_users(frame.f_code.co_filename)]
    fields: dict[str, Any] = {"module": _module(stack)}
    if own:
        fields |= {"file": own[-1][0], "line": own[-1][1], "source": linecache.getline(*own[-1]).strip()}
    return fields


def _module(stack: Stack) -> str | None:
    owners = (frame.f_locals.get("self") for frame, _ in stack if frame.f_code.co_name == "forward")
    modules = [owner for owner in owners if isinstance(owner, nn.Module)]
    if not modules:
        return None
    name = next((name for outer in modules for name, module in outer.named_modules() if module is modules[-1]), "")
    return f"{name} ({type(modules[-1]).__name__})" if name else type(modules[-1]).__name__
