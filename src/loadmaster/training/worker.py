"""A worker's entry point. It starts watching its parent before the slow imports."""

from pathlib import Path

from loadmaster.launching.lifetime import serve


def _work(folder: Path, rank: int) -> None:
    from loadmaster.training.rank import train_rank

    train_rank(folder, rank)


if __name__ == "__main__":
    serve(_work)
