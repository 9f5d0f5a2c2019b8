import json

import pytest

from loadmaster import InputError
from tests.data.helpers import Prepared, pairs, read
from tests.support.tiny import write_jsonl

USER, ASSISTANT = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
THREE_LANGUAGES = {"translation": {"en": "Yes", "ru": "Да", "sw": "Ndiyo"}}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, ASSISTANT]},
        {"messages": json.dumps([USER, ASSISTANT])},
        {"messages": [USER | {"content": [{"type": "text", "text": "Q"}]}, ASSISTANT | {"tool_calls": None}]},
        {"id": 1, "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"dialogue": [USER, ASSISTANT]},
        {"prompt": "Q", "completion": "A"},
        {"prompt": [USER], "completion": [ASSISTANT]},
        {"prompt": [USER], "completion": "A"},
        {"Answer": "A", "Question": "Q", "topic": "letters"},
        {"instruction": "Q", "input": "", "output": "A", "text": "a rendering of the others"},
        {"translation": {"en": "Q", "de": "A"}},
        {"left": "Q", "right": "A"},
    ],
    ids=str,
)
def test_each_format_trains_on_the_response(row, tmp_path):
    texts = Prepared(write_jsonl(tmp_path / "d.jsonl", [row]), tmp_path).texts()
    assert texts == [("<|start|>user\nQ<|end|>\n<|start|>assistant\nA<|end|>", "A<|end|>")]


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"instruction": "Sum", "input": "1, 2", "output": "3"}, {}, ("Sum\n\n1, 2", "3")),
        (THREE_LANGUAGES, {"source_lang": "ru", "target_lang": "en"}, ("Да", "Yes")),
        (THREE_LANGUAGES, {"source_lang": "eng_Latn", "target_lang": "swh_Latn"}, ("Yes", "Ndiyo")),
        (THREE_LANGUAGES, {"source_column": "sw", "target_column": "RU"}, ("Ndiyo", "Да")),
        ({"eng_Latn": "Yes", "rus_Cyrl": "Да"}, {"target_lang": "eng_Latn"}, ("Да", "Yes")),
        ({"a": "1", "b": "2"}, {"source_column": "b"}, ("2", "1")),
        ({"note": "-", "eng_Latn": "Yes", "rus_Cyrl": "Да"}, {}, ("Yes", "Да")),
        ({"answer": "A", "prompt": "Q"}, {}, ("Q", "A")),
        ({"assistant": "A", "user": "Q"}, {}, ("Q", "A")),
        ({"response": "A", "riddle": "Q"}, {}, ("Q", "A")),
        ({"text": "Q", "target": "A"}, {}, ("Q", "A")),
        ({"text": "A", "prompt": "Q"}, {}, ("Q", "A")),
        ({"source": "wiki", "question": "Q", "input": "I", "output": "A"}, {}, ("Q\n\nI", "A")),
        ({"instruction": "Q", "input": "I", "output": "A"}, {"target_column": "output"}, ("Q\n\nI", "A")),
        ({"instruction": "Q", "input": "I", "output": "A"}, {"source_column": "instruction"}, ("Q\n\nI", "A")),
        ({"en": "Yes", "id": "Ya"}, {}, ("Yes", "Ya")),
        ({"text": "Long", "title": "Short"}, {"encoder_decoder": True}, ("Long", "Short")),
    ],
)
def test_choosing_columns(row, options, expected, tmp_path):
    assert pairs(write_jsonl(tmp_path / "d.jsonl", [row]), **options) == [expected]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (
            {"eng_Latn": "a", "rus_Cyrl": "b"},
            {"source_column": "eng_Latin"},
            r"line 1: --source-column is 'eng_Latin', but the columns found are 'eng_Latn', 'rus_Cyrl'. Did you mean",
        ),
        (THREE_LANGUAGES, {}, "cannot tell the source and the target among the columns 'en', 'ru', 'sw'"),
        ({"text": "a"}, {"encoder_decoder": True}, "needs a source and a target; found only 'text'"),
        ({"question": "a"}, {}, "found only 'question', which is half of a source and a target"),
        ({"a": "1", "b": "2", "c": "3"}, {"source_column": "a"}, "which of 'b', 'c' is the target"),
    ],
)
def test_unclear_columns_are_refused(row, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(write_jsonl(tmp_path / "d.jsonl", [row]), **options)


def test_text_stays_text_and_unused_columns_are_named(tmp_path):
    prepared = Prepared(write_jsonl(tmp_path / "d.jsonl", [{"source": "wiki", "text": "abc"}]), tmp_path)
    assert (prepared.texts(), prepared.summary.formats) == ([("abc</s>", "bc</s>")], ["text (unused: 'source')"])


def test_history_is_context(tmp_path):
    row = {"instruction": "Q", "output": "A", "history": [["q", "a"]]}
    ((read, trained),) = Prepared(write_jsonl(tmp_path / "d.jsonl", [row]), tmp_path).texts()
    assert read.count("<|end|>") == 4 and trained == "A<|end|>"


def test_tool_calls_that_the_template_drops_are_refused(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add"}}]}
    with pytest.raises(InputError, match="line 1: the chat template leaves out tool_calls"):
        Prepared(write_jsonl(tmp_path / "d.jsonl", [{"messages": [USER, call]}]), tmp_path)


def test_held_out_columns_keep_the_direction_of_training(tmp_path):
    held_out = write_jsonl(tmp_path / "e.jsonl", [{"right": "A", "left": "Q"}])
    prepared = Prepared(write_jsonl(tmp_path / "d.jsonl", [{"left": "Q", "right": "A"}]), tmp_path, eval_data=held_out)
    assert prepared.texts(prepared.held_out) == prepared.texts()
