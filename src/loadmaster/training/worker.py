"""A worker's entry point. It starts watching its parent before the slow imports."""

import sys
from pathlib import Path

from loadmaster.config.imports import without_collecting
from loadmaster.launch.heartbeat import start_beating
from loadmaster.launch.lifetime import serve


def work(folder: Path, rank: int) -> None:
    start_beating(folder, rank)
    sys.modules["deepspeed"] = None  # type: ignore[assignment]  # Saving would import it, which takes seconds.
    with without_collecting():
        from loadmaster.training.rank import train_rank

    train_rank(folder, rank)


if __name__ == "__main__":
    serve(work)
