import json
import os
import subprocess
import sys

import pytest

from tests.diagnose.logs import RESIDUAL, apart
from tests.support.command import loadmaster

CASE = "CUDA_VISIBLE_DEVICES=1,2,3,4 accelerate launch --num_processes=8 train.py"
PLAIN = {name: value for name, value in os.environ.items() if name not in {"NO_COLOR", "FORCE_COLOR", "TERM"}}


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["check", CASE, "--devices", "8xA100-80GB"], "too-many-processes"),
        (["check", "--devices", "8xA100-80GB", *CASE.split()], "too-many-processes"),
        (["explain", "-"], "device-mismatch"),
    ],
)
def test_json_comes_with_status_1_and_without_torch(arguments, code):
    command = [sys.executable, "-X", "importtime", "-m", "loadmaster", *arguments, "--json"]
    finished = subprocess.run(command, input=apart(RESIDUAL), capture_output=True, text=True)
    first = json.loads(finished.stdout)["findings"][0]
    assert (finished.returncode, first["code"], first["severity"]) == (1, code, "error") and first["fix"]
    unneeded = {"torch", "numpy", "rich", "loadmaster.cli.flags", *["pynvml", "psutil"] * (arguments[0] == "explain")}
    assert not unneeded & {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}


def test_a_narrow_terminal_a_pipe_and_no_color():
    def printed(**variables):
        return loadmaster("check", CASE, "--devices", "8xA100-80GB", env=PLAIN | {"COLUMNS": "40"} | variables).stdout

    piped, coloured = printed(), printed(FORCE_COLOR="1", TERM="xterm")
    assert "\x1b" not in piped and "only 4 GPUs are visible (CUDA_VISIBLE_DEVICES=1,2,3,4). Ranks 4-7" in piped
    assert "31m" in coloured and "31m" not in printed(FORCE_COLOR="1", TERM="xterm", NO_COLOR="1")
    assert [line.strip() for line in coloured.splitlines() if len(line) > 55] == [CASE.replace("=8", "=4")]


def test_an_unknown_error_and_a_missing_log(tmp_path):
    unknown = loadmaster("explain", input="KeyError: '[bold]text'\n")
    assert unknown.returncode == 0 and "No known fault" in unknown.stdout and "KeyError: '[bold]text'" in unknown.stdout
    assert loadmaster("explain", tmp_path / "gone.log").returncode == 2


def test_version_and_completion():
    assert loadmaster("--version").stdout.startswith("loadmaster 0.")
    asking = {"_LOADMASTER_COMPLETE": "complete_bash", "COMP_WORDS": "loadmaster launch --dry", "COMP_CWORD": "2"}
    assert loadmaster(env=os.environ | asking).stdout.split() == ["--dry-run"]
