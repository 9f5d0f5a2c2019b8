"""The entry point of the workers that try the kernels and the links, and measure rates."""

from pathlib import Path

from loadmaster.config.imports import without_collecting
from loadmaster.launch.heartbeat import start_beating
from loadmaster.launch.lifetime import serve


def work(folder: Path, rank: int) -> None:
    start_beating(folder, rank)
    with without_collecting():
        from loadmaster.training.selftest.device import try_device

    try_device(folder, rank)


if __name__ == "__main__":
    serve(work)
