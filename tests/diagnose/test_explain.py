import itertools
import json
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadmaster import InputError
from loadmaster.diagnose.explaining import LogReader, explain
from loadmaster.diagnose.faults import FAULTS
from tests.diagnose import manual
from tests.diagnose.launches import LAUNCHES
from tests.diagnose.logs import LOGS, LOST, RESIDUAL, SHAPE, TIMEOUT, TOKEN, WRAPPER, apart, full, smi, trace

FAILING = [pytest.param(code, *case, id=f"{code}-{at}") for code in LOGS for at, case in enumerate(LOGS[code][0])]
NEAR = [pytest.param(code, log, id=f"{code}-{at}") for code in LOGS for at, log in enumerate(LOGS[code][1])]


def read(*pieces):
    reader = LogReader()
    for piece in pieces:
        reader.feed(piece)
    return reader.finish()


@pytest.mark.parametrize(("code", "log", "words"), FAILING)
def test_the_root_cause_is_said_once_however_the_log_was_saved(code, log, words):
    first, *rest = findings = explain(log).findings
    assert first.code == code and words in first.message
    assert all(each.severity == "warning" and each.code != code for each in rest)
    coloured = "".join(f"\x1b[1;31m{line}\x1b[0m\r\n" for line in log.split("\n"))
    assert (
        read(b"\xef\xbb\xbf\xff\x00 50%|\xe2\x96| 1/2\r", coloured.replace("CUDA ", "CUDA\xa0").encode()).findings
        == findings
    )


@pytest.mark.parametrize(("code", "log"), NEAR)
def test_a_near_miss_is_silent(code, log):
    assert code not in [finding.code for finding in explain(log).findings]


def test_every_fault_has_examples_and_a_usable_cue():
    assert {code for code, fault in FAULTS.items() if fault.symptoms or fault.table} == set(LOGS)
    assert {code for code, fault in FAULTS.items() if fault.check} == {*LAUNCHES, "busy-device"}
    assert [each.pattern for fault in FAULTS.values() for each in fault.symptoms if len(each.cue) < 6] == []
    assert {code for fault in FAULTS.values() for code in fault.causes} <= set(FAULTS)


def test_the_page_of_faults_is_current():
    assert (Path(__file__).parents[2] / "docs/faults.md").read_text() == manual.page()


@pytest.mark.parametrize(
    "prefix", ["[rank{}]: ", "[default{}]:", " {}: ", "node7: [rank{}]: ", "[1,{}]<stderr>:", "job-1  | [rank{}]: "]
)
def test_interleaved_ranks_keep_their_own_frames(prefix):
    logs = [
        full("transformers/trainer.py _save_checkpoint save()"),
        trace("", "torch/optim/adam.py step f()", "a.py b c"),
    ]
    ranks = [[prefix.format(rank) + line for line in log.splitlines()] for rank, log in zip((1, 0), logs, strict=True)]
    (finding,) = explain(
        "\n".join(itertools.chain(*itertools.zip_longest(*ranks, fillvalue=""))).replace("GPU 0", "GPU 1")
    ).findings
    assert "at save" in finding.message and (finding.file, finding.line) == ("/work/train.py", 40)


def test_a_process_in_a_container_is_not_its_own_neighbour():
    log = (
        full()
        .replace("Including non-PyTorch memory, this process has", "Process 9 has")
        .replace("2.10 GiB", "22.9 GiB")
    )
    assert [finding.code for finding in explain(log).findings] == ["out-of-memory"]


def test_an_unknown_error_is_shown_and_not_its_echoes():
    found = explain(LOST + trace("KeyError: 'text'", rank=1) + TIMEOUT + WRAPPER)
    assert (found.findings, found.first_error) == ([], "KeyError: 'text'")
    assert explain("all is well\n").first_error is None
    with pytest.raises(InputError, match="cannot be read"):
        explain(Path("gone.log"))


@pytest.mark.parametrize(
    "form",
    [
        "{}",
        "token={}",
        "--hf_token {}",
        "{{'api_key': '{}'}}",
        "Authorization: Bearer {}",
        "https://me:{}@host/x",
        "login('{}')",
    ],
)
@pytest.mark.parametrize(
    "secret", [TOKEN, "0a1b2c3d4e" * 4, "sk-proj-" + "Zz9" * 9, "xoxb-1234567890-abcdefghij", "correct-horse"]
)
def test_no_secret_is_repeated(form, secret):
    text = form.format(secret if form != "{}" or secret != "correct-horse" else "")
    for log in (trace(f"OSError: refused {text}"), apart(f"mine.py f call({text})").replace("main()", text)):
        printed = json.dumps(explain(log).to_dict())
        assert "Error" in printed and secret[3:12] not in printed


@settings(max_examples=15)
@given(st.integers(0, 70_000), st.integers(1, 40_000))
def test_the_result_does_not_depend_on_how_the_log_arrives(lead, step):
    log = b"." * lead + b"\n" + apart(RESIDUAL).replace("same", "\x1b[31msame").encode() + b"step\n" * 9000
    found = read(*(log[at : at + max(step, 7)] for at in range(0, len(log), max(step, 7))))
    assert found == explain(apart(RESIDUAL))


@pytest.mark.parametrize(
    ("alike", "real", "after"),
    [
        (lambda _: SHAPE % "8, 4096", SHAPE % "0", True),  # A line that repeats hides nothing, wherever it stands.
        (lambda word: (SHAPE % "8, 4096").replace(".q.", f".{word}."), SHAPE % "0", False),
        (lambda word: f"size mismatch for {word}\n" * 40, SHAPE % "0", False),
    ],
)
@pytest.mark.parametrize("rest", [0, 2**20])
def test_a_message_is_found_behind_many_that_look_like_it(alike, real, after, rest):
    many = "".join(alike("".join(word)) + "\n" for word in itertools.product("abcdefghijklmn", repeat=3))
    log = f"{many}{real}\n{many * after}" + "step 1 of many, and nothing else to say about it\n" * (rest // 50)
    assert [finding.code for finding in explain(log).findings] == ["empty-adapter"]


def test_a_table_is_an_error_only_alone_and_for_one_job():
    def severities(log):
        return [finding.severity for finding in explain(log).findings]

    cards = [(13224, 40), (23000, 73)]
    table = smi(cards, [(0, 71, 13210), (1, 71, 22990)])
    assert severities(table) == ["error"]
    assert severities(table + trace("KeyError: 'text'")) == ["warning"]
    assert severities(smi(cards, [(0, 71, 13210), (1, 9000, 22990)])) == ["warning"]


def test_a_port_that_was_only_warned_of_is_no_error():
    assert explain("[W socket.cpp:1] failed to bind to [::]:29400 (errno: 98 - Address already in use).\nstep 1\n").ok


def test_an_endless_line_is_streamed():
    tracemalloc.start()
    found = read(
        *itertools.repeat(b"exitcode  Error: [rank1 MiB / " * 2000 + b" " * 2**19, 40), b"\n" + full().encode()
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [finding.code for finding in found.findings] == ["out-of-memory"] and peak < 10 * 2**20
