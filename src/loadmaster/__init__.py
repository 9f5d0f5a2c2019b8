"""Fine-tune Hugging Face models on every device you have, with the result of one."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from loadmaster.config.errors import InputError, LoadmasterError, RunError
from loadmaster.config.imports import without_collecting
from loadmaster.config.job import Job
from loadmaster.config.plan import Plan

if TYPE_CHECKING:
    from loadmaster.api import (
        check_placement,
        device_map,
        load,
        load_adapter,
        mend,
        plan,
        rehearse,
        show,
        train,
        virtual_gpus,
    )
    from loadmaster.diagnose.checking import check
    from loadmaster.diagnose.explaining import explain
    from loadmaster.training.run import Run

__all__ = [
    "InputError",
    "Job",
    "LoadmasterError",
    "Plan",
    "Run",
    "RunError",
    "check",
    "check_placement",
    "device_map",
    "explain",
    "load",
    "load_adapter",
    "mend",
    "plan",
    "rehearse",
    "show",
    "train",
    "virtual_gpus",
]

# These bring torch with them, so they load on first use and `--help` starts at once.
_LAZY = {name: "loadmaster.api" for name in __all__ if name.islower()} | {
    "Run": "loadmaster.training.run",
    "check": "loadmaster.diagnose.checking",  # Not through `api`, so that these two need no torch.
    "explain": "loadmaster.diagnose.explaining",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'loadmaster' has no attribute {name!r}")
    with without_collecting(own_process=False):
        return getattr(import_module(_LAZY[name]), name)
