"""A rehearsal's entry point. It confines itself before any import can start a thread."""

import contextlib
import json
import os
import sys
from pathlib import Path

from loadmaster.config.imports import without_collecting
from loadmaster.launch.lifetime import serve
from loadmaster.rehearsal.confinement import confine_writes
from loadmaster.rehearsal.results import LAUNCH


def _work(given: Path, rank: int) -> None:
    """Confine this process, and rehearse. `given` is the rehearsal's folder, or for a worker of `train` the run's."""
    place, launch = json.loads(os.environ.pop(LAUNCH, "null")) or (given, 0)
    folder, visible = Path(place), os.environ["CUDA_VISIBLE_DEVICES"]
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Until the real driver has read it.
    sys.modules["triton"] = None  # type: ignore[assignment]  # Libraries then take their plain kernels.
    from huggingface_hub import constants

    # Downloads and remote code are cached as usual. Data sets are not: a model may have had a hand in them.
    downloads = Path(constants.HF_HUB_CACHE).absolute()
    caches = [
        Path(constants.HF_XET_CACHE),
        Path(os.environ.get("HF_MODULES_CACHE", Path(constants.HF_HOME, "modules"))),
    ]
    for cache in (downloads, *caches):
        with contextlib.suppress(OSError):
            cache.mkdir(parents=True, exist_ok=True)
    writable = [*map(Path.absolute, caches), Path("/dev"), Path("/proc")]
    confine_writes([folder, downloads, *writable])

    if launch:
        sys.modules["deepspeed"] = None  # type: ignore[assignment]  # As the worker itself would.
        with without_collecting():
            from loadmaster.harness.train_rank import rehearse_rank
            from loadmaster.rehearsal.overlay import Overlay
        rehearse_rank(folder, launch, given, rank, visible, Overlay(folder, writable, downloads))
        return
    with without_collecting():
        from loadmaster.harness.script import rehearse_script
        from loadmaster.rehearsal.overlay import Overlay

    finished = rehearse_script(folder, rank, Overlay(folder, writable, downloads))
    sys.stdout.flush()
    if not finished:
        os._exit(1)  # Its result says why. The parent then stops the other ranks.


if __name__ == "__main__":
    serve(_work)
