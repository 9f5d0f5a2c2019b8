"""Running the real command."""

import json
import subprocess
import sys
import time

import psutil

COMMAND = [sys.executable, "-m", "loadmaster"]


def loadmaster(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def start_endless_run(model, data, out, *flags):
    """A two-worker run that has taken a step. Returns the command's process and its workers."""
    arguments = ["train", model, data, "--out", out, "--devices", "2xcpu", "--steps", 10**6, *flags]
    process = psutil.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    deadline = time.monotonic() + 300
    while not any(
        path.stat().st_size for path in out.glob("**/metrics.jsonl") if not (path.parent / "run.json").exists()
    ):
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return process, process.children()


def have_ended(processes, seconds=0):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    deadline = time.monotonic() + seconds
    while not all(map(ended, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return all(map(ended, processes))
