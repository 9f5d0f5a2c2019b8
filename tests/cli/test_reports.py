import sys

import pytest

from loadmaster import cli
from loadmaster.rehearsal import driver


@pytest.mark.parametrize("flag", ["--report", "--html"])
def test_a_rehearsal_never_writes_over_a_file_of_the_users(flag, tmp_path, monkeypatch, capsys):
    (mine := tmp_path / "train.json").write_text('{"version": 1, "ok": true}')
    monkeypatch.setattr(driver, "rehearse", lambda *_, **__: pytest.fail("it rehearsed"))
    monkeypatch.setattr(sys, "argv", ["loadmaster", "rehearse", flag, str(mine), "train.py"])
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert stop.value.code == 2 and "did not write" in capsys.readouterr().err
    assert mine.read_text() == '{"version": 1, "ok": true}'
