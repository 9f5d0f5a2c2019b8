"""How fast `--help`, `check` and `explain` answer, and how long a large log takes.

python benchmarks/diagnosis.py [--log-bytes 1000000000] [--repeats 9]
"""

import argparse
import itertools
import os
import random
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

SCRIPT = Path(__file__).parent.parent / "examples/founding/2_too_many_processes.py"
LAUNCH = f"CUDA_VISIBLE_DEVICES=1,2,3,4 accelerate launch --config_file c.yaml --num_processes=8 {SCRIPT}"
FAILURE = (
    b"\n[rank1]: Traceback (most recent call last):\n"
    b'[rank1]:   File "train.py", line 9, in forward\n'
    b"[rank1]:     hidden_states = residual + hidden_states\n"
    b"[rank1]: RuntimeError: Expected all tensors to be on the same device, but found at least two devices, "
    b"cuda:0 and cuda:1!\n"
)


def training() -> Iterator[str]:
    for step in itertools.count():
        yield f"\x1b[32m{step % 100}%|███   | {step}/90000 [01:02<10:11, 1.20it/s]\x1b[0m\r"
        yield f"[rank{step % 8}]: {{'loss': {random.random():.4f}, 'learning_rate': 2e-05, 'epoch': {step / 1e5}}}\n"


LOGS = {
    "a training log": training,
    "random words": lambda: ("".join(random.choices(string.ascii_letters + "   ", k=99)) + "\n" for _ in iter(int, 1)),
    "one line": lambda: itertools.repeat("exitcode Error [rank size mismatch for " * 10),
    "look-alikes": lambda: (
        f"size mismatch for {''.join(random.choices(string.ascii_letters, k=9))}: copying a param with shape "
        "torch.Size([8, 64]) from checkpoint, the shape in current model is torch.Size([16, 64]).\nAssertionError\n"
        for _ in itertools.count()
    ),
    "near misses": lambda: itertools.repeat("UserWarning: exitcode : 0, Killed 0 tasks, WordError: 0.1, 5MiB / 9MiB\n"),
}


def run(*arguments: str, folder: Path) -> tuple[float, float, float, bytes]:
    """Seconds, CPU seconds, peak MB and what the command printed."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "loadmaster", *arguments], stdout=subprocess.PIPE, cwd=folder
    ) as child:
        printed = child.stdout.read()
        _, _, usage = os.wait4(child.pid, 0)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, printed


def write_log(path: Path, lines: Iterator[str], size: int) -> None:
    """Four different megabytes, repeated, with the failure at the very end."""
    block = bytearray()
    while len(block) < min(size, 4_000_000):
        block += next(lines).encode()
    with path.open("wb") as file:
        while file.tell() < size:
            file.write(block)
        file.write(FAILURE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log-bytes", type=int, default=10**9)
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "c.yaml").write_text("distributed_type: MULTI_GPU\n")
        (folder / "log").write_bytes(FAILURE)
        print("| Command | Seconds | CPU seconds | Peak MB |\n|---|---|---|---|")
        for arguments in (["--help"], ["check", LAUNCH, "--devices", "8xA100-80GB"], ["explain", "log"]):
            runs = [run(*arguments, folder=folder)[:3] for _ in range(options.repeats)]
            seconds, cpu, peak = map(statistics.median, zip(*runs, strict=True))
            print(f"| `{arguments[0]}` | {seconds:.2f} | {cpu:.2f} | {peak:.0f} |")
        for name, lines in LOGS.items():
            write_log(folder / "log", lines(), options.log_bytes)
            seconds, cpu, peak, printed = run("explain", "log", folder=folder)
            assert b"device-mismatch" in printed, printed
            print(f"| `explain`, {options.log_bytes / 1e9:g} GB of {name} | {seconds:.1f} | {cpu:.1f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
