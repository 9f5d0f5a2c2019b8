"""One process of a rehearsal: set the stage, run the script on it, and write down what happened."""

import json
import os
import runpy
import signal
import sys
import time
from pathlib import Path

from loadmaster.diagnosis.faults.other import CANNOT_SIMULATE
from loadmaster.diagnosis.findings import Finding
from loadmaster.rehearsal import harmless, watching
from loadmaster.rehearsal.collectives import bucket_by_card, use_gloo
from loadmaster.rehearsal.cuda.compat import hide_real_gpus
from loadmaster.rehearsal.cuda.gpus import VirtualGpus
from loadmaster.rehearsal.cuda.machine import virtual_machine
from loadmaster.rehearsal.failures import as_finding, print_traceback
from loadmaster.rehearsal.overlay import Overlay
from loadmaster.rehearsal.pacing import OverError, Pacer
from loadmaster.rehearsal.patching import Patches
from loadmaster.rehearsal.results import RankResult, Request, Use
from loadmaster.rehearsal.weights import use_hollow_weights
from loadmaster.simulation.hollow import ShapeOnly


class _StoppedError(BaseException):
    """Another rank has failed. This one still reports what it held."""


def _stop(*_: object) -> None:
    raise _StoppedError


def perform(folder: Path, rank: int, overlay: Overlay) -> bool:
    """Whether the script ran to its end."""
    request = Request.read(folder)
    hide_real_gpus()
    _restore_environment(request)
    execute = None if request.compute else ShapeOnly()
    findings: list[Finding] = []
    skipped: dict[str, None] = {}
    failed_at, stopped = None, False
    with virtual_machine(request.cards, execute) as gpus, Patches() as patches:
        pacer = Pacer(gpus, request.steps)
        use_gloo(patches, folder)
        bucket_by_card(patches)
        if execute:
            use_hollow_weights(patches, gpus)
        harmless.redirect_native_files(patches, overlay)
        harmless.send_nothing(patches, skipped.setdefault)
        harmless.run_no_commands(patches, skipped.setdefault)
        watching.name_phases(patches, gpus)
        watching.watch_models(patches, findings)
        pacer.apply(patches)
        overlay.apply(patches)
        try:
            _run_script(request)
        except _StoppedError:
            stopped = True
        except OverError:
            skipped["whatever follows the training loop, which went on and was ended"] = None
        except BaseException as error:
            if not isinstance(error, SystemExit) or error.code not in {None, 0}:
                failed_at = time.time()
                print_traceback(error)
                if not (gpus.unsupported and isinstance(error, NotImplementedError)):
                    findings.append(as_finding(error, request.processes or 1))
    finished = failed_at is None and not stopped
    if pacer.cut_short:
        skipped["whatever the script does only at later steps; --steps reaches further"] = None
    if request.compute and not pacer.cut_short and finished:
        _hand_over(overlay, folder, rank)
    RankResult(
        rank=rank,
        uses=[
            Use(
                gpu.most_bytes,
                gpu.largest_bytes,
                gpu.phase,
                gpu.first_use,
                pacer.projected_bytes.get(index, 0),
                pacer.generated_bytes.get(index, 0),
            )
            for index, gpu in enumerate(gpus.gpus)
        ],
        visible=[gpu.card.index for gpu in gpus.visible],
        findings=findings + _unsupported(gpus),
        steps=pacer.steps,
        notes=[f"Not run: {what}." for what in skipped],
        failed_at=failed_at,
    ).write(folder)
    return finished


def _restore_environment(request: Request) -> None:
    """From here on the script sees the environment that it would have been started in."""
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    if request.visible is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = request.visible
    if request.processes is None:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]


def _run_script(request: Request) -> None:
    sys.argv = [request.script, *request.arguments]
    sys.path.insert(0, str(Path(request.script).absolute().parent))
    signal.signal(signal.SIGTERM, _stop)
    try:
        runpy.run_path(request.script, run_name="__main__")
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Only its result is left to write.


def _unsupported(gpus: VirtualGpus) -> list[Finding]:
    fix = "rehearse a small model with --compute." if gpus.shape_only else "it has no CPU kernel, so run it on a GPU."
    return [
        CANNOT_SIMULATE.finding(f"Cannot be simulated: {what}.", fix, **where)
        for what, where in dict(gpus.unsupported).items()
    ]


def _hand_over(overlay: Overlay, folder: Path, rank: int) -> None:
    """List the new files that the script's own code wrote in a whole, computed run. They hold real results."""
    kept = {name: str(overlay.mirror_of(name)) for name in overlay.created_by_user}
    (folder / f"kept-{rank}.json").write_text(json.dumps(kept))
