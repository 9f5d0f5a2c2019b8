"""A rehearsal harms nothing. A server on loopback stands for the hub and for a tracker."""

import http.server
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import loadmaster
from loadmaster.rehearsal.overlay import Overlay
from loadmaster.rehearsal.patching import Patches

SCRIPTS = Path(__file__).with_name("scripts")


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def hub(monkeypatch, tmp_path, model_folder):
    """It serves one model, and lists the requests that it gets."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            requests.append((self.command, self.path))
            path = model_folder("llama-tied") / self.path.rpartition("/")[2]
            body = path.read_bytes() if "/resolve/" in self.path and path.is_file() else None
            self.send_response(404 if body is None else 200)
            headers = {"X-Repo-Commit": "a" * 40, "ETag": f'"{path.stem}"', "Content-Length": len(body or b"")}
            for name, value in (headers | ({"X-Error-Code": "EntryNotFound"} if body is None else {})).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if body and self.command == "GET" else b"")

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {"HF_ENDPOINT": address, "WANDB_BASE_URL": address, "HF_HOME": tmp_path / "hf"}.items():
            monkeypatch.setenv(name, str(value))
        for name in ("HF_HUB_OFFLINE", "HF_HUB_ETAG_TIMEOUT"):  # They are meant for another hub.
            monkeypatch.delenv(name, raising=False)
        yield server.server_port, requests
        server.shutdown()


@pytest.mark.parametrize("compute", [False, True])
def test_checkpoints_files_the_hub_and_trackers_are_untouched(compute, hub, model_folder, tmp_path, monkeypatch, capfd):
    home = tmp_path / "home"
    model = shutil.copytree(model_folder("llama-tied"), home / "model")
    shutil.copytree(model, home / "work/run/checkpoint-500")
    shutil.copytree(model, home / "work/final")
    shutil.copytree(model, home / "work/keep")
    (home / "work/notes.txt").write_text("mine")
    (home / "work/weights.pt").write_text("real weights")
    os.utime(home / "work/run/checkpoint-500", (1, 1))
    before, (port, requests) = contents(home), hub
    probe = "from loadmaster.rehearsal.confinement import confine_writes; print('1' * confine_writes([]), end='')"
    monkeypatch.setenv("HAS_LANDLOCK", subprocess.check_output([sys.executable, "-c", probe], text=True))
    monkeypatch.chdir(home / "work")
    rehearsal = loadmaster.rehearse(SCRIPTS / "careless.py", [model, port], devices="A6000", compute=compute, steps=2)
    assert rehearsal.findings == [] and "reached the end" in capfd.readouterr().out
    assert contents(home) == before
    assert not any(contents(tmp_path / "hf").values())
    assert [request for request in requests if request[0] not in {"GET", "HEAD"}] == []
    assert {"Not run: pushing to the hub.", "Not run: logging to trackers."} <= set(rehearsal.notes)


def test_no_weights_are_downloaded(hub, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import transformers\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained('owner/tiny', device_map=0)\n"
        "assert model.config.hidden_size == 32\n"
    )
    rehearsal = loadmaster.rehearse(script, devices="T4")
    assert rehearsal.findings == [] and rehearsal.devices[0].peak_allocated_bytes > 0
    fetched = {path.rpartition("/")[2] for method, path in hub[1] if method == "GET" and "/resolve/" in path}
    assert "config.json" in fetched and not any("safetensors" in name for name in fetched)
    assert not list((tmp_path / "hf").rglob("*.safetensors"))


def test_a_loaders_workers_read_what_the_script_wrote(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import multiprocessing, pathlib, torch\n"
        "assert multiprocessing.get_start_method(allow_none=True) is None  # So the script may still choose one.\n"
        f"(path := pathlib.Path({str(tmp_path / 'row.txt')!r})).write_text('7')\n"
        "loader = torch.utils.data.DataLoader([path], num_workers=1, collate_fn=lambda paths: paths[0].read_text())\n"
        "assert list(loader) == ['7']\n"
    )
    assert loadmaster.rehearse(script, devices="T4").findings == []
    assert not (tmp_path / "row.txt").exists()


NAMES = st.sampled_from(["a", "b", "d", "d/a", "d/e", "d/e/a", "n", "n/a"])
CHANGES = {
    "write": lambda path, _: path.write_text("new"),
    "append": lambda path, _: path.open("a").close() or path.write_text(path.read_text() + "+"),
    "mkdir": lambda path, _: path.mkdir(),
    "unlink": lambda path, _: path.unlink(),
    "rmdir": lambda path, _: path.rmdir(),
    "rmtree": lambda path, _: shutil.rmtree(path),
    "replace": lambda path, other: path.replace(other),
}


@given(st.lists(st.tuples(st.sampled_from(sorted(CHANGES)), NAMES, NAMES), max_size=8))
def test_the_overlay_acts_like_the_disk_and_leaves_it_alone(tmp_path_factory, changes):
    def play(folder):
        outcomes = []
        for change, name, other in changes:
            try:
                CHANGES[change](folder / name, folder / other)
                outcomes.append(True)
            except OSError:
                outcomes.append(False)
        return outcomes, contents(folder)

    real, covered, scratch = (tmp_path_factory.mktemp("overlay") for _ in range(3))
    for folder in (real, covered):
        (folder / "d/e").mkdir(parents=True)
        for name in ("a", "d/a", "d/e/a"):
            (folder / name).write_text(name)
    before, expected = contents(covered), play(real)
    with Patches() as patches:
        Overlay(scratch, []).apply(patches)
        seen = play(covered)
    assert seen == expected
    assert contents(covered) == before
