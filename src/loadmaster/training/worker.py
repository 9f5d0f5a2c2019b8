"""A worker's entry point. It starts watching its parent before the slow imports."""

import sys
from pathlib import Path

from loadmaster.imports import without_collecting
from loadmaster.launching.lifetime import serve


def _work(folder: Path, rank: int) -> None:
    sys.modules["deepspeed"] = None  # type: ignore[assignment]  # Saving would import it, which takes seconds.
    with without_collecting():
        from loadmaster.training.rank import train_rank

    train_rank(folder, rank)


if __name__ == "__main__":
    serve(_work)
