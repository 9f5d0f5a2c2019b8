import csv
import datetime
import gzip
import io
import json

import datasets
import openpyxl
import pandas
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from loadmaster import InputError, Job
from loadmaster.data.readers.splits import choose_parts
from tests.data.helpers import fields, pairs, quotes_read_two_ways, read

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
    assume(quoting or delimiter != "\t" or not quotes_read_two_ways(rows))
    path = saved(tmp_path_factory.getbasetemp(), table(rows=rows, delimiter=delimiter, quoting=quoting))
    assert pairs(path) == rows


@pytest.mark.parametrize("header", ["english,spanish", "English Word,Spanish Word"])
def test_an_example_never_passes_for_the_header(header, tmp_path):
    rows = [("hello there!", "hola"), ("go", "ir"), ("text", "texto"), ("question", "answer"), ("water", "agua")]
    assert pairs(saved(tmp_path, table(header.split(","), rows))) == rows


def test_a_title_with_a_separator(tmp_path):
    assert pairs(saved(tmp_path, "Customer export,Spring term\n" + table())) == ROWS


@pytest.mark.parametrize(
    "rows",
    [
        [('"Go', "Geh"), ("Wait.", "Warte."), ('Stop"', "Halt")],
        [("Go", '"Geh'), ("Wait.", "Warte."), ("Six inches", '6"')],
        [('"Go', "Geh"), ('Stop"', "Halt"), ('"Quoted"', "Zitiert")],
    ],
)
def test_stray_quotes_never_merge_rows(rows, tmp_path):
    text = "en\tde\n" + "".join("\t".join(row) + "\n" for row in rows)
    assert pairs(saved(tmp_path, text, "data.tsv")) == rows
    with pytest.raises(InputError, match="line 2: a quotation mark here either opens a cell"):
        read(saved(tmp_path, text + "ragged\n", "data.tsv"))


def test_a_quoted_cell_of_indented_code_stays_whole(tmp_path):
    rows = [("Write f.", "def f():\n\treturn 1")]
    assert pairs(saved(tmp_path, table(rows=rows, delimiter="\t"), "data.tsv")) == rows


@pytest.mark.parametrize(
    "text",
    [
        "hello,hola\ngoodbye,adiós\n",
        "Hello,Hola\nHow are you?,¿Cómo estás?\n",
        "Good morning,Guten Morgen\nHow are you?,Wie geht es dir?\n",
        "hi,hello\nhow are you today?,i am fine.\n",
        "Card lost,lost_card\nWhere is my card?,card_arrival\n",
        "Apples\nPears\n",
        "cat,chat\n",
    ],
)
def test_a_first_example_is_never_taken_for_the_header(text, tmp_path):
    with pytest.raises(InputError, match=r"(?s)line 1: .*add a first line"):
        read(saved(tmp_path, text))


@pytest.mark.parametrize(
    "header", ["Q,A", "Frage,Antwort", "riddle,retort", "Question,Retort", "Sentence 1,Sentence 2"]
)
def test_headers_of_other_names(header, tmp_path):
    rows = [("What has keys?", "A piano."), ("What has hands?", "A clock.")]
    assert pairs(saved(tmp_path, table(header.split(","), rows))) == rows


def test_usual_names_above_single_words_or_numbers_are_the_header(tmp_path):
    assert pairs(saved(tmp_path, "English word,French word\ncat,chat\n")) == [("cat", "chat")]
    assert fields(saved(tmp_path, "ID,Joke\n1,Knock knock\n")) == [{"ID": "1", "Joke": "Knock knock"}]


def test_the_flags_settle_a_doubtful_header(tmp_path):
    path = saved(tmp_path, "Riddle,Retort\nKeys,Piano\n")
    with pytest.raises(InputError, match="could be the header or the first example"):
        read(path)
    assert pairs(path, source_column="Riddle", target_column="Retort") == [("Keys", "Piano")]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


TURNS = {
    "prompt": [{"role": "system", "content": "It's\nlate."}, {"role": "user", "content": "Q"}],
    "completion": [{"role": "assistant", "content": "A"}],
}


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("d.csv", lambda path: path.write_text(table(rows=[map(json.dumps, TURNS.values())]))),
        ("d.csv", lambda path: pandas.DataFrame([TURNS]).to_csv(path, index=False)),
        ("d.csv", lambda path: datasets.Dataset.from_list([TURNS]).to_csv(path)),
        ("d.xlsx", lambda path: workbook(path, data=[list(TURNS), list(map(json.dumps, TURNS.values()))])),
    ],
)
def test_turns_in_cells(name, write, tmp_path):
    write(tmp_path / name)
    assert fields(tmp_path / name) == [TURNS]


def test_other_json_in_a_cell_stays_text_and_cut_turns_are_refused(tmp_path):
    rows = [("Who?", '[{"name": "Ann", "role": "user"}]'), ("What?", '{"a": 1.50}')]
    assert pairs(saved(tmp_path, table(rows=rows))) == rows
    with pytest.raises(InputError, match="line 2: 'prompt' starts as a list of turns"):
        read(saved(tmp_path, table(rows=[(json.dumps(TURNS["prompt"])[:-5], "A")])))


def test_a_workbook_reads_like_its_csv(tmp_path):
    rows = [["Training data"], [], [None, "Prompt", "Completion"], *([None, *row] for row in ROWS), [None, "Empty"]]
    assert pairs(workbook(tmp_path / "d.xlsx", data=rows)) == [*ROWS, None]


def test_cells_are_read_as_the_spreadsheet_shows_them(tmp_path):
    cells = [
        (7, "000", "007"),
        (1.5, "0.00", "1.50"),
        (0.25, "0%", "25%"),
        (1234567, "#,##0", "1,234,567"),
        (0.1 + 0.2, "General", "0.3"),
        (42, "General", "42"),
        (True, "General", "TRUE"),
        (datetime.date(2024, 2, 1), "dd/mm/yyyy", "2024-02-01"),
        ("#N/A", "General", ""),
    ]
    book = openpyxl.Workbook()
    book.active.append(["question", "answer"])
    for value, style, _ in cells:
        book.active.append(["Q", value])
        book.active.cell(book.active.max_row, 2).number_format = style
    book.save(tmp_path / "d.xlsx")
    assert [row["answer"] for row in fields(tmp_path / "d.xlsx")] == [shown for *_, shown in cells]


def test_sheets_are_splits(tmp_path):
    def chosen(path, **options):
        sides = choose_parts(str(path), Job(**options), [].append)
        return [[record.get("prompt") for part in parts for record in part.read()] for parts in sides]

    one, two = ([["prompt", "completion"], [prompt, "A"]] for prompt in "12")
    assert chosen(workbook(tmp_path / "a.xlsx", Dev=one, Train=two)) == [["2"], ["1"]]
    (noted := tmp_path / "noted").mkdir()
    assert chosen(workbook(noted / "c.xlsx", Notes=[["Made in May."]], Sheet1=one)) == chosen(noted) == [["1"], []]
    with pytest.raises(InputError, match="no split 'train'; found 'May', 'June'"):
        chosen(path := workbook(tmp_path / "b.xlsx", May=one, June=two))
    assert chosen(path, train_split="all") == [["1", "2"], []]
    with pytest.raises(InputError, match=r"a\.xlsx has several sheets"):
        chosen(tmp_path)


def test_turns_as_numpy_prints_them(tmp_path):
    said = ["a", "b", "} {", "array([1], dtype=object) ...", 'it\'s "so"\\\n']
    short = [{"role": "user", "content": text} for text in said]
    nested = [{"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": {"ids": [1, 2]}}] * 2}]
    for turns in (short, nested):
        datasets.Dataset.from_list([{"messages": turns}]).to_csv(tmp_path / "d.csv")
        assert fields(tmp_path / "d.csv") == [{"messages": turns}]
    for turns in (short * 201, [short[0] | {"values": [1 / 3]}]):
        datasets.Dataset.from_list([{"messages": turns}]).to_csv(tmp_path / "d.csv")
        with pytest.raises(InputError, match=r"(?s)NumPy.*to_json"):
            fields(tmp_path / "d.csv")


def test_a_merged_cell_counts_in_each_of_its_rows(tmp_path):
    book = openpyxl.Workbook()
    for row in [("question", "answer"), ("a", "same"), ("b",), ("c",), ("gap",), ("Heading",), ("tall", "once")]:
        book.active.append(row)
    for cells in ("B2:B4", "A6:B6", "A7:A8", "B7:B8"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "d.xlsx")
    assert pairs(tmp_path / "d.xlsx") == [("a", "same"), ("b", "same"), ("c", "same"), None, None, ("tall", "once")]
