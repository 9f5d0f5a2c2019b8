import pytest
from typer.testing import CliRunner

from loadmaster import cli
from tests.support import media
from tests.support.tiny import write_jsonl


@pytest.fixture
def dry_run(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def dry_run(model, rows, *flags):
        data = write_jsonl(tmp_path / "d.jsonl", rows)
        result = CliRunner().invoke(cli._app("train"), ["train", str(model), str(data), "--dry-run", *flags])
        assert result.exit_code == 0, result.exception
        assert not (tmp_path / "out").exists()
        return result.stdout

    return dry_run


def test_trained_tokens_are_marked_and_text_stays_text(dry_run, model_folder):
    rows = [{"prompt": "[bold]NA\x1b[2J", "completion": "007"}, {"prompt": "a", "completion": None}]
    shown = dry_run(model_folder("llama-tied"), rows, "--devices", "8xA6000")
    assert "<|start|>user\n[bold]NA\\x1b[2J<|end|>\n<|start|>assistant\n⟦007<|end|>⟧" in shown
    assert "1 left out for an empty cell" in shown and "example 1: 35 tokens, 4 trained" in shown


def test_both_sides_of_an_encoder_decoder(dry_run, model_folder):
    shown = dry_run(model_folder("t5"), [{"en": "Yes", "de": "Ja"}] * 4, "--source-prefix", "to German: ")
    assert shown.count("source: to German: Yes</s>\ntarget: ⟦Ja</s>⟧") == 3


def test_an_images_tokens_are_counted(dry_run, tmp_path):
    image = media.write_image(tmp_path / "cat.png")
    shown = dry_run(media.save_model("llava", tmp_path / "model"), [{"image": "cat.png", "caption": "a cat"}])
    assert f"image: {image}\n<|start|>user\n<image>×16\n<|end|>\n<|start|>assistant\n⟦a cat<|end|>⟧" in shown
