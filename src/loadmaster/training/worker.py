"""The entry point of a run's and a selftest's workers. It starts watching its parent before the slow imports."""

import sys
from pathlib import Path

from loadmaster.config.imports import without_collecting
from loadmaster.launch.heartbeat import start_beating
from loadmaster.launch.lifetime import serve
from loadmaster.training.selftest.results import PLAN_FILE


def work(folder: Path, rank: int) -> None:
    start_beating(folder, rank)
    sys.modules["deepspeed"] = None  # type: ignore[assignment]  # Saving would import it, which takes seconds.
    with without_collecting():
        if (folder / PLAN_FILE).exists():
            from loadmaster.training.selftest.device import try_device as task
        else:
            from loadmaster.training.rank import train_rank as task
    task(folder, rank)


if __name__ == "__main__":
    serve(work)
