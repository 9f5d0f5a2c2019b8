"""Turning the exception that ended a script into a finding."""

import re
import sys
import traceback
from pathlib import Path

import peft
import torch
import transformers

from loadmaster.config.errors import Finding, LoadmasterError, first_line
from loadmaster.diagnose.explaining import explain_text
from loadmaster.diagnose.faults import FAULTS
from loadmaster.diagnose.faults.memory import HOST_OUT_OF_MEMORY, OUT_OF_MEMORY
from loadmaster.diagnose.faults.mismatch import DEVICE_MISMATCH
from loadmaster.diagnose.faults.other import CANNOT_SIMULATE, SCRIPT_ERROR
from loadmaster.diagnose.faults.ranks import TOO_MANY_PROCESSES
from loadmaster.diagnose.faults.visibility import UNKNOWN_DEVICE
from loadmaster.launch.failures import OutOfMemoryError
from loadmaster.rehearsal.frames import Stack, place
from loadmaster.training.planning import NoFitError

_MISMATCH = re.compile(r"same device|on different devices|device type tensor to numpy|NCCL takes only")


class HaltedError(BaseException):
    """A stop, from another rank's failure or from the user. This process still reports what it held."""


def print_traceback(error: BaseException) -> None:
    """Print what Python would, which for sys.exit is only its text."""
    if not isinstance(error, SystemExit):
        print(_as_printed(error), file=sys.stderr, end="")
    elif not isinstance(error.code, int):
        print(error.code, file=sys.stderr)


def _as_printed(error: BaseException) -> str:
    """Format a traceback as it would look on real GPUs: without our own frames."""
    shown = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parent.parent), "<frozen runpy>")
    shown.stack[:] = [frame for frame in shown.stack if not frame.filename.startswith(ours)]
    return "".join(shown.format())


def as_finding(error: BaseException, processes: int) -> Finding:
    stack = list(traceback.walk_tb(error.__traceback__))
    where = place(stack)
    text = str(error).strip().splitlines()[-1] if "Caught " in str(error) else first_line(error)  # From DataParallel.
    if isinstance(error, NoFitError | OutOfMemoryError):
        on_host = isinstance(error, NoFitError) and error.shortage == "host RAM"
        return (HOST_OUT_OF_MEMORY if on_host else OUT_OF_MEMORY).finding(error.problem, error.fix, **where)
    if isinstance(error, torch.OutOfMemoryError):
        phase = "".join(re.findall(r"virtual GPU, in (\w+)", str(error))[-1:])
        fix = f"{OUT_OF_MEMORY.variant(phase).fix} `loadmaster plan --stock` says what fits."
        return OUT_OF_MEMORY.finding(text, fix, **where)
    if "invalid device ordinal" in str(error) or "No CUDA GPUs" in str(error):
        if processes > 1:
            return TOO_MANY_PROCESSES.finding(text, **where)
        return UNKNOWN_DEVICE.finding(text, "use the ordinals of the visible GPUs, from 0.", **where)
    if _MISMATCH.search(str(error)) and (seen := _mismatch(stack, text)):
        variant = DEVICE_MISMATCH.variant(seen)
        return DEVICE_MISMATCH.finding(f"{text} {variant.message}", variant.fix, **where)
    if isinstance(error, PermissionError) or "Permission denied" in text:
        return CANNOT_SIMULATE.finding(
            f"A file could not be opened, perhaps because native code tried to write it: {text}",
            "a rehearsal refuses writes that it cannot divert; write through a Python file, or under TMPDIR.",
            **where,
        )
    explained = explain_text(_as_printed(error))
    known = [each for each in explained.findings if each.code == DEVICE_MISMATCH.code] or explained.findings
    if not explained.ok:
        return FAULTS[known[0].code].finding(known[0].message, known[0].fix, **where)
    if isinstance(error, LoadmasterError):
        return SCRIPT_ERROR.finding(error.problem, error.fix, **where)
    if isinstance(error, SystemExit):
        status = f" with status {error.code}." if isinstance(error.code, int) else f": {error.code}"
        cause = f" {first_line(error.__context__)}" if error.__context__ else ""
        return SCRIPT_ERROR.finding(f"The script exited{status}{cause}", "see what it printed above.", **where)
    message = "".join(traceback.format_exception_only(error)).strip()[:600]  # Bare for an assert with no message.
    return SCRIPT_ERROR.finding(message, **where)


def _mismatch(stack: Stack, text: str) -> str | None:
    """Name the kind of a device mismatch, where live frames show it better than a traceback's text does."""
    modules = [each for frame, _ in stack if isinstance(each := frame.f_locals.get("self"), torch.nn.Module)]
    if "cuda" not in text or re.search(r"\bcpu\b", text.replace("either on cpu", "")) or "numpy" in text:
        return "host"
    is_layer = modules and not isinstance(modules[-1], transformers.PreTrainedModel | peft.PeftModel)
    if is_layer and len({parameter.device for parameter in modules[-1].parameters()}) > 1:
        return "cut inside a layer"
    return None if "same device" in text else "elsewhere"
