"""Added tokens train, and a saved result opens with stock code as it was trained, also once it is merged."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import loadmaster
from loadmaster import Job
from loadmaster.config.errors import InputError
from loadmaster.config.pretrained.hub import fetch_weights
from loadmaster.config.pretrained.source import open_source
from loadmaster.config.pretrained.tokenizer import read_processor, read_tokenizer
from loadmaster.models.lora import add_lora
from loadmaster.models.vocabulary import TokenRows, find_ends, untrained_tokens
from loadmaster.planner.profile.config import Lengths, TraceConfig
from loadmaster.planner.profile.profiler import Profiler
from loadmaster.planner.request import open_job
from loadmaster.training.evaluation import Evaluator
from loadmaster.training.saving import save_from
from tests.support import media, plain, tiny
from tests.support.tuned import Case, Rank

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = ("<call>", "</call>", "<|end|>")
IDS = [4, tiny.VOCABULARY, tiny.VOCABULARY + 1]


def train(model, out, stops=None, **job):
    """Train for three steps and save. Returns the worker, its examples and the result."""
    case = Case(model, {"lr": 1e-2} | job)
    worker = Rank(case)
    worker.train()
    read_tokenizer(open_source(str(model)), case.job).save_pretrained(out / "tokenizer")
    if stops:
        (out / "tokenizer/generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    save_from(worker.engine, out / "tokenizer", out / "result", out)
    return worker, case.examples(), out / "result"


@torch.no_grad()
def loss(model, examples):
    return plain.loss_of(model.eval(), examples).item()


def own_loss(worker):
    """Through the tuned path."""
    return pytest.approx(Evaluator(worker.engine, worker.feed, None, lambda: None).evaluate(0, lambda: None).loss, 1e-5)


def check_opens_and_merges(worker, examples, result):
    trained, config = own_loss(worker), worker.model.config
    if worker.job.method != "full":
        auto = peft.AutoPeftModelForSeq2SeqLM if config.is_encoder_decoder else peft.AutoPeftModelForCausalLM
        opened = auto.from_pretrained(result)
        assert loss(opened, examples) == trained
        merged = opened.merge_and_unload()
        assert loss(merged, examples) == trained
        merged.save_pretrained(result := result.with_name("merged"))
    reopened = plain.load(result)
    assert loss(reopened, examples) == trained
    return reopened


@pytest.mark.parametrize(
    ("name", "changes", "job"),
    [
        ("llama-tied", {}, {"method": "full"}),
        ("llama-untied", {}, {"method": "full"}),
        ("llama-untied", {}, {"method": "lora"}),
        ("llama-untied", {"vocab_size": 272}, {"method": "lora"}),
        ("gemma2-capped", {}, {"method": "lora"}),
        ("phi-biased-head", {}, {"method": "lora"}),
        ("gpt2", {}, {"method": "lora"}),
        ("bart", {}, {"method": "lora"}),
        ("bart", {"model_type": "marian", "decoder_vocab_size": tiny.VOCABULARY}, {"method": "lora"}),
        ("llama-tied", {}, {"method": "lora", "lora_targets": "q_proj,lm_head"}),
    ],
)
def test_added_tokens_train_and_survive_merging(name, changes, job, model_folder, tmp_path):
    model = model_folder(name, **changes)
    worker, examples, result = train(model, tmp_path, add_tokens=TOKENS, **job)
    assert worker.chunked
    merged = check_opens_and_merges(worker, examples, result)
    assert transformers.AutoTokenizer.from_pretrained(result).encode("".join(TOKENS))[:3] == [*IDS[1:], 4]
    start = Rank(Case(model, {"method": "full", "add_tokens": TOKENS})).model
    assert start.config.vocab_size == changes.get("vocab_size", tiny.VOCABULARY + 2)
    for side in ("get_input_embeddings", "get_output_embeddings"):
        before, after = (getattr(each, side)().weight for each in (start, merged))
        torch.testing.assert_close(before[IDS[1]], before[tiny.tokenizer().encode("<call>")].mean(0))
        moved = (after != before).any(dim=1).nonzero().flatten().tolist()
        assert moved == IDS if job == {"method": "lora"} and name != "phi-biased-head" else set(IDS) < set(moved)


@pytest.mark.parametrize("name", ["llama-untied", "gemma2-capped"])
def test_a_continued_adapter_keeps_its_rows_and_gains_more(name, model_folder, tmp_path):
    model = model_folder(name)
    first, examples, adapter = train(model, tmp_path / "first", method="lora", add_tokens=TOKENS)
    case = Case(model, {"adapter": adapter, "add_tokens": TOKENS})
    stock = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, is_trainable=True)
    plain.assert_equal(Rank(case).train(), plain.train(stock, [examples[:5], examples[5:10], examples[10:]], 1e-3))
    assert loss(loadmaster.load_adapter(plain.load(model), adapter), examples) == own_loss(first)

    narrower = plain.load(model_folder(name, intermediate_size=48))
    with pytest.raises(InputError, match="does not fit"):
        loadmaster.load_adapter(narrower, adapter)
    assert {len(end.weight) for end in find_ends(narrower).values()} == {tiny.VOCABULARY}

    more, examples, result = train(model, tmp_path / "more", adapter=adapter, add_tokens="<more>", lr=0)
    check_opens_and_merges(more, examples, result)
    old, new = (load_file(each / "adapter_model.safetensors") for each in (adapter, result))
    assert old.keys() == new.keys()
    for key, tensor in old.items():
        assert new[key][: len(tensor)].equal(tensor) and len(new[key]) - len(tensor) == ("trainable_tokens" in key)


def test_an_adapter_that_brings_a_grown_embedding_keeps_it(model_folder, tmp_path):
    model, adapter = model_folder("llama-untied"), tmp_path / "adapter"
    grown, tokenizer = plain.load(model), tiny.tokenizer()
    tokenizer.add_tokens(["<call>"])
    grown.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    peft.get_peft_model(grown, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained(adapter)
    tokenizer.save_pretrained(adapter)
    merged = check_opens_and_merges(*train(model, tmp_path, adapter=adapter))
    assert merged.lm_head.weight.equal(grown.lm_head.weight)
    with pytest.raises(InputError, match="holds its own 'embed_tokens'"):
        Rank(Case(model, {"adapter": adapter, "add_tokens": "<more>"}))


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("gemma2-capped", "embed_tokens,lm_head,q_proj"),
        ("llama-tied", "embed_tokens"),
        ("llama-tied", "lm_head"),
        ("bart", "embed_tokens,lm_head"),
    ],
)
def test_adapting_a_tied_matrix_survives_merging(name, targets, model_folder, tmp_path):
    worker, examples, result = train(model_folder(name), tmp_path, method="lora", lora_targets=targets)
    check_opens_and_merges(worker, examples, result)
    again = train(model_folder(name), tmp_path / "again", adapter=result, lora_targets=targets, lr=0)
    assert loss(check_opens_and_merges(*again), examples) == own_loss(worker)


def test_the_shared_experts_of_laguna_keep_their_adapter(model_folder, tmp_path):
    model = model_folder("qwen3-moe", model_type="laguna", shared_expert_intermediate_size=16)
    worker, examples, result = train(model, tmp_path, method="lora")
    check_opens_and_merges(worker, examples, result)
    assert loss(loadmaster.load_adapter(plain.load(model), result), examples) == own_loss(worker)
    assert own_loss(Rank(Case(model, {"adapter": result}))).expected == own_loss(worker)


def test_tokens_are_added_only_where_they_read_and_write_as_named(model_folder, tmp_path):
    source = open_source(str(model_folder("llama-tied")))
    tokenizer = read_tokenizer(source, Job(add_tokens="a,<|end|>,<x>,<x>"))
    assert set(tokenizer.get_added_vocab()) == {*tiny.SPECIALS, "<x>"}
    assert tokenizer.decode(tokenizer.encode("a<x><|end|>"), skip_special_tokens=True) == "a<x>"
    with pytest.raises(InputError, match="would write that token as"):
        read_tokenizer(source, Job(add_tokens="é"))
    llava = open_source(str(media.save_model("llava", tmp_path)))
    ids = read_tokenizer(llava, Job(add_tokens="<x>")).encode("<x>")
    assert len(ids) == 1 and read_processor(llava, None, ["<x>"]).tokenizer.encode("<x>") == ids


def test_an_embedding_that_peft_would_get_wrong_is_refused(model_folder):
    class Normed(torch.nn.Embedding):
        def forward(self, ids):
            return torch.nn.functional.normalize(super().forward(ids), dim=-1)

    model = plain.load(model_folder("llama-untied"))
    model.get_input_embeddings().__class__ = Normed
    with pytest.raises(InputError, match="no plain matrix: 'Normed'"):
        add_lora(model, Job(lora_rank=2, lora_alpha=2, lora_dropout=0), TokenRows(tiny.VOCABULARY, (4,)))


def test_rows_that_were_never_trained_are_found(model_folder, tmp_path):
    model, tokenizer = plain.load(model_folder("llama-untied")), tiny.tokenizer()
    tokenizer.add_tokens(["<resized>", "<unused>", "<zero>", "<twin>", "<spare>", "<prompt>"])
    resized, _, zero, twin, spare, prompt = range(tiny.VOCABULARY, len(tokenizer))
    model.resize_token_embeddings(len(tokenizer))
    embedding, head = (end.weight.data for end in find_ends(model).values())
    embedding[zero:].normal_(std=0.2), head[zero:].normal_(std=0.2)
    embedding[zero], head[twin], head[prompt] = 0, head[spare], head[spare]
    model.save_pretrained(tmp_path)
    source, written = open_source(str(tmp_path)), {4, 50, resized, zero, twin}
    found = untrained_tokens(source, tokenizer, fetch_weights(source.name), {3, prompt} | written, written)
    assert found == ("<resized>", "<zero>", "<twin>")


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_the_planner_counts_added_rows(method, has_tokenizer, tmp_path):
    model = tiny.save_model("llama-untied", tmp_path)
    for path in () if has_tokenizer else model.glob("tokenizer*"):
        path.unlink()

    def trainable(tokens):
        source, job = open_job(str(model), Job(method=method, add_tokens=tokens))
        settings = {"capability": None, "stock": False, "attention": None, "media": False, "text_is_given": True}
        trace_config = TraceConfig(source=source, job=job, precision="fp32", **settings)
        return Profiler(trace_config).structure([Lengths(8, 8, 4)]).weights.trainable.sum()

    rows = 2 if method == "full" and has_tokenizer else 3
    assert trainable(TOKENS) - trainable(None) == 2 * rows * 32


_TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 8}
_TEXT |= {"num_key_value_heads": 2, "vocab_size": 300, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
_TOWER = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "image_size": 28}
# model type: (its decoder's path, the text config's and the vision config's settings)
_WITH_TOWERS = {
    "qwen3_5": (
        "model.language_model",
        {"layer_types": ["full_attention"] * 2},
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
    ),
    "llama4": (
        "language_model.model",
        {"num_local_experts": 2, "intermediate_size_mlp": 64},
        _TOWER | {"num_attention_heads": 2, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
    "mllama": (
        "model.language_model",
        {"num_hidden_layers": 3, "cross_attention_layers": [1]},
        _TOWER | {"num_global_layers": 1, "attention_heads": 2, "intermediate_layers_indices": [0]},
    ),
}


@pytest.mark.parametrize("kind", _WITH_TOWERS)
def test_a_text_adapter_opens_on_both_classes_of_a_model_with_towers(kind, tmp_path):
    decoder, text, vision = _WITH_TOWERS[kind]
    model, own_class = tmp_path / "model", transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(kind, text_config=_TEXT | text, vision_config=vision)
    own_class.from_config(config).save_pretrained(model)
    tiny.tokenizer().save_pretrained(model)
    job = {"method": "lora", "add_tokens": TOKENS}
    worker, examples, result = train(model, tmp_path, **job)
    trained = own_loss(worker)
    keys = load_file(result / "adapter_model.safetensors")
    assert f"base_model.model.{decoder}.layers.0.self_attn.q_proj.lora_B.weight" in keys
    own = peft.PeftModel.from_pretrained(own_class.from_pretrained(model), result)
    assert not any("vis" in name for name, _ in own.named_parameters() if "lora_" in name)
    assert loss(own, examples) == trained
    assert loss(peft.AutoPeftModelForCausalLM.from_pretrained(result), examples) == trained
    assert loss(loadmaster.load_adapter(own_class.from_pretrained(model), result), examples) == trained
    assert own_loss(Rank(Case(model, job | {"adapter": result}))).expected == trained

    earlier = plain.save_adapter(model, tmp_path / "earlier", target_modules=["q_proj"])  # With the text class's keys.
    case = Case(model, {"adapter": earlier})
    assert loss(plain.load(model, earlier), case.examples()) == own_loss(Rank(case))


@pytest.mark.parametrize(
    ("base", "precision", "saved"),
    [
        (torch.bfloat16, "auto", torch.bfloat16),
        (torch.bfloat16, "fp32", torch.float32),
        (torch.float16, "auto", torch.float16),
        (torch.float16, "bf16-mixed", torch.bfloat16),
        (torch.float32, "bf16-mixed", torch.float32),
    ],
)
def test_a_full_fine_tune_is_saved_in_the_dtype_of_its_base(base, precision, saved, model_folder, tmp_path):
    plain.load(model_folder("llama-tied")).to(base).save_pretrained(model := tmp_path / "model")
    tiny.tokenizer().save_pretrained(model)
    worker, _, result = train(model, tmp_path, precision=precision)
    trained = dict(worker.model.named_parameters())
    stored = load_file(result / "model.safetensors")
    assert stored.keys() == trained.keys()
    assert all(each.dtype == saved and each.equal(trained[name].to(saved)) for name, each in stored.items())
    assert {each.dtype for each in trained.values()} == {torch.float32}  # Training may go on.
    assert transformers.AutoModelForCausalLM.from_pretrained(result).dtype == saved


@pytest.mark.parametrize("method", ["full", "lora"])
def test_the_result_stops_at_the_trained_ids_and_keeps_other_settings(method, tmp_path):
    model = tiny.save_model("llama-tied", tmp_path / "model")
    (model / "generation_config.json").write_text('{"eos_token_id": 1, "top_k": 7}')  # transformers would not save it.
    _, _, result = train(model, tmp_path, stops=[4, 1], method=method)
    settings = transformers.GenerationConfig.from_pretrained(result)
    assert (settings.eos_token_id, settings.top_k) == ([4, 1], 7)
    opened = plain.load(result) if method == "full" else loadmaster.load_adapter(plain.load(model), result)
    written = opened.generate(input_ids=torch.tensor([[9, 8]]), sequence_bias=[[[4], 100.0]], max_new_tokens=5)
    assert written.tolist() == [[9, 8, 4]]
    assert method == "lora" or opened.config.eos_token_id == [4, 1]
