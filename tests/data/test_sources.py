import bz2
import gzip
import json
import lzma

import datasets
import pandas
import pyarrow
import pytest

from loadmaster import InputError, Job
from loadmaster.data.readers import textfiles
from loadmaster.data.readers.records import MAX_DEPTH
from loadmaster.data.readers.sources import open_splits
from tests.data.helpers import Prepared, fields, pairs, read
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


@pytest.mark.parametrize("name", ["data.json", "data.jsonl"])
@pytest.mark.parametrize("orient", [None, "records", "split", "index"])
@pytest.mark.parametrize("index", [None, [7, 3, 5], ["x", "y", "z"]])
def test_what_pandas_writes(name, orient, index, tmp_path):
    pandas.DataFrame(ROWS, index=index).to_json(tmp_path / name, orient=orient)
    assert pairs(tmp_path / name) == PAIRS


def test_pandas_with_a_schema_or_with_no_names(tmp_path):
    pandas.DataFrame(ROWS).to_json(tmp_path / "d.json", orient="table")
    assert pairs(tmp_path / "d.json") == PAIRS
    pandas.DataFrame(ROWS).to_json(tmp_path / "d.json", orient="values")
    with pytest.raises(InputError, match='orient="records"'):
        read(tmp_path / "d.json")


@pytest.mark.parametrize(
    "row", [{"translation": {"en": "Yes", "de": "Ja"}}, {"messages": [{"role": "user"}], "tools": [{"name": "add"}]}]
)
def test_one_record_is_not_taken_for_a_table(row, tmp_path):
    (tmp_path / "d.json").write_text(json.dumps(row))
    assert fields(tmp_path / "d.json") == [row]


@pytest.mark.parametrize(
    ("extension", "compress"),
    [
        ("zst", lambda raw: pyarrow.compress(raw, "zstd", asbytes=True)),
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
    ],
)
def test_compressed_files(extension, compress, tmp_path):
    packed = compress(LINES.encode())
    (path := tmp_path / f"d.jsonl.{extension}").write_bytes(packed * 2)
    assert pairs(tmp_path) == PAIRS * 2
    path.write_bytes(packed[:-9])
    with pytest.raises(InputError, match="cannot be read"):
        read(path)


@pytest.mark.parametrize("name", ["book.txt", "book.md"])
def test_a_text_file_is_one_document(name, tmp_path):
    (tmp_path / name).write_bytes(b"\xef\xbb\xbfOne, and\r\ntwo.\r\n\r\n  Three\r\n")
    assert fields(tmp_path / name) == [{"text": "One, and\ntwo.\n\n  Three\n"}]
    assert [each["text"] for each in fields(tmp_path / name, line_by_line=True)] == ["One, and", "two.", "  Three"]


@pytest.mark.parametrize(
    ("unit", "ending"), [("a wrapped\nline.\n\n", "\n\n"), ("a line\n", "\n"), ("word ", " "), ("字", "字")]
)
def test_a_huge_document_comes_in_pieces_and_loses_nothing(unit, ending, tmp_path, monkeypatch):
    monkeypatch.setattr(textfiles, "DOCUMENT_CHARACTERS", 100)
    (tmp_path / "d.txt").write_text(unit * 333, encoding="utf-8")
    pieces = [each["text"] for each in fields(tmp_path / "d.txt")]
    assert "".join(pieces) == unit * 333
    assert all(len(piece) <= 100 and piece.endswith(ending) for piece in pieces)


def test_a_table_saved_as_txt_is_not_a_document(tmp_path):
    (tmp_path / "d.txt").write_text("prompt\tcompletion\nQ\tA\n")
    with pytest.raises(InputError, match="--delimiter tab"):
        read(tmp_path / "d.txt")
    assert pairs(tmp_path / "d.txt", delimiter="tab") == [("Q", "A")]


@pytest.fixture(params=["parquet", "saved"])
def as_arrow(request, tmp_path):
    def save(rows, **features):
        data = datasets.Dataset.from_list(rows, features=datasets.Features(features) if features else None)
        path = tmp_path / f"d.{request.param}"
        data.to_parquet(path) if request.param == "parquet" else data.save_to_disk(path)
        return path

    return save


def calling(name, **arguments):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
    tool = {"name": name, "parameters": {"properties": {key: {"type": "string"} for key in arguments}}}
    return {"messages": [{"role": "user", "content": "Q"}, call], "tools": [tool]}


def test_arrow_adds_no_keys_to_tools(as_arrow):
    rows = [calling("weather", city="Oslo"), calling("write", content="Hi", value="1")]
    assert fields(as_arrow(rows)) == rows


def test_json_features_are_decoded_and_keep_their_nulls(as_arrow):
    rows = [calling("weather", city=None)]
    assert fields(as_arrow(rows, messages=datasets.List(datasets.Json()), tools=datasets.Json())) == rows


def test_a_missing_translation_is_an_empty_cell(as_arrow):
    rows = [{"translation": {"en": "Yes", "de": "Ja"}}, {"translation": {"en": "No", "de": None}}]
    assert pairs(as_arrow(rows), source_lang="en", target_lang="de") == [("Yes", "Ja"), None]


def test_classes_train_as_their_names(as_arrow):
    rows = [{"text": "Lost it.", "label": 1}, {"text": "Where?", "label": 0}, {"text": "Hm.", "label": -1}]
    path = as_arrow(rows, text=datasets.Value("string"), label=datasets.ClassLabel(names=["arrival", "lost"]))
    assert pairs(path, target_column="label") == [("Lost it.", "lost"), ("Where?", "arrival"), None]


def test_the_digest_follows_the_content(as_arrow, tmp_path):
    def digest(path):
        return open_splits(str(path), Job())["train"][0].digest()

    first = digest(path := as_arrow(ROWS))
    assert digest(path.rename(tmp_path / f"moved{path.suffix}")) == first
    assert digest(as_arrow(ROWS[::-1])) != first


@pytest.mark.parametrize("depth", [MAX_DEPTH, 100_000])
@pytest.mark.parametrize("layout", ['{{"text": {}}}\n{{"text": "a"}}', '[{{"text": {}}}]'])
def test_deep_nesting_is_refused(depth, layout, tmp_path):
    (tmp_path / "d.jsonl").write_text(layout.format("[" * depth + "]" * depth))
    with pytest.raises(InputError, match=r"d.jsonl, (line|record) 1: .*the limit is 100 levels"):
        fields(tmp_path / "d.jsonl")


def test_a_folder_is_divided_by_its_file_names(tmp_path):
    (folder := tmp_path / "data").mkdir()
    write_jsonl(folder / "train-1.jsonl", sums(3))
    (folder / "train-2.csv").write_text("prompt,completion\na,b\n")
    write_jsonl(folder / "valid.jsonl", sums(2, start=10))
    write_jsonl(folder / "test.jsonl", sums(5, start=20))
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
    splits = {"train": ROWS, "validation": sums(2, start=10)}
    return datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()})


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
        ("d.xlsx", "PK", "d.xlsx cannot be read as a workbook"),
        ("d.xls", "PK", "extension '.xls'"),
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


@pytest.mark.parametrize("options", [{}, {"target_column": "content"}])
@pytest.mark.parametrize("beside", [["url"], ["File name"], ["doc_id", "created_at"]])
def test_a_text_beside_metadata_is_a_document(beside, options, tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", [dict.fromkeys(beside, "x") | {"content": "Body."}])
    assert [example.text for example in read(path, **options)] == ["Body."]


@pytest.mark.parametrize("names", [("question", "date"), ("url", "output"), ("name", "biography")])
def test_metadata_may_be_half_of_a_task(names, tmp_path):
    assert pairs(write_jsonl(tmp_path / "d.jsonl", [dict(zip(names, "ab", strict=True))])) == [("a", "b")]


def test_indented_records_that_follow_one_another(tmp_path):
    (path := tmp_path / "d.jsonl").write_text(text := "\n".join(json.dumps(row, indent=2) for row in ROWS))
    assert pairs(path) == PAIRS
    path.write_text(text + "\n{\n  oops\n}")
    with pytest.raises(InputError, match="line 14: this is not valid JSON"):
        pairs(path)


@pytest.mark.parametrize("text", [LINES, json.dumps(ROWS, indent=2)], ids=["lines", "list"])
def test_json_is_not_taken_for_prose(text, tmp_path):
    (tmp_path / "d.txt").write_text(text)
    with pytest.raises(InputError, match=r"(?s)starts like JSON.*\.jsonl"):
        read(tmp_path / "d.txt")


@pytest.mark.parametrize(("answers", "first"), [([4, None], "4"), ([4, None, 0.5], "4.0"), ([4.0, 5.0], "4.0")])
def test_a_gap_does_not_make_floats_of_integers(answers, first, tmp_path):
    frame = pandas.DataFrame({"question": "q", "answer": answers})
    frame.to_parquet(tmp_path / "d.parquet")
    datasets.Dataset.from_pandas(frame).save_to_disk(tmp_path / "saved")
    assert pairs(tmp_path / "d.parquet")[0] == pairs(tmp_path / "saved")[0] == ("q", first)
