"""The driver of a rehearsal. It runs nothing of the script's, and imports torch only to start it."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from loadmaster.config.devices import Machine
from loadmaster.config.errors import InputError, LoadmasterError, explaining_full_disk
from loadmaster.config.files import read_dataclass
from loadmaster.config.options import PathLike, sort_into
from loadmaster.diagnose.faults.other import SCRIPT_ERROR
from loadmaster.hardware.discovery import visible_gpus
from loadmaster.hardware.host import cpu_workers
from loadmaster.hardware.selection import Hardware, select_machine
from loadmaster.launch.failures import StoppedError
from loadmaster.launch.supervisor import run_workers
from loadmaster.rehearsal.report import build_report
from loadmaster.rehearsal.results import RankResult, Rehearsal, Request

DEFAULT_STEPS = 2  # The second is the first that holds the optimizer's state throughout.
_QUIET = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "DISABLED",
    "NEPTUNE_MODE": "debug",
    "SWANLAB_MODE": "disabled",
    "CLEARML_OFFLINE_MODE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
}
_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl", ".distcp"}


def virtual_machine_of(hardware: Hardware) -> Machine:
    """Return the whole machine, before CUDA_VISIBLE_DEVICES applies."""
    machine = select_machine(hardware, lambda: visible_gpus({}), lambda _: None)
    if not machine.devices[0].is_gpu or machine.devices[-1].node:
        raise InputError(
            "a rehearsal needs the GPUs of one machine to stand in for.", "describe them, as in --devices 2xA6000."
        )
    return replace(machine, devices=tuple(replace(gpu, index=index) for index, gpu in enumerate(machine.devices)))


@explaining_full_disk()
def rehearse(
    script: PathLike,
    arguments: Sequence[str] = (),
    *,
    compute: bool = False,
    processes: int | None = None,
    steps: int | None = None,
    module: bool = False,
    **options: Any,
) -> Rehearsal:
    """Run an unmodified script on virtual GPUs, in processes of its own.

    With `module`, `script` is a module's name, as `python -m` takes it. `options` are `devices`, `reserve` and
    `host_memory`.
    """
    (hardware,) = sort_into(options, Hardware)
    script = os.fspath(script)
    if module and not _is_module(script):
        raise InputError(f"there is no module {script!r} to run.", "give its name as `python -m` takes it.")
    if not module and not Path(script).is_file():
        raise InputError(
            f"the script {script} does not exist.", "give the Python file or -m MODULE, and then its own arguments."
        )
    machine = virtual_machine_of(hardware)
    request = Request(
        script=script,
        module=module,
        arguments=list(map(str, arguments)),
        devices=list(machine.devices),
        host_bytes=machine.host_bytes,
        host_assumed=machine.host_assumed,
        compute=compute,
        steps=steps or (None if compute else DEFAULT_STEPS),
        processes=processes,
        visible=os.environ.get("CUDA_VISIBLE_DEVICES"),
    )
    with tempfile.TemporaryDirectory(prefix="loadmaster-") as temporary:
        folder = Path(temporary).resolve()
        request.write(folder)
        (folder / "tmp").mkdir()
        environment = _QUIET | {"TMPDIR": str(folder / "tmp"), "HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "0")}
        environment |= {name: str(folder / "tmp") for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
        if processes:
            environment |= {"LOCAL_WORLD_SIZE": str(processes), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
        crash = None
        try:
            run_workers("loadmaster.harness.worker", cpu_workers(processes or 1, None), folder, environment=environment)
        except StoppedError:
            raise StoppedError("the rehearsal was stopped before it had a verdict.", "run it again.") from None
        except LoadmasterError as error:
            crash = SCRIPT_ERROR.finding(error.problem, "see its output above.")
        results = sorted(
            (read_dataclass(RankResult, path) for path in folder.glob("result-*.json")), key=lambda result: result.rank
        )
        if crash is None and sum(not result.launch for result in results) < (processes or 1):
            message = "The script ended its process outright, so nothing is known of what it held."
            crash = SCRIPT_ERROR.finding(message, "let it return, or use sys.exit.")
        _keep_results(folder)
    return build_report(request, results, crash)


def _is_module(name: str) -> bool:
    """Say whether its top package exists. Finding more would run that package's code here, unguarded."""
    top = name.partition(".")[0]
    return bool(top) and bool(PathFinder.find_spec(top, [str(Path.cwd())]) or find_spec(top))


def _keep_results(folder: Path) -> None:
    """Keep the new files that a whole, computed run's own code wrote in folders that exist, but never weights."""
    for listing in folder.glob("kept-*.json"):
        for name, mirror in json.loads(listing.read_text()).items():
            path = Path(name)
            if Path(mirror).is_file() and path.parent.is_dir() and not path.exists() and path.suffix not in _WEIGHTS:
                shutil.copyfile(mirror, path)


@contextlib.contextmanager
def virtual_gpus(devices: str, *, compute: bool = True) -> Iterator[Any]:
    """Give this process virtual GPUs, as the pytest fixture does. Files and the network are not guarded."""
    from loadmaster.rehearsal.cuda.machine import virtual_machine
    from loadmaster.rehearsal.patching import Patches
    from loadmaster.rehearsal.weights import use_shape_only_weights

    described = virtual_machine_of(Hardware(devices=(devices,))).devices
    with virtual_machine(described, shape_only=not compute) as gpus, Patches() as patches:
        if not compute:
            use_shape_only_weights(patches, gpus)
        yield gpus
