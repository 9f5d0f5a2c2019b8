"""Fine-tune Hugging Face models on every device you have, with the result of one."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from loadmaster.config.errors import InputError, LoadmasterError, RunError
from loadmaster.config.imports import without_collecting
from loadmaster.config.job import Job
from loadmaster.config.plan import Plan

if TYPE_CHECKING:
    from loadmaster.diagnose.checking import check
    from loadmaster.diagnose.explaining import explain
    from loadmaster.integration.adapters import load_adapter
    from loadmaster.integration.loading import device_map, load, mend
    from loadmaster.integration.mending import check_placement
    from loadmaster.planner.request import plan
    from loadmaster.rehearsal.driver import rehearse, virtual_gpus
    from loadmaster.report.plan_table import show
    from loadmaster.training.driver import train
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


# Most of these bring torch with them, so each loads on first use and `--help` starts at once.
_MODULES = {
    **dict.fromkeys(("load", "device_map", "mend"), "integration.loading"),
    **dict.fromkeys(("rehearse", "virtual_gpus"), "rehearsal.driver"),
    "Run": "training.run",
    "check": "diagnose.checking",
    "check_placement": "integration.mending",
    "explain": "diagnose.explaining",
    "load_adapter": "integration.adapters",
    "plan": "planner.request",
    "show": "report.plan_table",
    "train": "training.driver",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'loadmaster' has no attribute {name!r}")
    with without_collecting(own_process=False):
        return getattr(import_module(f"loadmaster.{_MODULES[name]}"), name)
