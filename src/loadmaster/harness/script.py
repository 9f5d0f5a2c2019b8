"""One process of a rehearsal: run the script on virtual GPUs in the sandbox, and record what happened."""

import json
import os
import runpy
import signal
import sys
import time
from pathlib import Path

from loadmaster.config.errors import Finding, LoadmasterError
from loadmaster.harness.failures import HaltedError, as_finding, print_traceback
from loadmaster.harness.train_driver import rehearse_train
from loadmaster.rehearsal import monitoring, sandbox
from loadmaster.rehearsal.collectives import bucket_by_gpu
from loadmaster.rehearsal.cuda.compat import hide_real_gpus
from loadmaster.rehearsal.overlay import Overlay
from loadmaster.rehearsal.results import Request
from loadmaster.rehearsal.setup import rehearsing, result_of
from loadmaster.rehearsal.step_limit import StepLimit, StepLimitError


def _stop(*_: object) -> None:
    raise HaltedError


def rehearse_script(folder: Path, rank: int, overlay: Overlay) -> bool:
    """Run the script, write its result, and say whether it ran to its end."""
    request = Request.read(folder)
    hide_real_gpus()
    _restore_environment(request)
    findings: list[Finding] = []
    skipped: dict[str, None] = {}
    failed_at, stopped = None, False
    with rehearsing(request, folder / "rendezvous", overlay) as (gpus, patches):
        step_limit = StepLimit(gpus, request.steps)
        bucket_by_gpu(patches)
        sandbox.send_nothing(patches, skipped.setdefault)
        sandbox.run_no_commands(patches, skipped.setdefault)
        monitoring.name_phases(patches, gpus)
        monitoring.watch_models(patches, findings)
        step_limit.apply(patches)
        rehearse_train(patches, gpus, request, folder, overlay, skipped.setdefault)
        try:
            _run_script(request)
        except HaltedError:
            stopped = True
        except StepLimitError:
            skipped["whatever follows the training loop, which went on and was ended"] = None
        except BaseException as error:
            if not isinstance(error, SystemExit) or error.code not in {None, 0}:
                failed_at = time.time()
                if isinstance(error, SystemExit) and isinstance(error.__context__, LoadmasterError):
                    error = error.__context__  # Our command has printed it.
                else:
                    print_traceback(error)
                if not (gpus.unsupported and isinstance(error, NotImplementedError)):
                    findings.append(as_finding(error, request.processes or 1))
    finished = failed_at is None and not stopped
    if step_limit.cut_short:
        skipped["whatever the script does only at later steps; --steps reaches further"] = None
    if request.compute and not step_limit.cut_short and finished:
        _list_kept_files(overlay, folder, rank)
    notes = [f"Not run: {what}." for what in skipped]
    result_of(gpus, findings, rank=rank, steps=step_limit.steps, notes=notes, failed_at=failed_at).write(folder)
    return finished


def _restore_environment(request: Request) -> None:
    """Give the script the environment that it would have been started in."""
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    if request.visible is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = request.visible
    if request.processes is None:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]


def _run_script(request: Request) -> None:
    sys.argv = [request.script, *request.arguments]
    sys.path.insert(0, str(Path.cwd() if request.module else Path(request.script).absolute().parent))
    signal.signal(signal.SIGTERM, _stop)
    try:
        if request.module:
            runpy.run_module(request.script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(request.script, run_name="__main__")
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Only its result is left to write.


def _list_kept_files(overlay: Overlay, folder: Path, rank: int) -> None:
    """List the new files that the script's own code wrote in a whole, computed run. They hold real results."""
    kept = {name: str(overlay.mirror_of(name)) for name in overlay.created_by_user}
    (folder / f"kept-{rank}.json").write_text(json.dumps(kept))
