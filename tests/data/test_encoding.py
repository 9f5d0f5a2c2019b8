import pytest
import transformers

from loadmaster import InputError
from tests.data.helpers import Prepared
from tests.support import tiny
from tests.support.tiny import sums, write_jsonl

ROLES = ["system", "user", "assistant", "user", "assistant"]
TEXTS = ["S", "Q1", "A1", "Q2", "A2"]
CHAT = {"messages": [{"role": role, "content": text} for role, text in zip(ROLES, TEXTS, strict=True)]}
TURN = "<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n"
PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
T5 = transformers.T5Config()


def prepare(folder, rows, **options):
    return Prepared(write_jsonl(folder / "d.jsonl", rows), folder, **options)


@pytest.mark.parametrize(
    ("template", "trained"),
    [
        (tiny.CHAT_TEMPLATE, ["A1<|end|>A2<|end|>"]),
        (
            "{% for m in messages %}<|start|>{{ m.role }}\n{{ '(think)' if loop.last and m.role == 'assistant' }}"
            "{{ m.content }}<|end|>\n{% endfor %}" + PROMPT,
            ["(think)A1<|end|>", "(think)A2<|end|>"],
        ),
        (
            "{% for m in messages %}" + TURN + "{% endfor %}" + PROMPT + "{{ '</s>' if not add_generation_prompt }}",
            ["A1<|end|>A2<|end|>"],
        ),
        (
            "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}"
            "{{ m.content }}]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
            ["A1</s>", "A2</s>"],
        ),
        (
            "{% for m in messages %}## {{ m.role }}\n{{ m.content }}\n\n{% endfor %}"
            "{{ '## assistant\n' if add_generation_prompt }}",
            ["A1</s>", "A2</s>"],
        ),
        (
            "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{{ '<pad>' if m.role == 'assistant' }}<|end|>"
            "{% endfor %}<|start|>assistant\n{{ '' }}",
            ["A1<pad><|end|>A2<pad><|end|>"],
        ),
        (
            "{% for m in messages %}{{ '<s>' if m.role == 'assistant' else '<|start|>' }}{{ m.content }}"
            "{% endfor %}<s>",
            ["A1<|start|>A2<|start|>"],
        ),
        (None, [" A1</s> A2</s>"]),
    ],
    ids=[
        "plain",
        "last turn differs",
        "closed at the end",
        "system prompt moves",
        "no end marker",
        "always prompts",
        "next role ends it",
        "no template",
    ],
)
def test_only_responses_are_trained(template, trained, tmp_path):
    prepared = prepare(tmp_path, [CHAT], tokenizer=tiny.tokenizer(template))
    texts = prepared.texts()
    context = prepared.tokenizer.apply_chat_template(CHAT["messages"][:-1], tokenize=False, add_generation_prompt=True)
    assert [labelled for _, labelled in texts] == trained and prepared.summary.examples == 1
    assert texts[-1][0].startswith(context) and trained[-1].endswith(texts[-1][0].removeprefix(context))


def test_a_tokenizer_without_offsets(tmp_path):
    tokenizer = transformers.ByT5Tokenizer()
    assert not tokenizer.is_fast
    assert prepare(tmp_path, [{"question": "Q", "answer": "A"}], tokenizer=tokenizer).texts() == [("Q\nA</s>", "A</s>")]


def test_a_template_gets_no_second_start_token(tmp_path):
    tokenizer = tiny.tokenizer("<s>" + tiny.CHAT_TEMPLATE, "<s> $A")
    assert prepare(tmp_path, [CHAT], tokenizer=tokenizer).texts()[0][0].startswith("<s><|start|>")


@pytest.mark.parametrize("wrap", ["<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "abc"}, ("<s>abc</s>", "abc</s>")),
        ({"prompt": "a", "completion": " b"}, ("<s>a b</s>", " b</s>")),
        ({"question": "a", "answer": "b"}, ("<s>a\nb</s>", "b</s>")),
    ],
)
def test_without_a_template(row, expected, wrap, tmp_path):
    assert prepare(tmp_path, [row], tokenizer=tiny.tokenizer(None, wrap)).texts() == [expected]


def test_a_template_that_refuses_names_the_line(tmp_path):
    tokenizer = tiny.tokenizer("{{ raise_exception('no system role') }}")
    with pytest.raises(InputError, match=r"line 1: .*\(no system role\); found the roles system, user"):
        prepare(tmp_path, [CHAT], tokenizer=tokenizer)


def test_what_is_cut_or_left_out_is_counted(tmp_path):
    texts = [("q", "a"), ("q", "a" * 50), ("q" * 50, "a"), ("q", ""), ("q", None)]
    prepared = prepare(tmp_path, [{"question": q, "answer": a} for q, a in texts], max_length=30)
    summary = prepared.summary
    assert (summary.examples, summary.cut, summary.unlabelled, summary.empty) == (2, 2, 1, 2)
    assert prepared.train.input_lengths.max() == 30
    with pytest.raises(InputError, match="none of the 3 examples has a labelled token within --max-length 5"):
        prepare(tmp_path, sums(3), max_length=5)


def test_an_encoder_decoder_keeps_its_end_marker_when_cut(tmp_path):
    rows = [{"source": "abcdefgh", "target": "héllo wörld"}]
    tokenizer = tiny.tokenizer(None, "$A </s>")
    prepared = prepare(tmp_path, rows, tokenizer=tokenizer, config=T5, max_length=6, source_prefix="x: ")
    assert prepared.texts() == [("x: ab</s>", "héll</s>")]
    assert (prepared.summary.cut, prepared.train.reference(0)) == (1, "héllo wörld")


def test_what_the_model_cannot_embed_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 1: this example has 21 tokens, but the model has 16 positions"):
        prepare(tmp_path, [{"text": "a" * 20}], config=transformers.GPT2Config(n_positions=16))
    with pytest.raises(InputError, match=r"the token 'z' has id \d+, but the model embeds 20 ids"):
        prepare(tmp_path, [{"text": "z"}], config=transformers.LlamaConfig(vocab_size=20, eos_token_id=1))


@pytest.mark.parametrize(("amount", "count"), [(0.1, 3), (4, 4)])
def test_holding_out_divides_the_examples(amount, count, tmp_path):
    everything = prepare(tmp_path, sums(30)).texts()
    prepared = prepare(tmp_path, sums(30), eval_split=amount)
    assert len(prepared.held_out) == count
    assert sorted(prepared.texts() + prepared.texts(prepared.held_out)) == sorted(everything)


@pytest.mark.parametrize(
    ("options", "message"), [({"eval_split": 3}, "leaves none to train on"), ({"keep_best": True}, "needs held-out")]
)
def test_impossible_evaluation_is_refused(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        prepare(tmp_path, sums(3), **options)


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"fra_Latn": "a", "rus_Cyrl": "b"}, {}),
        ({"FRA_LATN": "a", "rus-cyrl": "b"}, {}),
        ({"source": "a", "target": "b"}, {"source_lang": "fra_Latn", "target_lang": "rus_Cyrl"}),
    ],
)
def test_language_codes_are_set_on_both_sides(row, options, tmp_path):
    prepared = prepare(tmp_path, [row], tokenizer=tiny.nllb_tokenizer(), config=T5, **options)
    source, target = (prepared.tokenizer.convert_ids_to_tokens(ids.tolist()) for ids in prepared.train[0])
    assert (source[0], source[-1], target[0], target[-1]) == ("fra_Latn", "</s>", "rus_Cyrl", "</s>")


def test_a_language_is_never_assumed(tmp_path):
    with pytest.raises(InputError, match=r"(?s)column name 'en' is not one of its.*--source-lang .* eng_Latn"):
        prepare(tmp_path, [{"en": "a", "ru": "b"}], tokenizer=tiny.nllb_tokenizer(), config=T5)


def test_text_that_the_tokenizer_cannot_write_is_pointed_out(tmp_path):
    prepared = prepare(tmp_path, [{"eng_Latn": "a", "rus_Cyrl": "да"}], tokenizer=tiny.nllb_tokenizer(), config=T5)
    assert "unknown to the tokenizer" in prepared.notices[0]
