"""Conversations as people store them, and what the run says and saves of them."""

import datetime
import json

import datasets
import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from loadmaster import InputError, Job
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.data.columns import recognise
from loadmaster.data.encoding import CausalEncoder, LengthLimits
from loadmaster.data.media.attachments import MediaReader
from loadmaster.data.readers.records import Record
from loadmaster.data.readers.splits import choose_parts
from loadmaster.data.render.chat import UNPROMPTED
from loadmaster.data.schema.examples import Chat, Turn
from loadmaster.data.schema.formats import Format
from loadmaster.data.tokenizing import DatasetTokenizer
from tests.data.helpers import Prepared
from tests.support import tiny
from tests.support.tiny import write_jsonl

PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
WITH_TOOLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}{{ ' ' + m.name if m.name }}\n"
    "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls %}<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>{% endfor %}"
    "<|end|>{% endfor %}" + PROMPT
)
SCHEMA = {"name": "moor", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": SCHEMA}]
CALL = {"name": "moor", "arguments": {"berth": 4}}
PAIR = {"instruction": "Q", "output": "A"}


def turn(role, content, **keys):
    return {"role": role, "content": content, **keys}


def shared(*turns):
    return [{"from": role, "value": value} for role, value in turns]


USER, ASSISTANT = turn("user", "Q"), turn("assistant", "A")


@pytest.fixture
def prepare(tmp_path):
    def prepare(*rows, template=WITH_TOOLS, **options):
        return Prepared(write_jsonl(tmp_path / "d.jsonl", rows), tmp_path, tiny.tokenizer(template), **options)

    return prepare


@pytest.mark.parametrize(
    "row",
    [
        {
            "tools": TOOLS,
            "messages": [
                USER,
                turn(
                    "assistant",
                    None,
                    reasoning_content="R",
                    tool_calls=[{"id": "c", "function": CALL | {"arguments": '{"berth":4}'}}],
                ),
                turn("tool", "done", tool_call_id="c"),
                ASSISTANT,
            ],
        },
        {
            "functions": [SCHEMA],
            "messages": [
                USER,
                {"role": "assistant", "thinking": "R", "function_call": CALL},
                turn("function", "done", name="moor"),
                ASSISTANT,
            ],
        },
        {
            "tools": json.dumps([SCHEMA]),
            "conversations": shared(
                ("human", "Q"),
                ("function_call", "<think>\nR\n</think>\n\n" + json.dumps(CALL)),
                ("observation", "done"),
                ("gpt", "A"),
            ),
        },
        {
            "tools": [json.dumps(TOOLS[0])],
            "messages": [
                USER,
                turn("assistant", "<think>R</think>"),
                turn("tool_call", json.dumps(CALL | {"arguments": json.dumps(CALL["arguments"])})),
                turn("tool_response", "done"),
                ASSISTANT,
            ],
        },
        {
            "tools": [{"name": "moor", "input_schema": {"type": "object"}}],
            "messages": [
                USER,
                turn(
                    "assistant",
                    [
                        {"type": "thinking", "thinking": "R", "signature": "x"},
                        {"type": "tool_use", "id": "t", "name": "moor", "input": {"berth": 4}},
                    ],
                ),
                turn(
                    "user", [{"type": "tool_result", "tool_use_id": "t", "content": [{"type": "text", "text": "done"}]}]
                ),
                ASSISTANT,
            ],
        },
        {
            "tools": json.dumps(TOOLS),
            "messages": [
                turn("user", [{"type": "text", "value": "Q"}], loss_weight=0.0),
                turn(
                    "assistant", [{"type": "reasoning", "value": "R"}, {"type": "tool_call", "value": json.dumps(CALL)}]
                ),
                turn("tool", [{"type": "text", "value": "done"}]),
                turn("assistant", [{"type": "text", "value": "A"}], loss_weight=1.0),
            ],
        },
    ],
    ids=["OpenAI", "older OpenAI", "ShareGPT", "ms-swift", "Anthropic", "LLaMA-Factory"],
)
def test_every_spelling_of_a_call_gives_the_same_example(row, prepare):
    call = '<think>R</think><call>moor {"berth": 4}</call><|end|>'
    read = f"{json.dumps(TOOLS)}<|start|>user\nQ<|end|><|start|>assistant\n{call}<|start|>tool moor\ndone<|end|>"
    prepared = prepare(row)
    assert prepared.texts() == [(read + "<|start|>assistant\nA<|end|>", call + "A<|end|>")]
    assert not prepared.notices


def test_parquet_adds_no_arguments_but_json_text_keeps_its_nulls(prepare, tmp_path):
    def row(arguments):
        return {"messages": [USER, turn("assistant", "", tool_calls=[{"function": CALL | {"arguments": arguments}}])]}

    rows = [row({"berth": 4}), row({"quay": "a"})]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "d.parquet")
    assert Prepared(tmp_path / "d.parquet", tmp_path, tiny.tokenizer(WITH_TOOLS)).texts() == prepare(*rows).texts()
    assert prepare(row('{"berth": null}')).texts()[0][1] == '<call>moor {"berth": null}</call><|end|>'


@pytest.mark.parametrize(
    "flag",
    [
        {"weight": 0},
        {"train": False},
        {"training": "false"},
        {"loss": False},
        {"loss_weight": 0.0},
        {"masked": True},
        {"label": False},
        {"label": -1},
        {"Feedback": "Thumbs down"},
        {"is_rejected": "TRUE"},
        {"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]},
        {"content": [{"type": "text", "text": "no", "train": False}]},
    ],
    ids=str,
)
def test_a_flagged_turn_is_read_and_not_trained(flag, prepare):
    ((read, trained),) = prepare({"messages": [USER, turn("assistant", "no") | flag, USER, ASSISTANT]}).texts()
    assert "\nno<|end|>" in read and trained == "A<|end|>"


@pytest.mark.parametrize(
    "history",
    [
        [["q", "a"]],
        '[["q", "a"]]',
        "[['q', 'a']]",
        [turn("user", "q"), turn("assistant", "a")],
        shared(("human", "q"), ("gpt", "a")),
    ],
)
def test_history_and_tools_beside_a_pair(history, prepare):
    turns = [turn("system", "S"), turn("user", "q"), turn("assistant", "a", weight=0), USER, ASSISTANT]
    beside = prepare(PAIR | {"history": history, "system": "S", "tools": json.dumps(TOOLS)}).texts()
    assert beside == prepare({"messages": turns, "tools": TOOLS}).texts()


def test_a_label_that_is_a_class_excludes_nothing(prepare):
    labels = ("greeting", 3, True, False)
    prepared = prepare(*({"messages": [USER | {"label": 0}, ASSISTANT | {"label": each}]} for each in labels))
    assert [trained for _, trained in prepared.texts()] == ["A<|end|>"] * 3
    assert prepared.summary.unused["responses that their 'label' excludes, which are only read"] == 1


def calling(*ids):
    return turn("assistant", "", tool_calls=[{"id": each, "function": CALL | {"name": f"f{each}"}} for each in ids])


@pytest.mark.parametrize("calls", [[calling("1", "2")], [calling("1"), calling("2")]], ids=["one turn", "two turns"])
@pytest.mark.parametrize(
    "keys", [({"tool_call_id": "2"}, {"tool_call_id": "1"}), ({}, {"tool_call_id": "1"}), ({"name": "f2"}, {})], ids=str
)
def test_results_take_the_order_of_their_calls(calls, keys, prepare):
    exchange = [USER, *calls, turn("tool", "two", **keys[0]), turn("tool", "one", **keys[1]), ASSISTANT]
    ((read, _),) = prepare({"messages": exchange * 2}).texts()
    assert read.count("tool f1\none<|end|><|start|>tool f2\ntwo") == 2


def test_an_image_moves_with_its_result(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.png").touch()
    results = [turn("tool", "<image>", tool_call_id=each) for each in "21"]
    row = {"messages": [USER, calling("1", "2"), *results, ASSISTANT], "images": ["b.png", "a.png"]}
    chat = Format(target="messages", chat=True, media=MediaReader(("image",), (tmp_path,))).example(Record("here", row))
    assert [each.call_id for each in chat.turns[2:4]] == ["1", "2"]
    assert "a.png" in repr(chat.attachments[0]) and "b.png" in repr(chat.attachments[1])


@pytest.mark.parametrize("spell", [list, json.dumps])
@pytest.mark.parametrize("response", ["B", turn("assistant", "B")], ids=str)
def test_turns_that_end_on_a_request_are_the_prompt_of_a_response_column(spell, response, prepare):
    asking, whole = spell([USER, ASSISTANT, USER]), spell([USER, ASSISTANT])
    prepared = prepare(
        {"messages": asking, "response": response},
        {"messages": whole, "response": response},
        {"messages": asking, "summary": "S"},
        {"messages": asking, "response": ""},
    )
    assert [trained for _, trained in prepared.texts()] == ["B<|end|>", "A<|end|>", "A<|end|>"]
    assert (
        prepared.summary.formats == ["messages -> response"] and prepared.summary.unused["the column 'response'"] == 1
    )
    named = prepare({"messages": asking, "response": response}, target_column="messages")
    assert [trained for _, trained in named.texts()] == ["A<|end|>"]


@pytest.mark.parametrize(
    ("beside", "options", "trained", "unused"),
    [
        ({"reasoning": "R r"}, {}, "<think>R r</think>A<|end|>", None),
        ({"Complex_CoT": "<think>R r</think>"}, {"template": None}, "<think>\nR r\n</think>\n\nA</s>", None),
        ({"reasoning": "on"}, {}, "A<|end|>", "reasoning"),
        ({"cot": "R r", "output": "<think>S</think>A"}, {}, "<think>S</think>A<|end|>", "cot"),
        ({"cot": "R r"}, {"target_column": "output"}, "A<|end|>", "cot"),
        ({"cot": "R r"}, {"config": transformers.T5Config()}, "A", "cot"),
    ],
)
def test_a_column_of_reasoning_beside_a_pair(beside, options, trained, unused, prepare):
    prepared = prepare(PAIR | beside, **options)
    assert prepared.texts()[0][1].removeprefix("<s>") == trained
    assert list(prepared.summary.unused) == ([f"the column {unused!r}"] if unused else [])


def test_a_system_prompt_that_some_responses_will_not_see_is_named(prepare):
    template = WITH_TOOLS.replace("in messages", "in messages if m.role != 'system' or messages[-1].role != 'tool'")
    system, used = turn("system", "S"), [calling("1"), turn("tool", "one")]
    rows = [system, USER, *used, ASSISTANT, USER, ASSISTANT], [system, USER, ASSISTANT, USER, ASSISTANT]
    assert prepare(*({"messages": each} for each in rows), template=template).summary.unused == {UNPROMPTED: 1}


def test_a_target_of_turns_may_repeat_its_source(prepare):
    named = {"source_column": "prompt", "target_column": "reply"}
    assert prepare({"prompt": "Q", "reply": [USER, ASSISTANT]}, **named).texts() == prepare(PAIR).texts()


def test_what_is_not_used_is_named_with_its_count(prepare):
    plain = {"messages": [USER, ASSISTANT]}
    prepared = prepare(
        plain,
        plain | {"topic": "a"},
        plain | {"topic": "b", "note": None},
        {"messages": [turn("system", "S"), USER | {"name": "Ann", "mood": "calm"}, ASSISTANT, USER], "system": "T"},
        {"messages": [ASSISTANT, USER, ASSISTANT | {"weight": 0.5}]},
    )
    assert prepared.summary.unused == {
        "the column 'topic'": 2,
        "the column 'system', beside another system prompt": 1,
        "the key 'mood' of a turn": 1,
        "turns after the last trained response": 1,
        "an opening response, which answers nothing and is only read": 1,
        "a 'weight' other than 0 or 1, which counts as 1": 1,
    }
    assert "the column 'topic' (2 records)" in prepared.notices[-1]
    other = prepare(PAIR | {"history": "Asthma since 2001.", "tools": ["hammer"]})
    assert other.summary.unused == {"the column 'history'": 1, "the column 'tools'": 1}
    assert prepare({"text": "a"}, {"text": "b", "system": "S"}).summary.unused == {"the column 'system'": 1}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ({"tool_calls": [{"function": CALL | {"arguments": "{berth: 4"}}]}, "arguments of 'moor' should be a JSON"),
        ({"tool_calls": [{"function": {"arguments": {}}}]}, "a tool call should name its function"),
        ({"tool_calls": [{"function": CALL | {"arguments": nested(70)}}]}, "nested more than 64 levels"),
        ({"content": [{"type": "video", "url": "a.mp4"}]}, "a part that is not text"),
        ({"train_detail": [{"train": False}, {"train": True}]}, "marks only a part of its text"),
        ({"weight": -1}, "'weight' should be true, false or a weight of 0 or more"),
    ],
)
def test_a_turn_that_cannot_be_read_is_refused(response, message, prepare):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        prepare({"messages": [USER, ASSISTANT | response]})


def test_reasoning_follows_a_generation_prompt_that_opens_it(prepare):
    template = tiny.CHAT_TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    template = template.replace("assistant\n", "assistant\n<think>\n")
    outputs = ("<think>\nR\n</think>A", "R\n</think>A", "A")
    texts = prepare(*(PAIR | {"output": each} for each in outputs), template=template).texts()
    context = "<|start|>user\nQ<|end|>\n<|start|>assistant\n<think>\n"
    targets = ["R\n</think>A<|end|>"] * 2 + ["\n</think>\n\nA<|end|>"]
    assert texts == [(context + target, target) for target in targets]
    with pytest.raises(InputError, match=r"closes the reasoning in its generation prompt.*\n.*--chat-template"):
        prepare(PAIR | {"output": outputs[0]}, template=template.replace("<think>\n", "<think></think>"))


@pytest.mark.parametrize(
    "guard", ["{{ raise_exception('no') if messages[0].role == 'system' }}", "{% set messages = messages[-2:] %}"]
)
def test_a_system_prompt_with_no_place_opens_the_request(guard, prepare):
    template = guard.replace("messages[-2:]", "messages | rejectattr('role', 'eq', 'system')") + tiny.CHAT_TEMPLATE
    prepared = prepare(PAIR | {"system": "S"}, template=template)
    assert prepared.texts()[0][0] == "<|start|>user\nS\n\nQ<|end|>\n<|start|>assistant\nA<|end|>"
    assert "in 1 record of" in prepared.notices[0] and "no place for the system prompt" in prepared.notices[0]


def test_a_template_for_tools_may_need_them_and_close_a_last_result_differently(prepare):
    for_tools = "{% for tool in tools %}{{ tool.function.name }}{% endfor %}" + WITH_TOOLS.replace(
        "<|end|>", "{{ '\n' if m.role == 'tool' and not loop.last }}<|end|>"
    ).replace("{{ tools | tojson if tools }}", "")
    turns = [USER, turn("assistant", "", tool_calls=[{"function": CALL}]), turn("tool", "done"), ASSISTANT]
    prepared = prepare({"messages": turns, "tools": TOOLS}, template={"default": WITH_TOOLS, "tool_use": for_tools})
    ((read, trained),) = prepared.texts()
    assert read.startswith("moor<|start|>") and read.endswith("done<|end|><|start|>assistant\nA<|end|>")
    assert trained == '<call>moor {"berth": 4}</call><|end|>A<|end|>'


@pytest.mark.parametrize(
    "end",
    ["<|start|>assistant\n{{ '<think></think>' if not enable_thinking }}", "<|start|>system\nGo.<|end|>" + PROMPT],
)
def test_what_a_template_writes_after_any_last_turn_is_not_trained(end, prepare):
    calling = turn("assistant", "", tool_calls=[{"function": CALL}])
    responses = ASSISTANT, ASSISTANT | {"reasoning_content": "R"}, calling
    prepared = prepare(*({"messages": [USER, each]} for each in responses), template=WITH_TOOLS.replace(PROMPT, end))
    targets = ["A<|end|>", "<think>R</think>A<|end|>", '<call>moor {"berth": 4}</call><|end|>']
    assert [trained for _, trained in prepared.texts()] == targets


@pytest.mark.parametrize(
    ("content", "response"),
    [
        ("m.content.replace('\\n\\n', '\\n')", "One.\n\nTwo."),
        ("m.content.split('</think>')[-1]", "Put it between <think> and </think> tags."),
        ("m.content.split('</think>')[-1]", "It ends on `</think>` there."),
    ],
)
def test_a_response_that_the_template_would_edit_is_trained_as_written(content, response, prepare):
    prepared = prepare(PAIR | {"output": response}, template=WITH_TOOLS.replace("m.content", content))
    assert prepared.texts()[0][1] == response + "<|end|>"


def test_reasoning_is_opened_once_and_closed_once(prepare):
    opening = tiny.CHAT_TEMPLATE.replace("{{ m.content", "{{ '<think>' if m.role == 'assistant' }}{{ m.content")
    template = opening.replace("assistant\n", "assistant\n<think>")
    assert prepare(PAIR, template=template).texts()[0][1] == "\n</think>\n\nA<|end|>"
    reasoned = "<think>R</think>A"
    prepared = prepare(PAIR | {"output": reasoned}, template=opening.replace("<think>", "<think></think>"))
    assert prepared.texts()[0][1] == reasoned + "<|end|>"


def test_a_response_that_quotes_the_stop_token_of_calls_does_not_stop_there(prepare):
    template = WITH_TOOLS.replace("<|end|>", "{{ '<pad>' if m.tool_calls else '<|end|>' }}")
    prepared = prepare(PAIR | {"output": "a <pad> b"}, template=template)
    assert prepared.texts()[0][1] == "a <pad> b<|end|>" and 0 not in prepared.train[0][1]


def test_a_cut_conversation_keeps_the_system_prompt_that_its_template_needs(prepare):
    template = "{{ raise_exception('no') if messages[0].role != 'system' }}" + tiny.CHAT_TEMPLATE
    prepared = prepare({"messages": [turn("system", "S"), *[USER, ASSISTANT] * 3]}, template=template, max_length=40)
    assert (prepared.texts()[0][1], prepared.summary.lost) == ("A<|end|>", 4)


def test_a_response_stops_once(prepare):
    prepared = prepare(PAIR | {"output": "A<|end|>"}, PAIR | {"output": "a <|end|> b </s> c"})
    assert [trained for _, trained in prepared.texts()] == ["A<|end|>", "a <|end|> b </s> c<|end|>"]
    labels = prepared.train[1][1].tolist()
    assert labels.count(labels[-1]) == 1 and 1 not in labels


def spaced_tokenizer(template):
    """As SentencePiece does, it opens a text with a space and joins a space to the next word."""
    pieces = ["<unk>", "</s>", "▁", "▁A", "▁Q", "A", "Q", "\n", ":", "<e>"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, False))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["</s>", AddedToken("<e>", lstrip=True, rstrip=True)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)


@pytest.mark.parametrize(
    "template",
    [None, "{% for m in messages %}{{ m.content }}{{ ' <e> : ' if m.role == 'user' else '</s>' }}{% endfor %}"],
)
def test_no_token_spans_the_end_of_the_context(template):
    tokenizer = spaced_tokenizer(template)
    (encoded,) = CausalEncoder(tokenizer, LengthLimits(99, 99)).encode(
        [Chat("", [Turn("user", "Q"), Turn("assistant", "A", True)], ": ")]
    )
    context = tokenizer.encode("Q <e> : " if template else "Q: ")
    assert encoded.inputs.tolist() == context + tokenizer.convert_tokens_to_ids(["A", "</s>"])
    assert encoded.labels.tolist() == [-100] * len(context) + encoded.inputs[-2:].tolist()


@pytest.mark.parametrize(
    "content",
    [
        "m.content | trim",
        "m.content | tojson",
        "m.content[:12]",
        "m.content | replace('/quiet', '')",
        "m.content | replace(word, '')",
        "m.content ~ ('!' if m.content | length > 20 else '')",
        "m.content ~ ('!' if m.content.endswith('please') else '')",
        "m.content ~ ('!' if m.content == 'stop' else '')",
        "m.content ~ ('!' if 'urgent' in m.content | lower else '')",
        "m.content.strip('*')",
        "m.content ~ ('!' if m.content[:5] == 'do it' else '')",
        "m.content ~ ('!' if m.content[0] in '#*' else '')",
    ],
)
def test_a_template_that_looks_into_a_request_is_followed(content, prepare):
    template = "{% set word = 'hush' %}" + tiny.CHAT_TEMPLATE.replace(
        "m.content", f"({content}) if m.role == 'user' else m.content"
    )
    requests = ["a", " a\n", 'a "b" {0}', "a /quiet", "a hush", "do it please", "stop", "URGENT", "*a*", "a" * 30]
    prepared = prepare(*(PAIR | {"instruction": each} for each in requests), template=template)
    for request, (read, _) in zip(requests, prepared.texts(), strict=True):
        context = prepared.tokenizer.apply_chat_template(
            [turn("user", request)], tokenize=False, add_generation_prompt=True
        )
        assert read == context + "A<|end|>"


@pytest.mark.parametrize("row", [{"text": "<s>Q"}, {"question": "<s>Q", "answer": "A"}])
def test_text_that_has_a_start_token_gets_no_second(row, tmp_path):
    prepared = Prepared(write_jsonl(tmp_path / "d.jsonl", [row]), tmp_path, tiny.tokenizer(None, "<s> $A"))
    assert prepared.texts()[0][0].startswith("<s>Q")


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_the_order_of_files_does_not_decide_whether_pairs_are_templated(names, tmp_path):
    (folder := tmp_path / "data").mkdir()
    write_jsonl(folder / f"{names[0]}.jsonl", [PAIR])
    write_jsonl(folder / f"{names[1]}.jsonl", [{"messages": [USER, ASSISTANT]}])
    assert Prepared(folder, tmp_path, tiny.tokenizer(None)).texts() == [("<s>User: Q\nAssistant: A</s>", " A</s>")] * 2


def tokenized(folder, rows, tokenizer, **options):
    job = Job(max_length=500, **options)
    tokenizing = DatasetTokenizer(
        job,
        ModelSource("tiny", transformers.LlamaConfig()),
        tokenizer,
        0,
        recognise,
        print,
        datetime.datetime.now(),
        print,
    )
    parts, _ = choose_parts(str(write_jsonl(folder / "d.jsonl", rows)), job, print)
    tokenizing.write(parts, folder / "tokens")
    return tokenizing


def test_the_saved_tokenizer_stops_where_the_targets_do(tmp_path):
    calling = {"messages": [USER, turn("assistant", "", tool_calls=[{"function": CALL}])]}
    tokenizer = tiny.tokenizer(WITH_TOOLS.replace("<|end|>", "{{ '<pad>' if m.tool_calls else '<|end|>' }}"))
    stop_ids = tokenized(tmp_path, [calling], tokenizer).stop_ids
    tokenizer.save_pretrained(tmp_path / "saved")
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert (saved.convert_ids_to_tokens(stop_ids), saved.eos_token) == (["<|end|>", "<pad>"], "<|end|>")

    tokenizer = tiny.tokenizer()
    assert (tokenized(tmp_path, [{"text": "a"}], tokenizer).stop_ids, tokenizer.eos_token) == ([1], "</s>")
    tokenizer = tiny.tokenizer("{{ eos_token }}" + tiny.CHAT_TEMPLATE)  # Another eos_token would change its contexts.
    assert (tokenized(tmp_path, [PAIR], tokenizer).stop_ids, tokenizer.eos_token) == ([4], "</s>")


def test_a_template_sees_the_date_of_the_run(tmp_path):
    encoder = CausalEncoder(
        tokenizer := tiny.tokenizer("{{ strftime_now('%d %b %Y') }}" + tiny.CHAT_TEMPLATE),
        LengthLimits(99, 99),
        datetime.datetime(2001, 2, 3),
    )
    (encoded,) = encoder.encode([Chat("", [Turn("user", "Q"), Turn("assistant", "A", True)])])
    assert tokenizer.decode(encoded.inputs.tolist()).startswith("03 Feb 2001<|start|>")


def test_a_template_comes_from_a_file_or_a_model(prepare, tmp_path):
    (tmp_path / "t.jinja").write_text(WITH_TOOLS, encoding="utf-8-sig", newline="\r\n")
    named = {"default": tiny.CHAT_TEMPLATE, "tool_use": WITH_TOOLS}
    tiny.tokenizer(named).save_pretrained(tmp_path / "model")
    tiny.tokenizer(named).save_pretrained(tmp_path / "older", save_jinja_files=False)
    row = PAIR | {"tools": TOOLS}
    for name, template in {"t.jinja": WITH_TOOLS, "model": named, "older": named}.items():
        prepared = prepare(row, template=None, chat_template=str(tmp_path / name))
        assert (prepared.texts(), prepared.tokenizer.chat_template) == (prepare(row).texts(), template)


def test_markers_that_are_not_tokens_are_named(prepare, tmp_path):
    (path := tmp_path / "t.jinja").write_text(tiny.CHAT_TEMPLATE.replace("<|", "<|im_"))
    prepared = prepare(PAIR, chat_template=str(path))
    assert prepared.texts()[0][1] == "A</s>"
    assert "responses end on </s>. --add-tokens '<|im_start|>,<|im_end|>'" in prepared.notices[0]


def test_the_markers_named_are_those_of_the_data(prepare, tmp_path):
    (path := tmp_path / "t.jinja").write_text(WITH_TOOLS)
    assert not prepare(PAIR, chat_template=str(path)).notices
    rows = {"messages": [USER, ASSISTANT | {"thinking": "R"}]}, {"messages": [USER, calling("1")], "tools": TOOLS}
    (notice,) = prepare(*rows, chat_template=str(path), add_tokens=("<mine>",)).notices
    assert "--add-tokens '<mine>,<think>,</think>,<call>,</call>'" in notice


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "does not exist"),
        ("Hello", "holds no chat template"),
        ("{% for m in messages %}", "not valid Jinja"),
        ("{{ messages | length }}", "leaves out the request or the response"),
    ],
)
def test_a_template_that_is_none_is_refused(text, message, prepare, tmp_path):
    if text:
        (tmp_path / "t.jinja").write_text(text)
    with pytest.raises(InputError, match=message):
        prepare(PAIR, chat_template=str(tmp_path / "t.jinja"))


def test_too_many_responses_are_refused(prepare):
    with pytest.raises(InputError, match="2,001 responses to train; the limit is 2,000"):
        prepare({"messages": [USER, ASSISTANT] * 2001}, max_length=10**6)
