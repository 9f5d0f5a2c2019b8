"""A rehearsal's entry point. It confines itself before any import can start a thread."""

import contextlib
import os
import sys
from pathlib import Path

from loadmaster.launching.lifetime import serve
from loadmaster.rehearsal.confinement import confine_writes


def _work(folder: Path, rank: int) -> None:
    sys.modules["triton"] = None  # type: ignore[assignment]  # Libraries then take their plain kernels.
    from huggingface_hub import constants

    # Configs, tokenizers and data sets are cached as usual.
    downloads = Path(constants.HF_HUB_CACHE).absolute()
    homes = (
        os.environ.get(f"HF_{name.upper()}_CACHE", Path(constants.HF_HOME, name))
        for name in ("datasets", "modules", "xet")
    )
    caches = [Path(each).absolute() for each in homes]
    for cache in (downloads, *caches):
        with contextlib.suppress(OSError):
            cache.mkdir(parents=True, exist_ok=True)
    writable = [*caches, Path("/dev"), Path("/proc")]
    confine_writes([folder, downloads, *writable])

    from loadmaster.rehearsal.overlay import Overlay
    from loadmaster.rehearsal.stage import perform

    finished = perform(folder, rank, Overlay(folder, writable, downloads))
    sys.stdout.flush()
    if not finished:
        os._exit(1)  # Its result says why. The parent then stops the other ranks.


if __name__ == "__main__":
    serve(_work)
