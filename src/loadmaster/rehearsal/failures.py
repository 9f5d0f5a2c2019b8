"""From the exception that ended a script to a finding."""

import re
import sys
import traceback
from pathlib import Path

import torch

from loadmaster.diagnosis.findings import Finding
from loadmaster.errors import first_line
from loadmaster.rehearsal.frames import Stack, place

_MISMATCH = re.compile(r"same device|on different devices|device type tensor to numpy")
_LESS_MEMORY = {
    "load": "load in 4 bits, or spread the model over more cards",
    "optimizer": "shard the optimizer with ZeRO or FSDP, use a fused or 8-bit one, or train an adapter",
    "evaluation": "lower per_device_eval_batch_size, and set eval_accumulation_steps",
    "resume": "load the checkpoint with map_location='cpu', or onto each rank's own card",
    "save": "save a sharded state dict, or offload it to the CPU",
}


def print_traceback(error: BaseException) -> None:
    """As it would look on real GPUs: without our own frames."""
    shown = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parent.parent), "<frozen runpy>")
    shown.stack[:] = [frame for frame in shown.stack if not frame.filename.startswith(ours)]
    print("".join(shown.format()), file=sys.stderr, end="")


def as_finding(error: BaseException, processes: int) -> Finding:
    stack = list(traceback.walk_tb(error.__traceback__))
    where = place(stack)
    text = str(error).strip().splitlines()[-1] if "Caught " in str(error) else first_line(error)  # From DataParallel.
    if isinstance(error, torch.OutOfMemoryError):
        phase = re.findall(r"virtual GPU, in (\w+)", str(error))
        fix = _LESS_MEMORY.get(
            phase[-1] if phase else "", "turn on gradient checkpointing, or lower the batch size or length"
        )
        return Finding(
            code="out-of-memory",
            severity="error",
            message=text,
            fix=f"{fix}; `loadmaster plan --stock` says what fits.",
            **where,
        )
    if _MISMATCH.search(str(error)):
        cause, fix = _mismatch(stack, text)
        return Finding(code="device-mismatch", severity="error", message=f"{text} {cause}", fix=fix, **where)
    if "invalid device ordinal" in str(error) or "No CUDA GPUs" in str(error):
        several = processes > 1
        return Finding(
            code="too-many-processes" if several else "unknown-device",
            severity="error",
            message=text,
            fix="start one process for each visible GPU."
            if several
            else "use the ordinals of the visible GPUs, from 0.",
            **where,
        )
    if isinstance(error, PermissionError) or "Permission denied" in text:
        return Finding(
            code="cannot-simulate",
            severity="error",
            message=f"A file could not be opened, perhaps because native code tried to write it: {text}",
            fix="a rehearsal refuses writes that it cannot divert; write through a Python file, or under TMPDIR.",
            **where,
        )
    message = "".join(traceback.format_exception_only(error)).strip()[:600]  # Bare for an assert with no message.
    fix = "see the traceback. If the cause is a made-up value or a skipped command, see the notes below."
    return Finding(code="script-error", severity="error", message=message, fix=fix, **where)


def _mismatch(stack: Stack, text: str) -> tuple[str, str]:
    modules = [each for frame, _ in stack if isinstance(each := frame.f_locals.get("self"), torch.nn.Module)]
    if "cuda" not in text or re.search(r"\bcpu\b", text.replace("either on cpu", "")) or "numpy" in text:
        return "One side is on the host.", "move it with .to(device) or .cpu() before they meet."
    mapped = "use the map that `loadmaster plan MODEL --layout split --emit DIR` writes."
    inner = modules[-1] if modules else None
    if inner is None or hasattr(inner, "config") and hasattr(inner, "get_input_embeddings"):  # noqa: RUF021
        return "They meet outside the model's layers.", f"move one to the other's device; or {mapped}"
    if len({parameter.device for parameter in inner.parameters()}) > 1:
        return "The device map cuts inside this layer.", f"keep each layer whole on one card: {mapped}"
    return "This layer was given an input from another card.", f"send it there first; or {mapped}"
