"""Lengths, windows, held-out examples and the cache."""

import datetime
import json
import shutil

import datasets
import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from loadmaster import InputError, Job
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.data import cache, preparation
from loadmaster.data.batching.feed import order_steps
from loadmaster.data.encoding import CausalEncoder, LengthLimits
from loadmaster.data.schema.examples import Text
from loadmaster.data.store import Examples
from loadmaster.tasks import prepare_data
from tests.data.helpers import Prepared
from tests.support import tiny
from tests.support.tiny import sums, write_jsonl

TOKENIZERS = {wrap: tiny.tokenizer(wrap=wrap) for wrap in (None, "<s> $A", "<s> $A </s>")}
LONG = transformers.LlamaConfig(max_position_embeddings=5000)


@given(st.text("ab \n", min_size=1, max_size=60), st.integers(2, 20), st.sampled_from(list(TOKENIZERS)))
def test_windows_train_each_token_of_a_document_once_after_the_one_before_it(text, length, wrap):
    tokenizer = TOKENIZERS[wrap]
    ids = [2] * bool(wrap) + tokenizer.encode(text, add_special_tokens=False) + [1]
    windows = CausalEncoder(tokenizer, LengthLimits(10**6, length)).encode([Text("", text)])
    places = [(each, at) for each in windows for at in np.flatnonzero(each.labels != -100)]
    assert [each.labels[at] for each, at in places] == ids[1:]
    assert [each.inputs[at - 1] for each, at in places] == ids[:-1]
    assert all(len(each.inputs) == length for each in windows[:-1]) and len(windows[-1].inputs) <= length
    assert not wrap or length == 2 or all(each.inputs[0] == 2 for each in windows)
    assert not any(each.cut or each.continues for each in windows)


def test_a_book_is_trained_whole_unless_the_old_flags_are_given(tmp_path):
    (book := tmp_path / "book.txt").write_text(text := "".join(f"line {n} of a hard-wrapped\n" for n in range(300)))
    whole = Prepared(book, tmp_path, config=LONG, max_length=None)
    assert "".join(trained for _, trained in whole.texts()).replace("\n</s>", "</s>") == text[1:-1] + "</s>"
    assert (whole.summary.examples, whole.summary.cut, whole.summary.unlabelled) == (4, 0, 0)
    assert whole.stored.job.max_length == 2048
    old = Prepared(book, tmp_path, max_length=10, line_by_line=True, truncate=True)
    assert (old.summary.examples, old.summary.cut, old.texts()[1][0]) == (300, 300, "line 1 of ")


def test_conversations_are_whole_up_to_the_models_own_limit(tmp_path):
    rows = [{"question": "q", "answer": "a" * size} for size in (5, 3000)]
    (folder := tmp_path / "in").mkdir()
    write_jsonl(folder / "pairs.jsonl", rows)
    write_jsonl(folder / "texts.jsonl", [{"text": "t" * 2500}])
    whole = Prepared(folder, tmp_path, config=LONG, max_length=None)
    assert whole.train.labelled.tolist() == [6, 3001, 2047, 453]
    assert whole.stored.job.max_length == whole.train.input_lengths.max() > 3000
    assert whole.train.lost_share(2000, windows_too=False) == (whole.stored.job.max_length - 2000) / 5507

    write_jsonl(tmp_path / "d.jsonl", [{"question": "q", "answer": "a" * 6000}])
    cut = Prepared(tmp_path / "d.jsonl", tmp_path, config=LONG, max_length=None)
    assert (cut.stored.job.max_length, cut.summary.cut, cut.summary.lost) == (5000, 1, 6001 - cut.train.labelled[0])
    past = Prepared(tmp_path / "d.jsonl", tmp_path, config=LONG, max_length=7000)
    assert past.notices == ["--max-length 7000 is past the 5,000 positions that the model was made for."]


def test_the_sequences_of_an_example_stay_together(tmp_path):
    rows = [tiny.reasoned_chat(number, 1 + number % 3) for number in range(12)]
    data = write_jsonl(tmp_path / "d.jsonl", rows)
    found = Prepared(data, tmp_path, tiny.tokenizer(tiny.FORGETFUL_TEMPLATE), eval_split=3)
    assert (found.stored.train.examples, found.stored.held_out.examples, found.summary.examples) == (9, 3, 12)
    assert len(found.train) + len(found.held_out) == 24

    def owners(examples, indices):
        return [int(found.texts(examples)[index][0].split("#")[1]) for index in indices]

    seen = owners(found.held_out, range(len(found.held_out)))
    for step in order_steps(found.train.bounds, Job(batch_size=3)):
        own = owners(found.train, step.indices)
        assert len(set(own)) == 3 and not set(own) & set(seen)
        seen += own
    assert sorted(seen) == [number for number in range(12) for _ in range(1 + number % 3)]


def test_held_out_examples_that_are_trained_on_are_not_scored(tmp_path):
    data, held_out = write_jsonl(tmp_path / "d.jsonl", sums(6)), write_jsonl(tmp_path / "e.jsonl", sums(5, start=4))
    found = Prepared(data, tmp_path, eval_data=held_out)
    assert [trained for _, trained in found.texts(found.held_out)] == [f"{r['answer']}<|end|>" for r in sums(3, 6)]
    assert found.notices == [
        "2 of 5 held-out examples are in the training data too, so they are left out of the score."
    ]
    itself = Prepared(data, tmp_path, eval_data=data)
    assert len(itself.held_out) == 6 and "is the training data itself" in itself.notices[0]
    repeats = write_jsonl(tmp_path / "r.jsonl", sums(1) * 6)
    assert Prepared(repeats, tmp_path, eval_split=2).held_out is None
    with pytest.raises(InputError, match="all 2 held-out examples are in the training data too"):
        Prepared(repeats, tmp_path, eval_split=2, keep_best=True)


@pytest.fixture
def tokenized(tmp_path, monkeypatch):
    """Grows each time that data is tokenized, with a cache of its own that takes small entries."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "MIN_ENTRY_BYTES", 0)
    calls, real = [], preparation._tokenize
    monkeypatch.setattr(preparation, "_tokenize", lambda *arguments: calls.append(1) or real(*arguments))
    return calls


def all_of(found):
    saved = {path.name: path.read_bytes() for path in found.stored.tokenizer.iterdir()}
    return found.texts(), found.held_out and found.texts(found.held_out), found.stored.job, saved


def test_moved_data_comes_from_the_cache_with_all_that_was_said_of_it(tokenized, tmp_path):
    first = write_jsonl(tmp_path / "d.jsonl", [row | {"topic": "sums"} for row in sums(9)])
    made = Prepared(first, tmp_path, eval_split=2, max_length=None)
    expected, moved = all_of(made), first.rename(tmp_path / "moved.jsonl")
    found = Prepared(moved, tmp_path, eval_split=2, max_length=None)
    assert len(tokenized) == 1 and all_of(found) == expected
    assert json.loads(expected[-1]["generation_config.json"]) == {"eos_token_id": [4]}
    assert found.notices == [f"not used from {moved}: the column 'topic' (9 records)."]
    assert vars(found.summary) == vars(made.summary) | {"name": str(moved)}
    assert len(Prepared(moved, tmp_path, seed=5, lr=1, max_length=None).train) == 9 and len(tokenized) == 1
    assert (tmp_path / "cache/loadmaster/tokens").stat().st_mode & 0o077 == 0


def test_whatever_changes_a_token_misses_the_cache(tokenized, tmp_path):
    data, template = write_jsonl(tmp_path / "d.jsonl", sums(4)), tmp_path / "t.jinja"
    digests = [
        Prepared(data, tmp_path, **each).train.digest for each in ({}, {"max_length": 36}, {"source_prefix": "x"})
    ]
    digests.append(Prepared(data, tmp_path, tiny.tokenizer(None)).train.digest)
    for opening in ("a", "b", "{{ strftime_now('%d') }}"):
        template.write_text(opening + tiny.CHAT_TEMPLATE)
        for day, hour in ((1, 9), (1, 17), (2, 9)):
            job, source = Job(chat_template=template), ModelSource("tiny", LONG)
            today = datetime.datetime(2020, 1, day, hour)
            stored = prepare_data(str(data), job, source, tiny.tokenizer(), tmp_path, print, today)
            digests.append(Examples(stored.train).digest)
    data.write_text(data.read_text().replace("add", "sum"))
    digests.append(Prepared(data, tmp_path).train.digest)
    assert len(set(digests)) == len(tokenized) == 9


def test_a_data_set_is_found_by_its_content_and_not_by_how_it_was_made(tokenized, tmp_path):
    for answer in ("old", "new"):
        rows = datasets.Dataset.from_list([{"question": "q"}])
        rows.map(lambda _: {"answer": answer}, new_fingerprint="same").save_to_disk(tmp_path / "saved")  # noqa: B023
        assert Prepared(tmp_path / "saved", tmp_path).texts()[0][1] == f"{answer}<|end|>"


def test_a_damaged_or_unwritable_cache_only_costs_time(tokenized, tmp_path):
    data = write_jsonl(tmp_path / "d.jsonl", sums(4))
    expected = all_of(Prepared(data, tmp_path))
    (tokens,) = (tmp_path / "cache").rglob("train.tokens")
    tokens.write_bytes(bytes(tokens.stat().st_size))
    for _ in range(2):
        assert all_of(Prepared(data, tmp_path)) == expected and len(tokenized) == 2
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert all_of(Prepared(data, tmp_path)) == expected


def test_the_entry_used_longest_ago_makes_room(tokenized, tmp_path, monkeypatch):
    def prepare(start):
        Prepared(write_jsonl(tmp_path / "d.jsonl", sums(4, start)), tmp_path)
        return len(tokenized)

    prepare(0)
    monkeypatch.setattr(cache, "MAX_BYTES", 2.5 * cache._size(tmp_path / "cache"))
    assert list(map(prepare, (1, 0, 2, 0, 1))) == [2, 2, 3, 3, 4]
