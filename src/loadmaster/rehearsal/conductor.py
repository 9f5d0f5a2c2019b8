"""The parent's part of a rehearsal. It runs nothing of the script's, and imports torch only to start it."""

import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from loadmaster.diagnosis.faults.other import SCRIPT_ERROR
from loadmaster.errors import InputError, LoadmasterError
from loadmaster.hardware.cpu import cpu_workers
from loadmaster.hardware.devices import Device
from loadmaster.hardware.discovery import visible_gpus
from loadmaster.hardware.selection import Hardware, select_machine
from loadmaster.launching.workers import run_workers
from loadmaster.rehearsal.judgement import judge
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


def virtual_cards(hardware: Hardware) -> list[Device]:
    """The whole machine, before CUDA_VISIBLE_DEVICES applies."""
    cards = select_machine(hardware, lambda: visible_gpus({}), lambda _: None).devices
    if cards[0].kind != "cuda" or cards[-1].node:
        raise InputError(
            "a rehearsal needs the GPUs of one machine to stand in for.", "describe them, as in --devices 2xA6000."
        )
    return [replace(card, index=index) for index, card in enumerate(cards)]


def conduct_rehearsal(
    script: str, arguments: Sequence[str], hardware: Hardware, compute: bool, processes: int | None, steps: int | None
) -> Rehearsal:
    if not Path(script).is_file():
        raise InputError(f"the script {script} does not exist.", "give the Python file, and then its own arguments.")
    request = Request(
        script=script,
        arguments=list(arguments),
        cards=virtual_cards(hardware),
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
            run_workers(
                "loadmaster.rehearsal.worker", cpu_workers(processes or 1, None), folder, environment=environment
            )
        except LoadmasterError as error:
            crash = SCRIPT_ERROR.finding(error.problem, "see its output above.")
        results = sorted(map(RankResult.read, folder.glob("result-*.json")), key=lambda result: result.rank)
        if crash is None and len(results) < (processes or 1):
            message = "The script ended its process outright, so nothing is known of what it held."
            crash = SCRIPT_ERROR.finding(message, "let it return, or use sys.exit.")
        _keep_results(folder)
    return judge(request, results, crash)


def _keep_results(folder: Path) -> None:
    """New files that a whole, computed run wrote with its own code, in folders that exist. Never weights."""
    for listing in folder.glob("kept-*.json"):
        for name, mirror in json.loads(listing.read_text()).items():
            path = Path(name)
            if Path(mirror).is_file() and path.parent.is_dir() and not path.exists() and path.suffix not in _WEIGHTS:
                shutil.copyfile(mirror, path)
