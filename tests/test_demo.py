"""The README's first command, on a real pretrained model."""

import json
import re
import shlex
from pathlib import Path

import peft
import pytest
import torch
import transformers

from loadmaster import InputError
from loadmaster.config.pretrained.hub import fetch
from tests.support import command, plain

ROOT = Path(__file__).parent.parent


def test_the_demo_learns_its_format(tmp_path):
    script = (ROOT / "scripts/demo").read_text().replace("\\\n", "")
    arguments = shlex.split(re.search(r'bin/loadmaster (.*) "\$@"', script)[1])
    try:
        fetch(arguments[1], "config.json")
    except InputError:
        pytest.skip("the hub cannot be reached")
    finished = command.loadmaster(*arguments, "--out", tmp_path, "--devices", "2xcpu", cwd=ROOT)
    assert finished.returncode == 0, finished.stderr
    before, *_, after = json.loads((tmp_path / "run.json").read_text())["evaluations"]
    assert after["loss"] < before["loss"] / 2

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    question = "Write a log entry for this event.\n\nThe Puffin docked at berth 9 at 05:30 with 12 horses."
    unseen = [
        plain.tokenize(tokenizer, {"question": question, "answer": "05:30 | PUFFIN | arrived, berth 9 | 12 horses"})
    ]
    with torch.no_grad():
        tuned = plain.loss_of(model, unseen)
        with model.disable_adapter():
            assert tuned < plain.loss_of(model, unseen) / 2
