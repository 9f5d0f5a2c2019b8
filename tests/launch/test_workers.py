"""A failure is shown once, as its cause, and no process outlives the command."""

import ipaddress
import shutil
import signal

import pytest

from loadmaster.config.ownership import RECORD, files_in, write_record
from loadmaster.hardware.host import cpu_workers
from loadmaster.launch.environment import worker_environment
from loadmaster.launch.failures import first_cause, write_report
from tests.support import command
from tests.support.tiny import sums, write_jsonl

DEVICES = cpu_workers(3, None)


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "d.jsonl", sums(8))


@pytest.fixture
def endless(model_folder, data, tmp_path):
    """It is replacing an earlier result, which must survive."""
    out = shutil.copytree(model_folder("qwen2"), tmp_path / "out")
    write_record(out / RECORD, files_in(out))
    earlier = {path: path.read_bytes() for path in out.iterdir()}
    process, workers = command.start_endless_run(model_folder("llama-tied"), data, out, "--overwrite")
    yield process, workers
    for each in (process, *workers):
        if not command.have_ended([each]):
            each.kill()
    assert {path: path.read_bytes() for path in earlier} == earlier
    assert not (out / "run.json").exists()


def test_a_killed_worker(endless):
    process, workers = endless
    assert len(workers) == 2
    addresses = [each.laddr.ip for one in (process, *workers) for each in one.net_connections()]
    assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses)
    next(worker for worker in workers if worker.environ()["RANK"] == "1").kill()
    problem, _ = process.communicate(timeout=120)[1].splitlines()
    assert problem.startswith("error: CPU worker 1 was killed (SIGKILL)")
    assert process.returncode == 1 and command.have_ended(workers)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 1), (signal.SIGKILL, -9)])
def test_workers_end_with_the_command(number, status, endless, tmp_path):
    process, workers = endless
    process.stdout.close()  # As `tee` does, which hears the same Ctrl-C.
    process.send_signal(number)
    assert "Traceback" not in process.stderr.read()
    assert process.wait(120) == status
    assert any(tmp_path.glob("out/incoming-1/checkpoints/at-step-*")) == (number != signal.SIGKILL)
    assert command.have_ended(workers, seconds=60 if number == signal.SIGKILL else 0)


def test_an_error_on_every_worker_is_shown_once(model_folder, data, tmp_path):
    flags = ["--devices", "2xcpu", "--out", tmp_path / "out", "--method", "full", "--lr", "1e30", "--steps", 9]
    finished = command.loadmaster("train", model_folder("llama-tied"), data, *flags)
    problem, fix = finished.stderr.splitlines()
    assert problem.startswith("error: training diverged at step") and fix == "fix: lower --lr from 1e+30."
    assert finished.returncode == 1
    assert command.names(tmp_path / "out") == [f"logs/{RECORD}", "logs/rank-0.log", "logs/rank-1.log", "metrics.jsonl"]


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (IndexError("index out of range"), "CPU worker 2 failed: IndexError: index out of range\nfix: see "),
        (RuntimeError("CUDA out of memory. Tried 2 GiB"), "CPU worker 2 ran out of memory: RuntimeError: CUDA"),
        (OSError(28, "No space left on device"), "the disk is full"),
    ],
)
def test_the_cause_is_told_and_not_what_followed(error, told, tmp_path):
    write_report(tmp_path, 0, RuntimeError("Connection closed by peer [127.0.0.1]"))
    write_report(tmp_path, 2, error)
    assert str(first_cause(tmp_path, {0: 1, 1: -signal.SIGTERM, 2: 1}, DEVICES, tmp_path)).startswith(told)


def test_cpu_workers_see_no_gpu_and_keep_the_users_tuning(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    environment = worker_environment(1, DEVICES)
    assert "OMP_NUM_THREADS" not in environment
    assert (environment["RANK"], environment["WORLD_SIZE"], environment["CUDA_VISIBLE_DEVICES"]) == ("1", "3", "")
