"""The manual's links lead somewhere, and its commands and examples run."""

import inspect
import re
import shlex
from pathlib import Path

import pytest
import typer.main

import loadmaster
from loadmaster import cli
from tests.support import tiny

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# The hub's models, by the configs of their shape.
MODELS = {"meta-llama/Meta-Llama-3-8B-Instruct": "8b", "mistralai/Mistral-7B-v0.1": "7b", "adept/fuyu-8b": "fuyu"}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(pages):
    """But for synopses, which have brackets."""
    lines = (line for page in pages for block in blocks(page, "sh") for line in block.splitlines() if "[" not in line)
    words = (shlex.split(line, comments=True) for line in lines)
    return [tuple(each[each.index("loadmaster") + 1 :]) for each in words if "loadmaster" in each]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("command", commands(PAGES), ids=" ".join)
def test_every_command_has_real_flags(command):
    name, *arguments = command
    assert typer.main.get_command(cli._app(name)).commands[name].make_context(name, arguments).params


@pytest.mark.parametrize(
    "command",
    sorted(
        {each for each in commands([ROOT / "README.md", ROOT / "docs/symptoms.md"]) if each[0] in {"plan", "check"}}
    ),
    ids=" ".join,
)
def test_the_plans_fit_and_the_checks_find_their_fault(command, config_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    arguments = [str(config_folder(MODELS[each])) if each in MODELS else each for each in command]
    monkeypatch.setattr("sys.argv", ["loadmaster", *arguments])
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert stop.value.code == (command[0] == "check")
    assert ("too-many-processes" if command[0] == "check" else "wins because") in capsys.readouterr().out


@pytest.mark.parametrize("page", ["README.md", "docs/symptoms.md"])
def test_the_examples_that_load_a_model_run(page, model_folder, virtual_gpus, tmp_path):
    virtual_gpus("4xA6000")
    folder = model_folder("llama-untied", num_hidden_layers=4)
    for block in blocks(ROOT / page, "python"):
        if "loadmaster.load(" in block:
            exec(block, names := {"loadmaster": loadmaster, "model_id": str(folder)})
            assert names["model"].config.vocab_size == tiny.VOCABULARY and names["model"].device.type == "cuda"


def test_the_api_page_has_every_name_with_its_arguments():
    page = (ROOT / "docs/api.md").read_text()
    for name in loadmaster.__all__:
        if name.islower():
            listed = re.findall(r"(?:^|, )\**(\w+)", re.search(rf"`{name}\((.*?)\)`", page)[1])
            assert listed == list(inspect.signature(getattr(loadmaster, name)).parameters)
        else:
            assert f"`{name}`" in page
