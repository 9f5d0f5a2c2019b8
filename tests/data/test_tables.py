import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadmaster import InputError
from tests.data.helpers import pairs, read

ROWS = [("Hello, world; again.", "Привет, мир."), ("NA", "007"), ('She said "null".', "1,50"), ("Two\nlines", "x|y")]


def table(header=("prompt", "completion"), rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def saved(folder, text, name="data.csv", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


@pytest.mark.parametrize("header", [("prompt", "completion"), (" Prompt ", "COMPLETION"), ("English", "Russian")])
@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.rstrip("\n"),
        lambda text: "\n\n" + text + "\n \n",
        lambda text: "Training data\n\n" + text,
        lambda text: "Text\n" + text,
        lambda text: text + text.partition("\n")[0],
    ],
    ids=["clean", "bom", "crlf", "no last newline", "empty rows", "title", "title is a column name", "header again"],
)
def test_files_as_people_save_them(header, delimiter, change, tmp_path):
    assert pairs(saved(tmp_path, change(table(header, delimiter=delimiter)))) == ROWS


def test_a_spreadsheet_pads_titles_and_rows(tmp_path):
    assert pairs(saved(tmp_path, "My data;;\n;;\nen;de;\nYes.;Ja.;\n;;\n")) == [("Yes.", "Ja.")]


def test_a_row_number_is_not_a_column(tmp_path):
    assert pairs(saved(tmp_path, ",id,English,German\n0,7,Yes.,Ja.\n")) == [("Yes.", "Ja.")]


def test_a_space_after_each_separator(tmp_path):
    assert pairs(saved(tmp_path, 'prompt, completion\nHi, "a, b"\n')) == [("Hi", "a, b")]


def test_quotes_in_an_unquoted_corpus_are_text(tmp_path):
    path = saved(tmp_path, 'en\tde\n"Go," he said.\t"Geh\nStop.\tHalt.\n', "data.tsv")
    assert pairs(path) == [('"Go," he said.', '"Geh'), ("Stop.", "Halt.")]


def test_one_column_is_text(tmp_path):
    assert [each.text for each in read(saved(tmp_path, 'text\n"One, two"\nThree; four\n'))] == [
        "One, two",
        "Three; four",
    ]


def test_gzip_and_a_named_encoding(tmp_path):
    (tmp_path / "data.CSV.gz").write_bytes(gzip.compress(table().encode("utf-16")))
    assert pairs(tmp_path / "data.CSV.gz", encoding="UTF-16") == ROWS


def test_a_named_delimiter(tmp_path):
    assert pairs(saved(tmp_path, table(delimiter="^")), delimiter="^") == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('prompt,completion\n"a\nb",c\nd,e,f\n', r"line 4: found 3 cells where the header has 2: \['d', 'e', 'f'\]"),
        ("prompt,completion\na,b\nalone\n", "line 3: found 1 cells"),
        ('prompt,completion\na,b\n"open,c\nd,e\n', "line 3: a quoted cell does not end"),
        ("How are you today?;Wie geht es dir?\nFine;Gut\n", "line 1: expected a header"),
        ("prompt,Prompt,completion\na,b,c\n", "two columns share a name"),
        ("Customer export,Spring term\nEnglish,German\nYes.,Ja.\n", "the header could be line 1.* or line 2"),
    ],
)
def test_a_broken_table_names_its_line(text, message, tmp_path):
    with pytest.raises(InputError, match=f"data.csv.*{message}"):
        read(saved(tmp_path, text))


def test_another_encoding_names_the_line_and_the_flag(tmp_path):
    with pytest.raises(InputError, match=r"(?s)data.csv, line 3: this is not utf-8.*--encoding"):
        read(saved(tmp_path, "en;fr\nA.;B.\nSummer.;Été.\n", encoding="cp1252"))


CELLS = st.text('ab ,;\t|"\n1é', min_size=1, max_size=12).filter(str.strip)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=8), st.sampled_from(",;\t|"), st.sampled_from([0, 1]))
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, rows, delimiter, quoting):
    path = saved(tmp_path_factory.getbasetemp(), table(rows=rows, delimiter=delimiter, quoting=quoting))
    assert pairs(path) == rows


@pytest.mark.parametrize("header", ["english,spanish", "English Word,Spanish Word"])
def test_an_example_never_passes_for_the_header(header, tmp_path):
    rows = [("hello there!", "hola"), ("go", "ir"), ("text", "texto"), ("question", "answer"), ("water", "agua")]
    assert pairs(saved(tmp_path, table(header.split(","), rows))) == rows


def test_a_title_with_a_separator(tmp_path):
    assert pairs(saved(tmp_path, "Customer export,Spring term\n" + table())) == ROWS
