"""Time and memory to read and tokenize data of several shapes, each at two sizes.

    python benchmarks/data.py                # a million examples of most shapes
    python benchmarks/data.py --scale 0.1 --only chat,long
    python benchmarks/data.py --first-step   # from the command to its first step, at the start and on resuming

Each shape runs at a quarter of its size too, in a process of its own. Growth is the ratio of the two CPU times,
which is 4 where time follows the input. Memory is the peak above what the imports and the tokenizer hold.
"""

import argparse
import csv
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
from huggingface_hub import constants

CAUSAL, TRANSLATOR = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
WORDS = "the a of harbour ship cargo 12 tonnes load crane, when will it leave? heavy north tide manifest. é".split()  # noqa: SIM905


def text(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(WORDS, k=rng.randint(words // 2 + 1, words * 3 // 2 + 1)))


def pair(rng: random.Random, words: int) -> dict[str, object]:
    return {"question": text(rng, words), "answer": text(rng, words)}


def chat(rng: random.Random, turns: int) -> dict[str, object]:
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text(rng, 30)} for n in range(turns)]}


# name: (model, file type, examples, one record)
SHAPES = {
    "short": (CAUSAL, "jsonl", 1_000_000, lambda rng: {"text": text(rng, 3)}),
    "pairs": (CAUSAL, "jsonl", 1_000_000, lambda rng: pair(rng, 40)),
    "list": (CAUSAL, "json", 1_000_000, lambda rng: pair(rng, 10)),
    "table": (TRANSLATOR, "tsv", 1_000_000, lambda rng: pair(rng, 20)),
    "chat": (CAUSAL, "jsonl", 200_000, lambda rng: chat(rng, 6)),
    "long": (CAUSAL, "jsonl", 400, lambda rng: {"text": text(rng, 200_000)}),
    "long pairs": (TRANSLATOR, "jsonl", 400, lambda rng: pair(rng, 100_000)),
    "long chat": (CAUSAL, "jsonl", 400, lambda rng: chat(rng, 1000)),
}


def write(path: Path, shape: str, examples: int) -> None:
    rng, record = random.Random(0), SHAPES[shape][3]
    records = (record(rng) for _ in range(examples))
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".tsv":
            writer = csv.DictWriter(file, ["question", "answer"], delimiter="\t")
            writer.writeheader()
            writer.writerows(records)
        elif path.suffix == ".json":
            json.dump(list(records), file)
        else:
            file.writelines(json.dumps(each) + "\n" for each in records)


def measure(model: str, path: Path) -> tuple[float, float, int]:
    """Seconds of the clock and of the CPU, and bytes of memory."""
    use_empty_cache(path.parent)
    from loadmaster import Job
    from loadmaster.config.pretrained.tokenizer import read_tokenizer
    from loadmaster.planner.request import open_job
    from loadmaster.tasks import prepare_data

    source, job = open_job(model, Job())
    tokenizer, process, done = read_tokenizer(source), psutil.Process(), threading.Event()
    levels = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02):
            levels.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    clock, cpu = time.perf_counter(), time.process_time()
    prepare_data(str(path), job, source, tokenizer, path.parent, lambda _: None)
    done.set()
    return time.perf_counter() - clock, time.process_time() - cpu, max(levels) - levels[0]


def run(shape: str, examples: int) -> tuple[int, float, float, int]:
    model, extension, *_ = SHAPES[shape]
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        write(path := Path(folder, f"data.{extension}"), shape, examples)
        return path.stat().st_size, *process.submit(measure, model, path).result()


def seconds_to_first_step(folder: Path) -> float:
    """Start or resume `train` on the folder's data, and stop it once it has logged a step."""
    command = [sys.executable, "-u", "-m", "loadmaster", "train", CAUSAL, folder / "data.json", "--out", folder / "out"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        next(line for line in run.stdout if line.startswith("step "))
        seconds = time.perf_counter() - started
        run.terminate()
        run.communicate()
    return seconds


def use_empty_cache(folder: Path) -> None:
    os.environ.setdefault("HF_HOME", constants.HF_HOME)  # Downloads stay where they are.
    os.environ["XDG_CACHE_HOME"] = str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0, help="Of the number of examples.")
    parser.add_argument("--only", default=",".join(SHAPES), help="Shapes, with commas between them.")
    parser.add_argument("--no-growth", action="store_true", help="Leave out the run at a quarter of the size.")
    parser.add_argument("--first-step", action="store_true", help="Time `train` on a million short pairs instead.")
    options = parser.parse_args()
    if options.first_step:
        with tempfile.TemporaryDirectory() as folder:
            use_empty_cache(Path(folder))
            write(Path(folder, "data.json"), "list", round(SHAPES["list"][2] * options.scale))
            for name in ("start", "resume"):
                print(f"{name}: {seconds_to_first_step(Path(folder)):.0f} s")
        return
    print("| Shape | Examples | File | Seconds | CPU seconds | Growth | Memory |\n|---|---|---|---|---|---|---|")
    for shape in options.only.split(","):
        examples = max(4, round(SHAPES[shape][2] * options.scale))
        size, clock, cpu, memory = run(shape, examples)
        growth = "" if options.no_growth else f"{cpu / run(shape, examples // 4)[2]:.1f}"
        cells = shape, f"{examples:,}", f"{size / 2**20:,.0f} MiB", f"{clock:.1f}", f"{cpu:.1f}", growth
        print("|", " | ".join(cells), f"| {memory / 2**20:,.0f} MiB |", flush=True)


if __name__ == "__main__":
    main()
