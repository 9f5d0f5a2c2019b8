"""Runs that are cut short at seeded moments, and go on to the losses of one that was not.

    python -m tests.training.interruptions

kills a worker 20 times, and fills a real disk if this account may mount one. The test suite runs two of the kills.
"""

import contextlib
import random
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import psutil
import pytest

import loadmaster
from loadmaster import Job, RunError
from tests.support import command, plain, tiny

STEPS = 30
PLANS = [
    {"devices": "2xcpu", "layout": "zero3"},
    {"devices": "2xcpu", "layout": "pipeline"},
    {"devices": "2xcpu", "layout": "ddp"},
    {"devices": "2xcpu", "layout": "zero2"},
    {"devices": "cpu"},
]


def job(**changes):
    return Job(
        **{"method": "full", "steps": STEPS, "batch_size": 4, "lr": 1e-3, "warmup": 2, "save_every": 3} | changes
    )


def workers():
    children = psutil.Process().children()
    with contextlib.suppress(psutil.Error):
        return [child for child in children if "loadmaster.training.worker" in child.cmdline()]
    return []


@contextlib.contextmanager
def once(condition, act):
    """Call `act` from another thread as soon as `condition` holds."""
    over = threading.Event()

    def watch():
        while not over.wait(0.001):
            if condition():
                return act()
        return None

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        over.set()
        watcher.join()


def has(out, pattern):
    return lambda: any(out.glob(pattern))


def kill(model, data, out, plan, seed):
    """Even seeds strike in the middle of a save, and odd ones a moment after one. Returns the seconds to the end."""
    chance = random.Random(seed)
    step, struck = chance.choice([3, 6]), []
    moment = (
        f"checkpoints/at-step-{step}"
        if seed % 2
        else chance.choice([f"checkpoints/.at-step-{step}.partial", f"snapshots/.step-{step}.new"])
    )

    def strike():
        victim = chance.choice(workers())
        time.sleep(chance.random() * 0.05 * (seed % 2))
        victim.send_signal(signal.SIGKILL)
        struck.append(time.monotonic())

    def due():
        return has(out, moment)() or has(out, "snapshots/step-9")()  # A busy machine can miss the moment.

    with once(due, strike), pytest.raises(RunError, match="was killed"):
        loadmaster.train(model, data, job(), out=out, **plan)
    assert not workers() and not (out / "run.json").exists()
    return time.monotonic() - struck[0]


def assert_same(out, reference, exactly):
    ours, theirs = (
        [(line["step"], line["lr"], line["loss"]) for line in command.metrics(each)] for each in (out, reference)
    )
    assert ours == (theirs if exactly else [pytest.approx(line, rel=1e-4) for line in theirs])
    assert plain.distance(*(plain.trainable(plain.load(each)) for each in (out, reference))) <= 1e-5 * (not exactly)
    assert command.names(out) == command.names(reference)


def fill_a_disk(model, data, folder, reference):
    """The disk has room for one checkpoint and not for two, so the later ones are skipped."""
    (disk := folder / "disk").mkdir()
    train = " ".join([*command.COMMAND, "train", str(model), str(data), f"--out={disk}/out", "--devices=2xcpu"])
    train += f" --layout=zero3 --method=full --steps={STEPS} --batch-size=4 --lr=1e-3 --warmup=2 --save-every=3"
    script = f"mount -t tmpfs -o size=900k disk {disk} || exit 77; {train} && cp {disk}/out/*.* {folder}/filled"
    (folder / "filled").mkdir()
    finished = subprocess.run(["unshare", "-rm", "sh", "-c", script], capture_output=True, text=True)
    if finished.returncode == 77 or "unshare" in finished.stderr:
        return "not tried, since no disk can be mounted"
    assert finished.returncode == 0 and "is skipped" in finished.stdout, finished
    assert plain.distance(*(plain.trainable(plain.load(each)) for each in (folder / "filled", reference))) <= 1e-5
    return "skipped what had no room, and finished"


def main():
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        data = tiny.write_jsonl(folder / "data.jsonl", tiny.sums(18))
        steady = tiny.save_model("llama-tied", folder / "steady")
        noisy = tiny.save_model("llama-tied", folder / "noisy", attention_dropout=0.3)
        loadmaster.train(steady, data, job(), out=folder / "reference", devices="cpu")
        for place, plan in enumerate(PLANS):
            loadmaster.train(noisy, data, job(), out=folder / f"reference-{place}", **plan)
        lines = []
        for seed in range(20):
            out, place, dropout = folder / f"out-{seed}", seed % len(PLANS), seed < 10
            model, then = (noisy, place) if dropout else (steady, (place + 1 + seed % 4) % len(PLANS))
            seconds = kill(model, data, out, PLANS[place], seed)
            loadmaster.train(model, data, job(), out=out, **PLANS[then])
            assert_same(out, folder / (f"reference-{place}" if dropout else "reference"), exactly=dropout)
            lines.append(f"kill {seed}: {PLANS[place]} ended in {seconds:.2f} s, and resumed as {PLANS[then]}")
        print(*lines, f"full disk: {fill_a_disk(steady, data, folder, folder / 'reference')}", sep="\n")


if __name__ == "__main__":
    main()
