import re
from pathlib import Path

import pytest

from loadmaster import Job
from loadmaster.config.plan import Overrides
from loadmaster.data.summary import DataSummary
from loadmaster.hardware.host import cpu_workers
from loadmaster.planner.defaults import default_plan
from loadmaster.training.events import Loaded, Prepared, Step
from loadmaster.training.progress import ProgressView


@pytest.mark.parametrize("terminal", [False, True])
def test_loss_speed_and_time_left(terminal, capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    if terminal:
        monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    job = Job(method="full", max_length=9).with_defaults()
    plan = default_plan(job, cpu_workers(2, None), Overrides())
    data = [DataSummary("[/red] :smile:.csv", ["a -> b"], examples=40, cut=3, unlabelled=1)]
    with ProgressView() as view:
        view(
            Prepared(
                model="m", job=job, plan=plan, data=data, examples=40, held_out_examples=0, steps=32, folder=Path()
            )
        )
        view(Loaded(trainable_parameters=5, packed=True, chunked=True))
        view(Step(step=1, epoch=0.1, loss=1.5, grad_norm=1.0, lr=0.1, tokens=3000, seconds=2.0))
    shown = capsys.readouterr().out
    assert ("\x1b[" in shown) == terminal
    shown = re.sub(r"\x1b\[[\d;?]*\w", "", shown)
    assert "[/red] :smile:.csv" in shown and "3 cut at --max-length 9; 1 left out" in shown
    assert "loss 1.5000  1,500 tokens/s  0:01:02 left" in shown
