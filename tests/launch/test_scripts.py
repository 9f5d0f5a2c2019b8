"""`loadmaster launch`: what it decides, on a machine that is made up, and real runs on CPU workers."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from loadmaster import InputError, RunError
from loadmaster.launch import claims
from loadmaster.launch.scripts import LaunchRequest, prepare
from tests.support import nvml
from tests.support.command import COMMAND, have_ended, loadmaster

STEP = {"SLURM_JOB_ID": "5", "SLURM_STEP_ID": "0", "SLURM_NNODES": "2", "SLURM_NODELIST": "n[3-4]", "SLURM_NODEID": "1"}
LINGERS = """
import os, signal, subprocess, sys, time
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
signal.signal(signal.SIGUSR1, lambda *_: print("heard", flush=True))
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("stopped", flush=True)))
print(os.getpid(), child.pid, os.environ["MASTER_PORT"], flush=True)
time.sleep(600)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text("")
    return tmp_path / "train.py"


@pytest.fixture
def start(script):
    with contextlib.ExitStack() as held:
        yield lambda environment=None, **request: held.enter_context(
            prepare(LaunchRequest(script=str(script), **request), environment or {}, print)
        )


def test_the_free_cards_of_the_visible_set(start, monkeypatch):
    nvml.install(monkeypatch, ["RTX4090"] * 4, taken=[2])
    found = start({"CUDA_VISIBLE_DEVICES": "1,2,3", "OMP_NUM_THREADS": "3"}, arguments=("a b",))
    line = found.command_line()
    assert line.startswith(
        "CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=1,3 NCCL_P2P_DISABLE=1 NCCL_IB_DISABLE=1 "
    )
    assert "--nproc_per_node=2" in line and line.endswith(" 'a b'") and "OMP" not in line and found.check.findings == []


def test_two_launches_never_take_the_same_cards(start, script, monkeypatch):
    nvml.install(monkeypatch, ["A6000"] * 3)
    monkeypatch.setattr(claims, "POLL_SECONDS", 0.01)
    waiting, got = threading.Event(), []

    def wait_for_two():
        with prepare(LaunchRequest(script=str(script), count=2, wait=True), {}, lambda _: waiting.set()) as late:
            got.extend(late.devices)

    with prepare(LaunchRequest(script=str(script), count=2), {}, print) as first:
        assert [card.index for card in first.devices + start().devices] == [0, 1, 2]
        with pytest.raises(RunError, match="claimed by another launch"):
            start(devices="0")
        thread = threading.Thread(target=wait_for_two)
        thread.start()
        assert waiting.wait(60) and not got
    thread.join()
    assert got == first.devices


def test_only_what_slurm_granted(start, monkeypatch):
    nvml.install(monkeypatch, ["T4"] * 4)
    assert start({"SLURM_JOB_ID": "5", "SLURM_JOB_GPUS": "2,3"}).variables["CUDA_VISIBLE_DEVICES"] == "2,3"


def test_a_count_prefers_like_cards(start, monkeypatch):
    nvml.install(monkeypatch, ["H100", "T4", "A6000", "A6000"])
    assert [card.index for card in start(count=2).devices] == [2, 3]


def test_several_machines(start):
    arguments = start(STEP, devices="2xcpu").arguments
    assert arguments[:5] == [
        "--nproc_per_node=2",
        "--nnodes=2",
        "--node_rank=1",
        "--master_addr=n3",
        "--master_port=20005",
    ]
    assert "--master_port=1234" in start(devices="cpu", nodes=2, node_rank=1, rendezvous="head:1234").arguments


@pytest.mark.parametrize(
    ("environment", "asked", "error", "message"),
    [
        ({}, {"devices": "2xA6000"}, InputError, "describes a machine"),
        ({"CUDA_VISIBLE_DEVICES": "1"}, {"devices": "0"}, InputError, "the visible GPUs are 1"),
        ({"CUDA_VISIBLE_DEVICES": "7"}, {}, RunError, "no GPU is visible"),
        ({}, {"count": 3, "wait": True}, RunError, "more than the 2 visible"),
        ({}, {"nodes": 2}, InputError, "--node-rank N --rendezvous HOST"),
        (STEP | {"SLURM_LOCALID": "1"}, {}, InputError, "--ntasks-per-node=1"),
        (
            STEP | {"SLURM_STEP_ID": "", "SLURM_NODEID": "0", "SLURM_JOB_GPUS": "0,1"},
            {},
            InputError,
            "only on the first",
        ),
    ],
)
def test_refused(environment, asked, error, message, start, monkeypatch):
    nvml.install(monkeypatch, ["T4"] * 2)
    with pytest.raises(error, match=message):
        start(environment, **asked)


def test_an_error_stops_the_launch_and_a_dry_run_starts_nothing(script):
    script.write_text(f"open({str(script.with_name('ran'))!r}, 'w')")
    environment = os.environ | {"MACHINE": json.dumps({"names": ["T4"] * 2}), "CUDA_VISIBLE_DEVICES": "0,1"}
    refused, dry = (
        subprocess.run(
            [sys.executable, "-m", "tests.support.nvml", "launch", *map(str, arguments)],
            env=environment,
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
        )
        for arguments in ([script, "--bf16"], ["--dry-run", script])
    )
    assert refused.returncode == 1 and "bf16-unsupported" in refused.stderr
    assert dry.returncode == 0 and "torchrun --nproc_per_node=2" in dry.stdout
    assert not script.with_name("ran").exists()


def test_a_failed_run_passes_on_its_status_and_is_explained(script):
    script.write_text(
        "import datetime, os, sys, time, traceback, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "total = torch.ones(1)\n"
        "dist.all_reduce(total)\n"
        "os.write(1, f'{sys.argv[1:]} {total.item()} '.encode())\n"
        "if dist.get_rank() == 1:\n"
        "    time.sleep(60)\n"
        "try:\n"
        "    dist.monitored_barrier(timeout=datetime.timedelta(seconds=1))\n"
        "except RuntimeError:\n"
        "    traceback.print_exc()\n"
        "    os._exit(7)\n"
    )
    finished = loadmaster("launch", "--devices", "2xcpu", script, "--count", "a b")
    assert finished.returncode == 7 and "['--count', 'a b'] 2.0" in finished.stdout
    assert finished.stderr.count("error [collective-timeout]") == 1


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_it_listens_on_loopback_passes_on_signals_and_leaves_nothing(stop, script):
    script.write_text(LINGERS)
    with psutil.Popen([*COMMAND, "launch", "--devices", "cpu", script], stdout=subprocess.PIPE, text=True) as process:
        try:
            *pids, port = map(int, process.stdout.readline().split())
            family = process.children(recursive=True)
            sockets = [each for member in (process, *family) for each in member.net_connections()]
            assert {tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN} == {("127.0.0.1", port)}
            process.send_signal(signal.SIGUSR1)
            assert process.stdout.readline() == "heard\n"
        finally:
            process.send_signal(stop)
        assert process.stdout.read() == "stopped\n"
        assert process.wait() == (143 if stop == signal.SIGTERM else -stop)
    assert set(pids) <= {member.pid for member in family} and have_ended(family, 30)
