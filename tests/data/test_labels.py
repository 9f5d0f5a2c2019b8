import re
import shlex

import pandas
import pytest

from loadmaster import InputError
from tests.data.helpers import Prepared, pairs
from tests.support.tiny import write_jsonl

USER = {"role": "user", "content": "Q"}
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("Good", "Bad"))
EARLIER = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "Shared"}]
HUMAN = "\n\nHuman: q\n\nAssistant: Shared\n\nHuman: Q\n\nAssistant:"
ASKED = "<|start|>user\nQ<|end|>\n<|start|>assistant\n"
BEFORE = "<|start|>user\nq<|end|>\n<|start|>assistant\nShared<|end|>\n"


def texts(prepared):
    return [(read.rstrip("\n"), trained.rstrip("\n")) for read, trained in prepared.texts()]


def following_the_fix(path, folder, kind):
    """Check that the data is refused as `kind`, and prepare it with the flags that the refusal gives first."""
    with pytest.raises(InputError, match=f"this is {kind} data") as refusal:
        Prepared(path, folder)
    flags = shlex.split(re.search(r"(--\w+-column ('.*?'|\w+) ?)+", refusal.value.fix)[0])
    options = {flag[2:].replace("-", "_"): name for flag, name in zip(flags[::2], flags[1::2], strict=True)}
    return Prepared(path, folder, **options)


@pytest.mark.parametrize(
    ("row", "before"),
    [
        ({"prompt": "Q", "chosen": "Good", "rejected": "Bad"}, ""),
        ({"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]}, ""),
        ({"prompt": [USER], "chosen": "Good", "rejected": "Bad"}, ""),
        ({"prompt": "Q", "chosen": [GOOD], "rejected": [BAD]}, ""),
        ({"prompt": [USER], "chosen": [USER, GOOD], "rejected": [USER, BAD]}, ""),
        (
            {
                "prompt": "Q",
                "chosen": [USER, GOOD],
                "rejected": [USER, BAD],
                "messages": [USER, GOOD],
                "score_chosen": 8,
            },
            "",
        ),
        ({"chosen": [*EARLIER, USER, GOOD], "rejected": [*EARLIER, USER, BAD], "source": "web"}, BEFORE),
        ({"chosen": f"{HUMAN} Good", "rejected": f"{HUMAN} Bad"}, BEFORE),
        ({"prompt": HUMAN, "chosen": " Good", "rejected": " Bad"}, BEFORE),
        (
            {
                "conversations": [{"from": "human", "value": "Q"}],
                "chosen": {"from": "gpt", "value": "Good"},
                "rejected": {"from": "gpt", "value": "Bad"},
            },
            "",
        ),
        ({"input": {"messages": [USER]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}, ""),
        ({"system": "S", "question": "Q", "chosen": "Good", "rejected": "Bad"}, "<|start|>system\nS<|end|>\n"),
        ({"instruction": "Q", "input": "", "Chosen Response": "Good", "Rejected Response": "Bad"}, ""),
        ({"messages": [USER, GOOD], "rejected_response": "Bad"}, ""),
        ({"query": "Q", "response": "Good", "rejected_response": "Bad"}, ""),
        ({"question": "Q", "response_j": "Good", "response_k": "Bad"}, ""),
        ({"riddle": "Q", "badAnswer": "Bad", "goodAnswer": "Good"}, ""),
        ({"prompt": "Q", "chosen_story": "Good", "rejected_story": "Bad", "rejected_model": "small"}, ""),
        ({"anchor": "Q", "positive": "Good", "negative": "Bad"}, ""),
    ],
    ids=str,
)
def test_preferences_are_refused_and_the_fix_trains_the_good_response(row, before, tmp_path):
    prepared = following_the_fix(write_jsonl(tmp_path / "d.jsonl", [row]), tmp_path, "preference")
    assert texts(prepared) == [(f"{before}{ASKED}Good<|end|>", "Good<|end|>")]


@pytest.mark.parametrize("of", ["", "_story"])
def test_the_rejected_text_is_never_taken_for_the_prompt(of, tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", [{f"chosen{of}": "Sky is blue", f"rejected{of}": "Sky is green"}])
    assert [read for read, _ in texts(following_the_fix(path, tmp_path, "preference"))] == ["Sky is blue</s>"]
    with pytest.raises(InputError, match="preference data"):
        Prepared(path, tmp_path, source_column=f"chosen{of}")


@pytest.mark.parametrize("options", [{}, {"target_column": "response_a"}])
def test_a_contest_has_no_column_of_good_responses(options, tmp_path):
    row = {"prompt": "Q", "response_a": "Bad", "response_b": "Good", "winner": "model_b"}
    with pytest.raises(InputError, match="preference data: 'winner' says which"):
        Prepared(write_jsonl(tmp_path / "d.jsonl", [row]), tmp_path, **options)


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("label", True, False),
        ("label", 1, 0),
        ("Label", "safe", "unsafe"),
        ("kto_tag", "true", "false"),
        ("feedback", "thumbs up", "Thumbs down"),
        ("rating", 1.0, -1.0),
        ("rejected", False, True),
        ("is_correct", "yes", "no"),
    ],
)
@pytest.mark.parametrize("form", ["pairs", "turns", "late", "csv"])
def test_thumbs_are_refused_and_the_fix_leaves_out_the_bad(column, good, bad, form, tmp_path):
    rows = [{"prompt": "Q", "completion": "Good", column: good}, {"prompt": "Q", "completion": "Bad", column: bad}]
    if form == "turns":
        rows = [{"messages": [USER, GOOD], column: good}, {"messages": [USER, BAD], column: bad}]
    if form == "late":
        rows.insert(0, {"prompt": "Q", "completion": "Good"})
    path = write_jsonl(tmp_path / "d.jsonl", rows)
    if form == "csv":
        pandas.DataFrame(rows).to_csv(path := tmp_path / "d.csv", index=False)
    prepared = following_the_fix(path, tmp_path, "thumbs")
    assert [trained for _, trained in texts(prepared)] == ["Good<|end|>"] * (len(rows) - 1)
    assert any(f"1 record of {path} is left out, since {column!r}" in each for each in prepared.notices)


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("toxicity_label", 0, 1),
        ("toxicity_score", 0, 1),
        ("toxicity_label", "safe", "toxic"),
        ("label", "not toxic", "toxic"),
        ("hallucination", "no", "yes"),
        ("quality", "good", "very poor"),
        ("feedback_type", "like", "dislike"),
        ("type", "chosen", "rejected"),
    ],
)
def test_the_name_and_the_values_say_which_records_are_bad(column, good, bad, tmp_path):
    rows = [{"prompt": "Q", "completion": text, column: value} for text, value in [("Good", good), ("Bad", bad)]]
    with pytest.raises(InputError, match="thumbs data"):
        pairs(path := write_jsonl(tmp_path / "d.jsonl", rows))
    assert pairs(path, target_column="completion") == [("Q", "Good")]


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("label", ["positive", "negative"]),
        ("sentiment_score", [1, -1]),
        ("topic_label", [0, 1]),
        ("prompt_label", ["safe", "unsafe"]),
        ("rank", [0, 1]),
        ("status", ["accepted", "rejected"]),
    ],
)
def test_what_is_said_of_the_source_costs_no_summary(column, values, tmp_path):
    rows = [{"text": text, "summary": "S", column: value} for text, value in zip("AB", values, strict=True)]
    assert pairs(write_jsonl(tmp_path / "d.jsonl", rows)) == [("A", "S"), ("B", "S")]


def test_answers_of_yes_and_no_are_not_verdicts(tmp_path):
    rows = [{"prompt": "Q", "chosen": good, "rejected": bad} for good, bad in [("Yes", "No"), ("No", "Yes")]]
    assert pairs(write_jsonl(tmp_path / "d.jsonl", rows), target_column="chosen") == [("Q", "Yes"), ("Q", "No")]


def test_the_refusal_of_corrections_says_how_to_train_them(tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", [{"wrong_text": "He go", "right_text": "He goes"}])
    with pytest.raises(InputError, match="--source-column wrong_text --target-column right_text"):
        pairs(path)
    assert pairs(path, source_column="wrong_text", target_column="right_text") == [("He go", "He goes")]


@pytest.mark.parametrize("names", [("prompt", "text"), ("source", "target"), ("user", "assistant")])
def test_the_fix_keeps_the_prompt(names, tmp_path):
    rows = [
        dict(zip(names, ("Q", text), strict=True)) | {"label": text == "Good", "note": "-"} for text in ("Good", "Bad")
    ]
    prepared = following_the_fix(write_jsonl(tmp_path / "d.jsonl", rows), tmp_path, "thumbs")
    assert texts(prepared) == [(f"{ASKED}Good<|end|>", "Good<|end|>")]


def test_a_verdict_is_never_taken_for_the_prompt(tmp_path):
    rows = [{"poem": "Good", "kto_tag": True}, {"poem": "Bad", "kto_tag": False}]
    prepared = following_the_fix(write_jsonl(tmp_path / "d.jsonl", rows), tmp_path, "thumbs")
    assert [read for read, _ in texts(prepared)] == ["Good</s>"]


def test_both_columns_named_still_train_no_bad_row(tmp_path):
    rows = [{"a": "Q", "b": "Bad", "label": False}, {"a": "Q", "b": "Good", "label": True}]
    assert pairs(write_jsonl(tmp_path / "d.jsonl", rows), source_column="a", target_column="b") == [("Q", "Good")]


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("text", "label"),
        ("sentence", "label"),
        ("Review", "Sentiment"),
        ("text", "category"),
        ("review", "rating"),
        ("text", "target"),
    ],
)
@pytest.mark.parametrize("name", ["d.csv", "d.parquet"])
def test_labels_are_refused_and_can_be_named_as_the_target(text, label, name, tmp_path):
    frame, path = pandas.DataFrame({"id": [1, 2], label: [0, 1], text: ["Dull.", "Fun."]}), tmp_path / name
    frame.to_csv(path, index=False) if name == "d.csv" else frame.to_parquet(path)
    assert [trained for _, trained in texts(following_the_fix(path, tmp_path, "label"))] == [
        "0<|end|>",
        "1<|end|>",
    ]
    assert [read for read, _ in texts(Prepared(path, tmp_path, target_column=text))] == ["Dull.</s>", "Fun.</s>"]


@pytest.mark.parametrize(
    ("rows", "kind"),
    [
        ([{"premise": "a", "hypothesis": "b", "label": 2}], "label"),
        ([{"sentence1": "a", "sentence2": "b", "score": 0.4}], "label"),
        ([{"text": "a", "label": "x", "source": "web", "date": "May"}], "label"),
        ([{"text": "a"}, {"text": "b", "labels": [1, 4]}], "label"),
        ([{"prompt": "Q", "completion": "A"}, {"prompt": "Q", "completion": "A", "rejected": "B"}], "preference"),
        ([{"prompt": "Q", "response": text, "helpfulness": score} for text, score in [("A", 4), ("B", 2)]], "scored"),
        ([{"prompt": text, "response": "A", "label": score} for text, score in [("Q", 0.9), ("R", 0.1)]], "scored"),
    ],
)
def test_other_judged_data_is_refused_by_name(rows, kind, tmp_path):
    with pytest.raises(InputError, match=f"this is {kind} data"):
        Prepared(write_jsonl(tmp_path / "d.jsonl", rows), tmp_path)


@pytest.mark.parametrize(
    "extra",
    [
        {"category": ["a", "b", "c"], "score": [0, 1, 5], "source": ["web"] * 3},
        {"score": [0.91, 0.2, 0.5], "rating": [5, 4, 1]},
        {"label": [True] * 3},
        {"label": ["billing", "cards", "other"]},
        {"rejected": [None] * 3, "feedback": ["Too long.", "Fine.", ""]},
        {"positive": [3, 0, 9], "negative": [0, 2, 1]},
    ],
    ids=str,
)
@pytest.mark.parametrize("form", ["pairs", "turns"])
def test_metadata_changes_nothing(extra, form, tmp_path):
    rows = [
        ({"prompt": text, "response": "Good"} if form == "pairs" else {"messages": [USER | {"content": text}, GOOD]})
        | {name: values[number] for name, values in extra.items()}
        for number, text in enumerate("QRS")
    ]
    prepared = Prepared(write_jsonl(tmp_path / "d.jsonl", rows), tmp_path)
    assert [trained for _, trained in texts(prepared)] == ["Good<|end|>"] * 3


@pytest.mark.parametrize("options", [{}, {"target_column": "essay"}])
def test_a_topic_before_a_text_is_its_prompt(options, tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", [{"topic": "Tides", "essay": "They turn."}])
    assert pairs(path, **options) == [("Tides", "They turn.")]


def test_an_odd_value_does_not_hide_the_verdicts(tmp_path):
    rows = [{"prompt": "Q", "completion": text, "label": label} for text, label in [("A", 1), ("B", 0), ("C", "n/a")]]
    assert pairs(write_jsonl(tmp_path / "d.jsonl", rows), target_column="completion") == [("Q", "A"), ("Q", "C")]


def test_translations_may_be_scored_but_not_marked_bad(tmp_path):
    rows = [{"translation": {"en": "Yes", "de": text}, "score": 1.2} for text in ("Ja", "Nein")]
    assert len(pairs(write_jsonl(tmp_path / "d.jsonl", rows))) == 2
    path = write_jsonl(tmp_path / "d.jsonl", [rows[0] | {"approved": True}, rows[1] | {"approved": False}])
    assert pairs(path, source_column="en", target_column="de") == [("Yes", "Ja")]


def test_a_corpus_with_scores_is_text(tmp_path):
    rows = [{"text": "abc", "url": "u", "score": score} for score in (0, 1)]
    assert len(Prepared(write_jsonl(tmp_path / "d.jsonl", rows), tmp_path).train) == 2


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"status": "approved"}, {"status": "Rejected"}),
        ({"review_status": "pending"}, {"review_status": "declined"}),
        ({"metadata": {"feedback": "up"}}, {"metadata": {"feedback": "down"}}),
        ({"metadata": None}, {"metadata": {"review": {"isCorrect": False}}}),
        ({"meta": {"label": 1, "id": 1}}, {"meta": {"label": 0, "id": 2}}),
        ({"metadata.rating": 1}, {"metadata.rating": -1}),
    ],
    ids=str,
)
def test_a_status_and_a_nested_verdict_are_thumbs(good, bad, tmp_path):
    rows = [{"prompt": "Q", "response": "Good"} | good, {"prompt": "Q", "response": "Bad"} | bad]
    with pytest.raises(InputError, match="thumbs data"):
        pairs(path := write_jsonl(tmp_path / "d.jsonl", rows))
    assert pairs(path, target_column="response") == [("Q", "Good")]


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("status", [0, 1]),
        ("review", ["Terrible", *"abcdefgh"]),
        ("status", ["open", "closed"]),
        ("loan_status", ["approved", "rejected"]),
        ("metadata", [{"score": 0.2, "topic": "bad"}, {"score": 0.9, "topic": "good"}]),
    ],
)
def test_other_states_are_metadata(column, values, tmp_path):
    rows = [{"prompt": "Q", "response": "A", column: value} for value in values]
    assert pairs(write_jsonl(tmp_path / "d.jsonl", rows)) == [("Q", "A")] * len(values)


@pytest.mark.parametrize("weigh", [lambda weight: {"weight": weight}, lambda weight: {"meta": {"weight": weight}}])
def test_a_record_of_no_weight_is_left_out_and_other_weights_are_named(weigh, tmp_path):
    rows = [{"messages": [USER, turn]} | weigh(w) for turn, w in [(BAD, 0.0), (GOOD, 1), (GOOD, 0.5), (BAD, -1)]]
    prepared = Prepared(write_jsonl(tmp_path / "d.jsonl", rows), tmp_path)
    assert [trained for _, trained in texts(prepared)] == ["Good<|end|>"] * 2
    assert re.search("2 records of .* are left out.*in 1 record of .* neither 0 nor 1", " ".join(prepared.notices))


def test_the_refusal_of_scored_pairs_says_how_to_train_them(tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", [{"en": "Yes", "de": "Ja", "score": 0.9}])
    assert [trained for _, trained in texts(following_the_fix(path, tmp_path, "label"))] == ["Ja<|end|>"]
