"""Every template that trl ships, judged by transformers' own `apply_chat_template`."""

import datetime
import functools
import itertools
import json
import random
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from loadmaster import InputError
from loadmaster.data.encoding import CausalEncoder, LengthLimits
from loadmaster.data.readers.records import Record
from loadmaster.data.schema.formats import Format

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.jinja"))}
TODAY = datetime.datetime.now()
WORD = re.compile(r"\b[A-Z][a-z]+\d+\b")  # Each piece of a record has one of its own.
BERTH = {"type": "object", "properties": {"berth": {"type": "string", "description": "Where."}}, "required": ["berth"]}
TOOLS = [{"type": "function", "function": {"name": "moor", "description": "Tool0 ties up.", "parameters": BERTH}}]
# What the models' own generation configs stop on: after a plain answer, and after a call.
STOPS = {
    "cohere2": ["<|END_OF_TURN_TOKEN|>"],
    "gemma3": ["<end_of_turn>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "glm4moe": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "llama3_1": ["<|eot_id|>"],
    "llama3_1_v2": ["<|eot_id|>"],
    "mistral_nemo": ["</s>"],
    "phi3": ["<|end|>"],
    "qwen3": ["<|im_end|>"],
}

pytestmark = pytest.mark.skipif(not TEMPLATES, reason="this release of trl ships no templates")


def turn(role, content, **keys):
    return {"role": role, "content": content, **keys}


def calling(*numbers, content="", **keys):
    function = lambda number: {"name": "moor", "arguments": {"berth": f"Berth{number}"}}  # noqa: E731
    calls = [{"id": f"abcdefg{each:02}", "type": "function", "function": function(each)} for each in numbers]
    return turn("assistant", content, tool_calls=calls, **keys)


def result(number):
    return turn("tool", f"Result{number} is in", tool_call_id=f"abcdefg{number:02}", name="moor")


ASK, AGAIN = turn("user", "Ask1 which berth?"), turn("user", "Ask2 and then?")
SAY, MORE = turn("assistant", "Say1 the fourth."), turn("assistant", "Say2 the fifth.")
THINK = {"reasoning_content": "Think1 it is deep."}
RECORDS = {
    "plain": {"messages": [ASK, SAY]},
    "system": {"messages": [turn("system", "Rule1 be brief."), ASK, SAY]},
    "multi-turn": {"messages": [turn("system", "Rule1 be brief."), ASK, SAY, AGAIN, MORE]},
    "reasoning": {"messages": [ASK, SAY | THINK, AGAIN, MORE | {"reasoning_content": "Think2 it is free."}]},
    "inline": {"messages": [ASK, turn("assistant", "<think>\nThink1 it is deep.\n</think>\n\nSay1 the fourth.")]},
    "call": {"messages": [ASK, calling(1), result(1), SAY], "tools": TOOLS},
    "calls": {"messages": [ASK, calling(1, 2), result(1), result(2), SAY, AGAIN, MORE]},
    "reasoned call": {"messages": [ASK, calling(1, **THINK), result(1), SAY]},
    "call with text": {"messages": [ASK, calling(1, content="Aside1 one moment.")]},
}


@functools.cache
def backend():
    """It merges white space with what follows, and has every template's markers as tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([json.dumps(RECORDS), "a Say b\n\n\n<\n\n", "system user assistant"], trainer)
    markers = re.findall(r"<[/|｜]?[A-Za-z][\w▁]+[|｜]?>|\[/?[A-Z_]{4,}\]", "".join(TEMPLATES.values()))
    tokenizer.add_special_tokens(sorted({"<s>", "</s>", *markers}))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def encoder_for(name):
    backend().chat_template = TEMPLATES[name]
    return CausalEncoder(backend(), LengthLimits(10**6, 10**6), TODAY)


def words(*pieces):
    return set(WORD.findall(json.dumps(pieces).replace("\\n", " ")))


def spellings(messages):
    """The forms in which a server might hand these messages to a template."""

    def spelt(message, typed, text_arguments, bare, moved):
        message = dict(message)
        if moved and (found := re.match(r"<think>(.*)</think>\s*", message["content"], re.DOTALL)):
            message |= {"content": message["content"][found.end() :], "reasoning_content": found[1].strip()}
        if thought := message.get("reasoning_content"):
            message |= {"thinking": thought, "reasoning": thought}
        if text_arguments and "tool_calls" in message:
            message["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
                for call in message["tool_calls"]
            ]
        if bare and not message["content"]:
            del message["content"]
        elif typed:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    forms = [messages]
    if messages[0]["role"] == "system":
        forms.append([turn("user", f"{messages[0]['content']}\n\n{messages[1]['content']}"), *messages[2:]])
    seen = []
    for form, *choices in itertools.product(forms, *[(False, True)] * 4):
        if (each := [spelt(message, *choices) for message in form]) not in seen:
            seen.append(each)
            yield each


def faithful_renderings(record, restored=("Think",)):
    """For each way to give the record that loses none of it: every response's context, and the text through it.

    It may drop the `restored` kinds of words from a response, which can be put back in a target.
    """
    tools, reasons = record.get("tools"), "Think" in json.dumps(record)
    for messages, thinks in itertools.product(spellings(record["messages"]), [False, *[True] * reasons]):
        options = {"tools": tools, "tokenize": False} | ({"enable_thinking": True, "thinking": True} if thinks else {})
        render = functools.partial(backend().apply_chat_template, **options)
        responses = [at for at, each in enumerate(messages) if each["role"] == "assistant" and each.get("weight", 1)]
        try:
            texts = [
                (render(messages[:at], add_generation_prompt=True), render(messages[: at + 1])) for at in responses
            ]
        except Exception:
            continue
        read = words([context for context, _ in texts])
        kept = all(
            {word for word in words(messages[at]) if not word.startswith(restored)} <= words(whole)
            for at, (_, whole) in zip(responses, texts, strict=True)
        )
        others = [each for each in messages[: responses[-1]] if each["role"] != "assistant"]
        garbled = re.search(r"\{'berth': 'Berth|\{'type': 'text'|\\\"berth", texts[-1][1])
        if kept and words(others, tools) <= read and not garbled:
            yield texts


def targets_of(sequences):
    """Each run of labels, with the ids before it and the number of its sequence."""
    found = []
    for number, sequence in enumerate(sequences):
        assert sequence.continues == bool(number) and sequence.labels[-1] != -100
        ids, start = sequence.inputs.tolist(), 0
        for labelled, run in itertools.groupby(sequence.labels.tolist(), lambda label: label != -100):
            labels = list(run)
            if labelled:
                assert labels == ids[start : start + len(labels)]
                found.append((ids[:start], labels, number))
            start += len(labels)
    return found


def judge(encoder, record):
    """Returns the ids that the targets ended on, or nothing if the record was rightly refused."""
    tokenizer = backend()
    try:
        sequences = encoder.encode([Format(target="messages", chat=True).example(Record("here", record))])
    except InputError as error:
        assert "--chat-template" in error.fix and error.problem.startswith("here: the chat template ")
        assert next(faithful_renderings(record), None) is None, error
        return []
    targets, stops = targets_of(sequences), sequences[0].stop_ids
    contexts = [context for context, _, _ in targets]
    encode = functools.partial(tokenizer.encode, add_special_tokens=False)
    matches = (
        each
        for each in faithful_renderings(record, ("Think", "Aside"))
        if [encode(text) for text, _ in each] == contexts
    )
    texts = next(matches, None)
    assert texts, [tokenizer.decode(context) for context in contexts]
    responses = [each for each in record["messages"] if each["role"] == "assistant" and each.get("weight", 1)]
    for response, (_, ids, _), (context, whole) in zip(responses, targets, texts, strict=True):
        target = tokenizer.decode(ids[:-1])
        assert sorted(WORD.findall(target)) == sorted(words(response)), target
        assert ids[-1] in stops and ids[-1] in tokenizer.added_tokens_decoder and not set(stops) & set(ids[:-1])
        if whole.startswith(context) and words(response) <= words(whole) and "<think>" not in response["content"]:
            assert whole.startswith((context + target).rstrip()), target
        tags = re.findall(r"</?think>", re.search(r"(<think>\s*)?(</think>\s*)?\Z", context)[0] + target)
        assert tags in ([], ["</think>"], ["<think>", "</think>"]), (context, target)
        if "Think" in target and tags:
            assert re.search(r"Think\d[^<]*</think>", target), target
    for (context, ids, number), (following, _, next_number) in itertools.pairwise(targets):
        assert (following[: len(context + ids)] == context + ids) == (number == next_number)
    return [ids[-1] for _, ids, _ in targets]


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_response_is_trained_as_it_will_be_used(name):
    encoder = encoder_for(name)
    ends = {kind: judge(encoder, record) for kind, record in RECORDS.items()}
    assert all(ends[kind] for kind in ("plain", "system", "multi-turn", "reasoning", "inline"))
    if name in STOPS:
        assert backend().convert_ids_to_tokens(list(dict.fromkeys(ends["plain"] + ends["call"]))) == STOPS[name]


@pytest.mark.skipif("gptoss" not in TEMPLATES, reason="this release of trl lacks it")
def test_inline_reasoning_takes_the_channel_that_a_field_does():
    records = RECORDS["inline"], {"messages": [ASK, SAY | THINK]}
    examples = [Format(target="messages", chat=True).example(Record("here", each)) for each in records]
    inline, field = encoder_for("gptoss").encode(examples)
    assert inline.labels.tolist() == field.labels.tolist()


def random_record(draw):
    numbers = itertools.count(1)

    def text(kind):
        around = ["", "", "", "é 中 ", '"a" ', "{0} ", "<b> ", "- one\n\n- two\n", "7 ", "user "]
        return f"{draw.choice(around)}{kind}{next(numbers)} {draw.choice(around)}."

    def thought():
        return {"reasoning_content": f"Think{next(numbers)} so."} if reasons and draw.random() < 0.7 else {}

    reasons, calls = draw.random() < 0.4, draw.random() < 0.5
    messages = [turn("system", text("Rule"))] if draw.random() < 0.4 else []
    for last in reversed(range(draw.choice([1, 1, 2, 3]))):
        messages.append(turn("user", draw.choice(["", "", " "]) + text("Ask") + draw.choice(["", "", "\n"])))
        while calls and draw.random() < 0.5:
            called = list(itertools.islice(numbers, draw.choice([1, 1, 1, 2])))
            messages += [calling(*called, **thought()), *map(result, called)]
        messages.append(
            turn("assistant", text("Say"), **({"weight": 0} if last and draw.random() < 0.3 else thought()))
        )
    return {"messages": messages} | ({"tools": TOOLS} if calls and draw.random() < 0.5 else {})


@pytest.mark.parametrize("seed", range(20))
def test_random_conversations(seed):
    draw = random.Random(seed)
    encoder = encoder_for(draw.choice(sorted(TEMPLATES)))
    assert sum(bool(judge(encoder, random_record(draw))) for _ in range(12))
