"""What a run gets round by itself, and what it names."""

import copy
import gc
import itertools
import os
import shutil
import signal
import threading
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import loadmaster
from loadmaster import InputError, Job, RunError
from loadmaster.config.plan import Loop, Overrides, read_plan
from loadmaster.hardware.host import cpu_workers
from loadmaster.hardware.selection import Hardware
from loadmaster.launch import claims, environment, heartbeat
from loadmaster.planner.planner import PlanRequest
from loadmaster.planner.request import find_machine, open_job
from loadmaster.training import nodes, process_group
from loadmaster.training.checkpoints import Checkpoints
from loadmaster.training.planning import plan_run, smaller_plan
from loadmaster.training.resumption import Progress
from loadmaster.training.run import Run
from tests.support import command, nvml, plain, tiny
from tests.support.tuned import Case, Rank

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def data(tmp_path):
    return tiny.write_jsonl(tmp_path / "data.jsonl", tiny.sums(12))


def test_fp16_that_overflows_goes_on_in_fp32_from_that_step(model_folder, data, in_workers, tmp_path, capsys):
    in_workers(
        "import torch\n"
        "from loadmaster.training.stepper import Stepper\n"
        "step = Stepper.step\n"
        "def overflowing(self, share, number):\n"
        "    if number == 3:  # A million is past fp16, and nothing to fp32.\n"
        "        norm = self._engine.model.model.norm\n"
        "        compute = self._engine.objective.precision.compute\n"
        "        norm.register_forward_hook(lambda _, __, out: (out * 1e6).to(compute).float() / 1e6)\n"
        "    return step(self, share, number)\n"
        "Stepper.step = overflowing\n"
    )
    job = Job(method="full", batch_size=3, precision="fp16-mixed")
    run = loadmaster.train(model_folder("llama-tied"), data, job, out=tmp_path / "out", devices="cpu")
    printed = capsys.readouterr().out
    assert "fp16 overflows at step 3" in printed and "fp32 in place of fp16" in printed
    assert "resuming after step 2 of 4" in printed and run.plan.precision == "fp32"
    assert [line["step"] for line in command.metrics(run.out)] == [1, 2, 3, 4]


def test_an_fp16_loss_that_overflows_alone_changes_no_weight(model_folder):
    rank = Rank(Case(model_folder("llama-tied"), {"precision": "fp16-mixed"}))
    before, accumulate = copy.deepcopy(plain.trainable(rank.model)), rank.engine.accumulate
    rank.stepper.update.scaler.factor = 1
    rank.engine.accumulate = lambda *given: accumulate(*given) + torch.inf
    assert not rank.stepper.step(rank.shares[0]).grad_norm.isfinite()
    assert all(weight.equal(before[name]) for name, weight in plain.trainable(rank.model).items())


def test_a_hung_rank_is_named_with_its_place(model_folder, data, in_workers, tmp_path, monkeypatch, capsys):
    in_workers(
        "import os, time\n"
        "from loadmaster.training.stepper import Stepper\n"
        "step = Stepper.step\n"
        "def dawdle(self, share, number):\n"
        "    while number == 2 and os.environ['RANK'] == '1':\n"
        "        time.sleep(1)\n"
        "    return step(self, share, number)\n"
        "Stepper.step = dawdle\n"
    )
    monkeypatch.setenv(heartbeat.PATIENCE, "8")
    with pytest.raises(RunError, match=r"training hangs: .* rank 1, on CPU worker 1, is stuck in dawdle"):
        loadmaster.train(model_folder("llama-tied"), data, Job(batch_size=4), out=tmp_path / "out", devices="2xcpu")
    assert "Still waiting" in capsys.readouterr().out


def test_a_heartbeat_keeps_no_tensor_alive():
    def forward():
        activations = torch.ones(1)
        beat = threading.Thread(target=heartbeat._stack, args=(threading.get_ident(),))
        beat.start()
        beat.join()
        return weakref.ref(activations)

    gc.disable()
    try:
        assert forward()() is None
    finally:
        gc.enable()


def test_the_watchdog_minds_silence_slow_steps_and_a_suspended_job(tmp_path, monkeypatch):
    clock, told, numbers = [0.0], [], itertools.count()
    monkeypatch.setattr(heartbeat.time, "monotonic", lambda: clock[0])
    watchdog = heartbeat.Watchdog(tmp_path, cpu_workers(2, None), told.append)

    def wait(seconds, ranks, step_seconds=1):
        for _ in range(seconds):
            clock[0] += 1
            for rank in ranks:
                beat = f'{{"number": {next(numbers)}, "moves": 1, "place": "wait", "waits": true}}'
                (tmp_path / f"heartbeat-{rank}.json").write_text(beat)
            watchdog.poll(step_seconds, on_disk=False)

    wait(10, ranks=(0, 1))
    clock[0] += 3600
    wait(100, ranks=(0,))
    wait(250, ranks=(0,), step_seconds=100)
    assert told == []
    with pytest.raises(RunError, match="rank 1, on CPU worker 1, does not answer"):
        wait(10, ranks=(0,))
    monkeypatch.setenv(heartbeat.PATIENCE, "soon")
    with pytest.raises(InputError, match="LOADMASTER_HANG_SECONDS cannot be 'soon'"):
        heartbeat.Watchdog(tmp_path, (), print)


def test_a_slow_start_is_not_taken_for_a_broken_link(model_folder, data, in_workers, tmp_path, capsys):
    in_workers(
        "import os, time, torch.distributed as dist\n"
        "from loadmaster.training import group\n"
        "group._TEST_SECONDS, batch = 3, dist.batch_isend_irecv\n"
        "dist.batch_isend_irecv = lambda ops: time.sleep(4 * int(os.environ['RANK'])) or batch(ops)\n"
    )
    job = Job(steps=1)
    loadmaster.train(model_folder("llama-tied"), data, job, out=tmp_path / "out", devices="2xcpu", layout="ddp")
    assert "NCCL_P2P_DISABLE" not in capsys.readouterr().out


def test_a_driver_without_expandable_segments_gets_fixed_ones(model_folder, data, tmp_path, monkeypatch, capsys):
    def refuse(*_, **__):
        raise RuntimeError("CUDA driver error: operation not supported")

    def start(module, devices, scratch, logs, poll, added, *_):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environment.worker_environment(0, devices) | added)
            settings.append(os.environ["PYTORCH_CUDA_ALLOC_CONF"])
            patch.setattr(torch, "empty", refuse)
            process_group._check_allocator(torch.device("cuda"))

    settings = []
    nvml.install(monkeypatch, ["A10"])
    monkeypatch.setattr(nodes, "run_workers", start)
    with pytest.raises(RuntimeError, match="operation not supported"):  # So the segments were not the cause.
        loadmaster.train(model_folder("llama-tied"), data, out=tmp_path / "out")
    assert settings == ["expandable_segments:True", "expandable_segments:False"]
    assert "Trying again with fixed segments" in capsys.readouterr().out


def test_two_runs_never_take_one_gpu_unasked(model_folder, data, tmp_path, monkeypatch):
    def train(name, **options):
        with pytest.raises(EOFError):
            loadmaster.train(model_folder("llama-tied"), data, out=tmp_path / name, layout="single", **options)

    def start(module, devices, *_):
        used.append(devices[0].index)
        if len(used) == 1:
            train("second")
        elif len(used) == 2:
            with pytest.raises(RunError, match="every usable GPU is claimed by another run"):
                train("third")
            train("named", devices="0")
        raise EOFError

    used, found = [], nvml.install(monkeypatch, ["A10", "A10"])
    monkeypatch.setattr(nodes, "run_workers", start)
    train("first")
    assert used == [0, 1, 0]

    # One that is still planning holds both, and the next waits to see which it keeps.
    cards = [card for (card,) in found.gpus]
    planning = claims.RunClaims(cards, named=False, log=pytest.fail)
    monkeypatch.setattr(claims.time, "sleep", lambda _: planning.keep_only(cards[:1]))
    waiting = claims.RunClaims(cards, named=False, log=print)
    assert (planning.devices, waiting.devices) == (tuple(cards), (cards[1],))
    planning.close(), waiting.close()


def test_after_running_out_of_memory_an_older_card_stays_out(config_folder):
    source, job = open_job(str(config_folder("1b-tied")), Job(batch_size=2, max_length=2048))
    machine = find_machine(Hardware(devices="A100-40GB+T4"), print)
    request = PlanRequest(source=source, job=job, machine=machine, overrides=Overrides(), loop=Loop())
    failed = plan_run(request, print)
    smaller = smaller_plan(request, failed)
    assert (failed.precision, smaller.precision, len(smaller.devices)) == ("bf16-mixed", "bf16-mixed", 1)
    assert smaller.devices[0].peak_total_bytes < failed.devices[0].peak_total_bytes


def test_a_run_starts_only_if_the_disk_can_hold_its_result(model_folder, data, tmp_path, monkeypatch, capsys):
    def train(free_bytes, **job):
        usage = shutil.disk_usage(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free_bytes))
            loadmaster.train(model, data, Job(method="full", steps=10**5, **job), out=tmp_path / "out", devices="cpu")

    model = model_folder("llama-tied")
    checkpoint = 3 * (model / "model.safetensors").stat().st_size
    monkeypatch.setattr(nodes, "run_workers", lambda *_: signal.default_int_handler(0, None))
    with pytest.raises(RunError, match=r"of disk\.\nfix: an --out with 1 GiB free"):
        train(checkpoint // 6)
    with pytest.raises(KeyboardInterrupt):
        train(checkpoint // 2, save_every=1)
    assert "Those that have no room are skipped" in capsys.readouterr().out


def test_threads_do_not_spin_on_cores_that_others_use(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    monkeypatch.setattr("loadmaster.hardware.host.cpu_quota", lambda: None)
    for load, policy in ((0, None), (100, "PASSIVE")):
        monkeypatch.setattr("psutil.cpu_percent", lambda *_, load=load, **__: [load] * os.cpu_count())
        assert environment.worker_environment(0, cpu_workers(1, None)).get("OMP_WAIT_POLICY") == policy


def test_what_the_first_formats_stored_still_opens(model_folder, tmp_path):
    """Written under zero3 on two ranks, by the first release that had checkpoints."""
    run = Run.from_json((STORED / "run.json").read_text(), tmp_path)
    assert (run.steps, run.plan.name, run.plan.rates) == (2, "zero3", "catalogue")
    assert read_plan(STORED / "run.json") == run.plan
    rank = Rank(Case(model_folder("llama-tied"), {"method": "lora", "lora_rank": 2, "lora_targets": "q_proj"}))
    Checkpoints(tmp_path, rank.engine, rank.stepper.update.optimizer).load(STORED / "at-step-1")
    states = rank.stepper.update.optimizer.state
    assert [states[weight]["step"].item() for weight in rank.engine.parameters.values()] == [1] * 4
    # One step of Adam moves each element of B from zero by the learning rate.
    moved = torch.cat([weight.flatten() for name, weight in rank.engine.parameters.items() if "lora_B" in name])
    assert moved.abs().median().item() == pytest.approx(2e-4, rel=1e-2)
    assert replace(Progress.read(STORED / "at-step-1"), history=[]) == Progress(step=1)
