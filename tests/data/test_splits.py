import json
import shutil
from pathlib import Path

import datasets
import pytest

from loadmaster import InputError, Job
from loadmaster.data.readers.splits import choose_parts
from tests.data.helpers import pairs
from tests.support.tiny import sums, write_jsonl

STORED_RUN = Path(__file__).parent.parent / "training" / "stored" / "run.json"


def fill(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"step": 1, "prompt": "Q", "completion": "A"}\n')
    return folder


def chosen(folder, **options):
    """What is trained on, what is held out, and the notices."""
    notices = []
    sides = choose_parts(str(folder), Job(**options), notices.append)
    told = [" ".join(part.name for part in parts) for parts in sides] + [" ".join(notices)]
    return tuple(text.replace(f"{folder}/", "").replace(f"{folder} ", "") for text in told)


@pytest.mark.parametrize(
    ("train", "held_out", "left_out"),
    [
        ("sft_training.jsonl", "sft_training_val.jsonl", "sft_training_test.jsonl"),
        ("sft_training_train.jsonl", "sft_training_val.jsonl", "sft_training_test.jsonl"),
        ("web-dev-train.jsonl", "web-dev-val.jsonl", ""),
        ("qa_train_clean.jsonl", "qa_dev_clean.jsonl", "qa_test_clean.jsonl"),
        ("TrainData.csv", "ValData.csv", "TestData.csv"),
        ("cooking.jsonl train_schedules.jsonl", "", ""),
        ("contest.jsonl devices.jsonl latest.jsonl", "", ""),
        ("a.jsonl b.jsonl", "held-out.jsonl", "test.jsonl.zst"),
        ("train/web-dev-questions.jsonl", "validation/training_tips.jsonl", "test/a.jsonl"),
        ("training/train.jsonl", "training/val.jsonl", "training/test/a.jsonl"),
        ("train.jsonl", "", "gsm8k_test.jsonl"),
        ("train_full.jsonl", "val_en.jsonl", "test_small.jsonl"),
        ("train.md", "val.md", "test.md"),
        (
            "data/train-00000-of-00002-a1.parquet data/train-00001-of-00002-b2.parquet",
            "",
            "data/test-00000-of-00001.parquet",
        ),
        ("web-dev-questions.jsonl", "", ""),
        ("config.json license-plates.txt logs/chat.jsonl metrics.jsonl run.json snapshots/a.md", "", ""),
    ],
)
def test_names_decide_the_split(train, held_out, left_out, tmp_path):
    notice = f"neither trained on nor held out: {left_out}." if left_out else ""
    assert chosen(fill(tmp_path, f"{train} {held_out} {left_out}")) == (train, held_out, notice)


@pytest.mark.parametrize(
    ("clear", "doubtful"),
    [
        ("cooking.jsonl", "web-dev-questions.jsonl"),
        ("train.jsonl", "web-dev-questions.jsonl"),
        ("cooking.jsonl", "blood_test.jsonl"),
        ("cooking.jsonl", "web-dev/a.jsonl"),
        ("install.md", "testing.md"),
        ("install.md", "dev/setup.md"),
        ("train.jsonl", "extra.jsonl"),
        ("train.jsonl", "train_val.jsonl"),
        ("train.jsonl", "trainval.jsonl"),
        ("train/a.jsonl", "test/train.jsonl"),
    ],
)
def test_doubt_is_refused_and_both_ways_out_work(clear, doubtful, tmp_path):
    fill(tmp_path, f"{clear} {doubtful}")
    with pytest.raises(InputError, match=rf"(?s)whether to train on \S*{doubtful},.*--train-split train\+other"):
        chosen(tmp_path)
    assert set(chosen(tmp_path, train_split="train+other")[0].split()) == {clear, doubtful}
    assert chosen(tmp_path, train_split="train") == (clear, "", f"neither trained on nor held out: {doubtful}.")


def test_test_files_alone_are_trained_on_only_by_name(tmp_path):
    with pytest.raises(InputError, match="--train-split test"):
        chosen(fill(tmp_path, "test.jsonl"))
    assert chosen(tmp_path, train_split="test") == ("test.jsonl", "", "")


def test_a_file_that_a_flag_holds_out_is_not_trained_on(tmp_path):
    fill(tmp_path, "a.jsonl b.jsonl")
    assert chosen(tmp_path, eval_data=str(tmp_path / "b.jsonl")) == ("a.jsonl", "b.jsonl", "")
    assert chosen(tmp_path, eval_split="b") == ("a.jsonl", "b.jsonl", "")


def test_the_splits_of_a_hub_data_set(tmp_path):
    names = ["train_gen", "train_sft", "test_sft"]
    datasets.DatasetDict({name: datasets.Dataset.from_list(sums(2)) for name in names}).save_to_disk(tmp_path / "saved")
    files = fill(tmp_path / "clone", " ".join(f"data/{name}-00000-of-00001-c3.parquet" for name in names))
    for data in (tmp_path / "saved", files):
        with pytest.raises(InputError, match=r"(?s)no split 'train'; found .*'train_sft'.*--train-split"):
            chosen(data)
        sides = chosen(data, train_split="train_sft", eval_split="test_sft")
        assert [[name for name in names if name in side] for side in sides] == [
            ["train_sft"],
            ["test_sft"],
            ["train_gen"],
        ]
        with pytest.raises(InputError, match="Did you mean 'train_sft'"):
            chosen(data, train_split="train-sft")


def test_every_file_is_read_or_named(tmp_path):
    folder = fill(tmp_path / "data", "a.md b.xls README.md LICENSE CHANGELOG.md .DS_Store ~$a.xlsx cat.png")
    (folder / "linked").symlink_to(fill(tmp_path / "elsewhere", "c.jsonl"))
    (folder / "linked" / "loop").symlink_to(folder)
    assert chosen(folder) == ("a.md linked/c.jsonl", "", "not read as data: CHANGELOG.md, b.xls.")


@pytest.mark.parametrize("out", [".", "out"])
@pytest.mark.parametrize(
    "written",
    [
        "checkpoints/job.json checkpoints/at-step-2/progress.json logs/rank-0.log snapshots/step-1/config.json",
        "incoming-1/checkpoints/job.json incoming-1/metrics.jsonl incoming-2/tokenizer.json .loadmaster/a.json",
        "config.json model.safetensors.index.json generation_config.json tokenizer.json merges.txt README.md",
    ],
)
def test_a_runs_own_files_are_not_data(out, written, tmp_path):
    fill(tmp_path / out, written)
    (tmp_path / out / "metrics.jsonl").write_text(json.dumps({"step": 1, "loss": 2.5}) + "\n")
    shutil.copy(STORED_RUN, tmp_path / out)
    own = "a.jsonl en/config.json en/metrics.jsonl logs/chats.jsonl snapshots/may.jsonl"
    assert chosen(fill(tmp_path, own)) == (own, "", "")


@pytest.mark.parametrize("out", [".", "words"])
def test_a_stopped_run_hides_none_of_the_data_beside_it(out, tmp_path):
    before = chosen(fill(tmp_path, "a.jsonl tokenizer_faq.json vocab.json words/b.jsonl"))
    fill(tmp_path / out, "checkpoints/job.json checkpoints/at-step-2/progress.json snapshots/best/config.json")
    assert chosen(tmp_path) == before


def test_files_that_may_be_data_are_named_beside_a_model_or_a_competitions_splits(tmp_path):
    fill(tmp_path, "train.csv sample_submission.csv tokenizer_config.json vocab.json")
    assert chosen(tmp_path) == ("train.csv", "", "not read as data: sample_submission.csv, vocab.json.")


def test_data_in_a_models_subfolder_is_named(tmp_path):
    fill(tmp_path, "a.jsonl model/tokenizer_config.json model/trainer_state.json model/optimizer.pt")
    assert chosen(tmp_path) == ("a.jsonl", "", "not read as data: model/trainer_state.json.")


@pytest.mark.parametrize(
    "names",
    [
        ["A Test of Courage.txt", "Basic Training.txt", "Emma.txt"],
        ["Emma.txt", "The Turing Test.txt"],
        ["emma.txt", "night_train.txt", "persuasion.txt"],
        ["api.md", "index.md", "training.md"],
    ],
)
def test_a_documents_title_names_no_split(names, tmp_path):
    for name in names:
        (tmp_path / name).write_text("Some prose.")
    assert chosen(tmp_path) == (" ".join(names), "", "")


def test_a_refusal_names_the_file_that_casts_doubt_on_the_others(tmp_path):
    with pytest.raises(InputError, match=r"named for training: \S*train.txt"):
        chosen(fill(tmp_path, "a.txt b.txt train.txt"))


def test_plurals_name_splits(tmp_path):
    assert chosen(fill(tmp_path, "evals.jsonl qa.jsonl tests.jsonl"))[:2] == ("qa.jsonl", "evals.jsonl")


@pytest.mark.parametrize("mark", [lambda v: {"split": v}, lambda v: {"Set": v}, lambda v: {"info": {"partition": v}}])
def test_a_column_decides_the_split(mark, tmp_path):
    def answers(values, **options):
        rows = [{"prompt": "Q", "response": str(number)} | mark(value) for number, value in enumerate(values)]
        sides = choose_parts(str(write_jsonl(tmp_path / "d.jsonl", rows)), Job(**options), lambda note: None)
        assert len({part.digest() for parts in sides for part in parts}) == sum(map(len, sides))
        return ["".join(record.get("response") for part in parts for record in part.read()) for parts in sides]

    assert answers(["test", "train", "dev", "Train"]) == ["13", "2"]
    assert answers(["test", "train"], train_split="test") == ["0", ""]
    assert answers(["test", None]) == ["1", ""]
    assert answers(["test", "test"]) == answers(["web-dev", "cooking"]) == ["01", ""]
    with pytest.raises(InputError, match=r"whether to train on .*'restval'"):
        answers(["train", "restval", "test"])
    rows = [{"prompt": "Q", "response": "A"} | marked for marked in ({}, mark("test"))]
    with pytest.raises(InputError, match="marks some records as 'test', but the first has none"):
        pairs(write_jsonl(tmp_path / "late.jsonl", rows))
