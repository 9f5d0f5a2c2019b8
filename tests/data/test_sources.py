import json

import datasets
import pytest

from loadmaster import InputError
from tests.data.helpers import Prepared, pairs, read
from tests.support.tiny import sums, write_jsonl

ROWS = sums(3)
PAIRS = [(row["question"], row["answer"]) for row in ROWS]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.mark.parametrize("name", ["data.json", "data.jsonl"])
@pytest.mark.parametrize(
    "text",
    [
        LINES,
        "\ufeff\n" + LINES.replace("\n", "\r\n\r\n"),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        json.dumps({"version": 2, "data": ROWS}, indent=2),
        json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}, indent=2),
        LINES.replace("question", "Question ", 1),
    ],
    ids=["lines", "windows", "list", "indented", "wrapped", "columns", "case"],
)
def test_json_layouts(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert pairs(tmp_path / name) == PAIRS


def test_json_values_keep_their_spelling(tmp_path):
    answers = ["1.50", "7", '"2020-01-01"', "null", "NaN", '" "']
    (tmp_path / "d.jsonl").write_text("".join(f'{{"question": "q", "answer": {each}}}\n' for each in answers))
    assert pairs(tmp_path / "d.jsonl") == [("q", "1.50"), ("q", "7"), ("q", "2020-01-01"), None, None, None]


def test_parquet_and_plain_text(tmp_path):
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "data.parquet")
    assert pairs(tmp_path / "data.parquet") == PAIRS
    (tmp_path / "data.txt").write_text("One, two.\n\n  Three\n")
    assert [each.text for each in read(tmp_path / "data.txt")] == ["One, two.", "  Three"]


def test_a_folder_is_divided_by_its_file_names(tmp_path):
    (folder := tmp_path / "data").mkdir()
    write_jsonl(folder / "train-1.jsonl", sums(3))
    (folder / "train-2.csv").write_text("prompt,completion\na,b\n")
    write_jsonl(folder / "valid.jsonl", sums(2))
    write_jsonl(folder / "test.jsonl", sums(5))
    (folder / "LICENSE.txt").write_text("Not data.")
    prepared = Prepared(folder, tmp_path)
    assert (len(prepared.train), len(prepared.held_out)) == (4, 2)
    assert prepared.notices == [f"neither trained on nor held out: {folder / 'test.jsonl'}."]
    assert len(Prepared(folder, tmp_path, eval_split="test").held_out) == 5
    assert Prepared(folder, tmp_path, eval_split=0).held_out is None
    with pytest.raises(InputError, match="has no split 'dev'; found 'test', 'train', 'validation'"):
        Prepared(folder, tmp_path, eval_split="dev")


@pytest.fixture
def data_set():
    return datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS), validation=datasets.Dataset.from_list(sums(2)))


def test_a_saved_data_set(data_set, tmp_path):
    data_set.save_to_disk(tmp_path / "saved")
    prepared = Prepared(tmp_path / "saved", tmp_path)
    assert (len(prepared.train), len(prepared.held_out)) == (3, 2)


def test_a_hub_data_set_with_a_subset(data_set, monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: {("owner/sums", "main"): data_set}[name])
    assert pairs("owner/sums:main") == PAIRS
    with pytest.raises(InputError, match="owner/other is not a data file here, and did not load as a data set"):
        read("owner/other")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("d.jsonl", LINES + '\n{"question": "q" "answer"}\n', r'd.jsonl, line 5: .*column 18\); found .*"q" "answer"'),
        ("d.json", '[\n{"text": "a"},\n{"text": }\n]', "d.json, line 3: this is not valid JSON"),
        ("d.jsonl", LINES + '"hello"\n', "line 4: a record should be a JSON object; found 'hello'"),
        ("d.jsonl", LINES + '{"question": "q"}\n', "line 4: there is no 'answer'.*found 'question'"),
        ("d.jsonl", '{"question": "q", "answer": {"a": 1}}', "line 1: 'answer' should be text; found {'a': 1}"),
        ("d.jsonl", '{"text": "cut \\ud83d"}', "line 1: 'text' holds half of a surrogate pair"),
        ("d.jsonl", '{"messages": ["hi"]}', "line 1: 'messages' should be a JSON list of turns; found 'hi'"),
        ("d.json", json.dumps({"train": ROWS, "test": ROWS}), "several lists of records: 'train', 'test'"),
        ("d.jsonl", '[{"a": 1}]\n[{"a": 2}]\n', "line 1: a record should be a JSON object"),
        ("d.jsonl", "", "d.jsonl is empty"),
        ("d.json", "[]", "d.json is empty"),
        ("d.csv", "prompt,completion\n", "d.csv is empty"),
        ("d.csv", "\n", "d.csv is empty"),
        ("d.parquet", "PAR", "d.parquet cannot be read as Parquet"),
        ("d.xlsx", "PK", "extension '.xlsx'"),
    ],
)
def test_a_broken_file_says_where_and_what(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        Prepared(tmp_path / name, tmp_path)


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", ROWS)
    with pytest.raises(InputError, match=r"does not exist. Did you mean 'train.jsonl'\?"):
        read(tmp_path / "trian.jsonl")
