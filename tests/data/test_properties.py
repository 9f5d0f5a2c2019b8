"""What holds of our readers for any content, seeded."""

import contextlib
import csv
import json

import numpy as np
import pytest
import transformers
import yaml
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from loadmaster import InputError, Job
from loadmaster.cli.flags import read_config, split_job
from loadmaster.data.columns import recognise
from loadmaster.data.encoding import CausalEncoder, EncoderDecoderEncoder, LengthLimits
from loadmaster.data.media.attachments import MediaReader
from loadmaster.data.readers.records import Record
from loadmaster.data.readers.sources import open_splits
from loadmaster.data.schema.examples import Chat, Text, Turn
from tests.data.helpers import Prepared, pairs, quotes_read_two_ways
from tests.support import tiny

TRICKY = st.sampled_from(["NA", "null", "nan", "None", "007", "1,50", "1.50", "1e5", "true", "=1+1", "#", "[a]"])
CELLS = TRICKY | st.text('ab ,;\t|"\n\\{}[]1é\u2028\x85😀', min_size=1, max_size=10).filter(str.strip)
ROWS = st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5)
HEADERS = st.sampled_from([("prompt", "completion"), ("Question", " ANSWER "), ("Source", "target")])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@given(ROWS, HEADERS, st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"]), st.data())
def test_a_table_gives_its_cells_however_it_was_saved(folder, rows, header, delimiter, ending, data):
    assume(delimiter != "\t" or not quotes_read_two_ways(rows))
    above = data.draw(st.lists(st.sampled_from([[], ["", ""], ["Training data"], ["My export", ""]]), max_size=2))
    lines = [*above, header, *(line for row in rows for line in [row, *data.draw(st.sampled_from([[], [[]]]))])]
    with (folder / "d.csv").open("w", newline="", encoding=data.draw(st.sampled_from(["utf-8", "utf-8-sig"]))) as file:
        csv.writer(file, delimiter=delimiter, lineterminator=ending).writerows(lines)
    assert pairs(folder / "d.csv") == rows


@given(ROWS, HEADERS, st.sampled_from([None, 0, 2]), st.booleans(), st.sampled_from(["d.json", "d.jsonl"]))
def test_json_gives_its_texts_in_every_layout(folder, rows, header, indent, escaped, name):
    records = [dict(zip(header, row, strict=True)) for row in rows]
    layouts = ["\r\n\r\n".join(json.dumps(each, ensure_ascii=escaped) for each in records)]
    layouts.append("\ufeff" + json.dumps(records, indent=indent, ensure_ascii=escaped))
    if name == "d.json":
        columns = dict(zip(header, zip(*rows, strict=True), strict=True))
        layouts += [json.dumps(each, indent=indent) for each in ({"data": records}, columns)]
    for text in layouts:
        (folder / name).write_bytes(text.encode())
        assert pairs(folder / name) == rows


PIECES = ["prompt", "text", "a", "1", ",", ";", "\t", '"', "\n", "\r", " ", "{", "}", "[", "]", ":", "\0", "\xff", "-"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=20), st.sampled_from(["csv", "tsv", "json", "txt", "yaml"]))
def test_any_bytes_are_read_or_refused_with_a_message(folder, pieces, extension):
    (path := folder / f"any.{extension}").write_bytes("".join(pieces).encode("latin-1"))
    with contextlib.suppress(InputError):
        if extension == "yaml":
            assert read_config(path, ["prompt", "text"]).keys() <= {"prompt", "text"}
        else:
            assert all(str(path) in each.where for each in open_splits(str(path), Job())["train"][0].read())


NAMES = ["messages", "prompt", "completion", "text", "image", "audio", "translation", "history", "role", "content"]
NAMES += ["type", "bytes", "path", "url", "base64", "data", "array", "sampling_rate", "from", "value", "parts"]
VALUES = st.recursive(
    st.sampled_from(
        [None, 1, float("nan"), True, "", "a", "user", "assistant", "image", "<image>", "data:,", "\0.png"]
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=3),
    max_leaves=8,
)
TURNS = st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant"]), "content": st.lists(VALUES, max_size=2)})
FIELDS = st.dictionaries(st.sampled_from(NAMES[:8]), VALUES | st.lists(TURNS, max_size=2), max_size=3)


@settings(max_examples=300)
@given(FIELDS, st.booleans(), st.sampled_from([(), ("image",), ("audio",)]))
def test_any_record_is_an_example_or_refused_with_its_place(folder, fields, encoder_decoder, kinds):
    record = Record("here", fields)
    try:
        example = recognise(record, Job(), encoder_decoder, MediaReader(kinds, (folder,)) if kinds else None).example(
            record
        )
    except InputError as error:
        assert error.problem.startswith("here: ")
    else:
        assert example is None or example.where == "here"


@given(st.floats(0, 1), st.integers(1, 999), CELLS, st.booleans())
def test_a_dumped_config_gives_the_same_job(folder, lr, size, prefix, dashes):
    given = {"lr": lr, "batch_size": size, "source_prefix": prefix, "keep_best": dashes}
    written = {name.replace("_", "-") if dashes else name.upper(): value for name, value in given.items()}
    (folder / "job.yaml").write_text(yaml.safe_dump(written), encoding="utf-8-sig", newline="\r\n")
    assert split_job(read_config(folder / "job.yaml", given))[0] == Job(**given)


@pytest.fixture(scope="module")
def merging_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        special_tokens=tiny.SPECIALS, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(["harbourmasters unloading é"] * 2, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=tiny.CHAT_TEMPLATE
    )


@settings(max_examples=15)
@given(st.integers(0, 2**16), st.integers(2, 300))
def test_a_long_example_is_cut_as_if_all_of_it_were_tokenized(merging_tokenizer, seed, limit):
    random = np.random.default_rng(seed)
    texts = [" ".join(random.choice(["unloading", "é", "x"], size, p=[0.9, 0.05, 0.05])) for size in (9, 30, 2000, 9)]
    turns = [Turn(role, text, role != "user") for role, text in zip(["user", "assistant"] * 2, texts, strict=True)]
    pair = Chat("", [turns[0], turns[1]._replace(text=texts[2])], "\n")
    for example in (Text("", texts[2]), pair, Chat("", turns)):
        (cut,), (whole,) = (
            CausalEncoder(merging_tokenizer, LengthLimits(each, each, True)).encode([example])
            for each in (limit, 10**6)
        )
        assert cut.cut and not whole.cut
        end = np.flatnonzero(whole.labels[:limit] != -100).max(initial=-1) + 1
        assert (cut.inputs.tolist(), cut.labels.tolist()) == (whole.inputs[:end].tolist(), whole.labels[:end].tolist())
        assert isinstance(example, Text) or cut.lost == np.count_nonzero(whole.labels[limit:] != -100)
    ((ids, _),) = EncoderDecoderEncoder(merging_tokenizer, limit).tokenize_side("text", [texts[2]])
    assert ids.tolist() == merging_tokenizer(texts[2])["input_ids"][:limit]


def test_the_work_on_a_long_chat_stops_at_the_cut(monkeypatch):
    encoder, rendered = CausalEncoder(tiny.tokenizer(), LengthLimits(100, 100)), []
    real = encoder.conversations.template.apply
    monkeypatch.setattr(encoder.conversations.template, "apply", lambda *a: rendered.append(len(a[0])) or real(*a))
    turns = [Turn(role, "some words", role == "assistant") for role in ("user", "assistant") * 1000]
    assert encoder.encode([Chat("", turns)])[0].lost > 10_000
    assert sum(rendered) < 3 * len(turns)


def test_roles_as_people_type_them(tmp_path):
    def prepared(*roles):
        turns = [{"role": role, "content": "a"} for role in roles]
        return Prepared(tiny.write_jsonl(tmp_path / "d.jsonl", [{"messages": turns}]), tmp_path)

    assert prepared("User:", "ＡＩ.").texts() == prepared("user", "assistant").texts()
    assert "line 1: turns of the role 'asistant'" in prepared("user", "asistant", "user", "assistant").notices[0]
    with pytest.raises(InputError, match="has 100,002 turns; the limit is 100,000"):
        prepared(*["user", "assistant"] * 50_001)


@pytest.mark.parametrize(
    ("text", "message"), [("lr: 1\nlr: 2", "sets lr twice"), ("#" * 2**20 + "#", "larger than the limit")], ids=range(2)
)
def test_a_config_that_is_refused(text, message, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_config(tmp_path / "job.yaml", ["lr"])
