"""Whole runs with real workers, checked with stock code."""

import json
import shutil
import signal

import peft
import pytest
import sacrebleu
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import loadmaster
from loadmaster import Job
from tests.support import command, plain, tiny
from tests.support.tiny import sums, write_jsonl


def stock_loss(model, tokenizer, rows):
    with torch.no_grad():
        return plain.loss_of(model.eval(), [plain.tokenize(tokenizer, row) for row in rows]).item()


@pytest.mark.parametrize("devices", ["2xcpu", pytest.param("0", marks=pytest.mark.gpu)])
def test_the_command_equals_a_plain_loop(devices, model_folder, tmp_path):
    folder, rows, out = model_folder("gemma2-capped"), sums(11), tmp_path / "out"
    (tmp_path / "job.yaml").write_text("lr: 1e-3\nbatch-size: 99\nno_shuffle: true\nWarmup: 1\nprecision: fp32\n")
    finished = command.loadmaster(
        *("train", folder, write_jsonl(tmp_path / "d.jsonl", rows), "--config", tmp_path / "job.yaml", "--out", out),
        *("--method", "full", "--batch-size", 5, "--weight-decay", 0.1, "--max-grad-norm", 0.5, "--devices", devices),
    )
    assert (finished.returncode, finished.stderr) == (0, "")
    assert "0 cut at --max-length 2048; 0 left out with no labelled token" in finished.stdout
    assert "tokens/s" in finished.stdout

    examples = [plain.tokenize(transformers.AutoTokenizer.from_pretrained(out), row) for row in rows]
    steps = [examples[:5], examples[5:10], examples[10:]]
    reference = plain.train(plain.load(folder), steps, 1e-3, weight_decay=0.1, max_grad_norm=0.5, warmup=1)
    lines = command.metrics(out)
    assert [line["step"] for line in lines] == [1, 2, 3]
    assert [line["loss"] for line in lines] == pytest.approx(reference.losses, rel=1e-4)
    assert [line["tokens"] for line in lines] == [sum(len(ids) for ids, _ in step) for step in steps]
    norm = torch.nn.utils.get_total_norm(reference.first_gradients.values())
    assert lines[0]["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    before, after = (plain.trainable(plain.load(each)) for each in (folder, out))
    assert plain.distance({name: after[name] - before[name] for name in before}, reference.changes) < 1e-2

    run = json.loads((out / "run.json").read_text())
    assert run["tokens"] == sum(line["tokens"] for line in lines)
    assert run["tokens_per_second"] == pytest.approx(run["tokens"] / run["train_seconds"])
    assert run["plan"]["layout"] == ("ddp" if devices == "2xcpu" else "single")
    weight_bytes = sum(each.nbytes for each in before.values())
    assert all(device["peak_bytes"] > 4 * weight_bytes for device in run["devices"])  # With gradients and Adam.
    assert [name for name in command.names(out) if name.startswith(".") or "/" in name] == [".loadmaster-files.json"]


@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_an_adapter_improves_opens_and_continues(method, model_folder, tmp_path):
    folder, held_out, out = model_folder("llama-tied"), sums(7, start=50), tmp_path / "out"
    data, eval_data = write_jsonl(tmp_path / "d.jsonl", sums(20)), write_jsonl(tmp_path / "e.jsonl", held_out)
    handler = signal.getsignal(signal.SIGINT)
    job = Job(method=method, lr=5e-3, epochs=3, batch_size=8, eval_data=eval_data, save_every=4)
    run = loadmaster.train(folder, data, job, out=out, devices="2xcpu")
    assert signal.getsignal(signal.SIGINT) is handler
    assert [each.step for each in run.evaluations] == [0, 3, 6, 9]
    losses = [each.loss for each in run.evaluations]
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] - 0.5
    assert [line.get("eval_loss") for line in command.metrics(out)][2::3] == losses[1:]

    if method == "lora":
        model = peft.AutoPeftModelForCausalLM.from_pretrained(out)
    else:
        nf4 = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
        model = plain.load(folder, out, quantization_config=nf4, device_map="cpu")
        model.eval = model.train  # In evaluation mode bitsandbytes computes in bf16 on some CPUs. No dropout is on.
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert stock_loss(model, tokenizer, held_out) == pytest.approx(losses[-1], rel=1e-4)
    assert sorted(path.name for path in (out / "snapshots").iterdir()) == ["step-4", "step-8"]

    (out / "notes.txt").write_text("mine")
    job = Job(method=method, adapter=out, steps=1, eval_data=eval_data, overwrite=True, save_every=1)
    continued = loadmaster.train(folder, data, job, out=out, devices="cpu")
    assert continued.evaluations[0].loss == pytest.approx(losses[-1], rel=1e-5)
    assert len(command.metrics(out)) == 1
    assert {path.name for path in out.iterdir() if path.is_dir()} == {"snapshots"}
    assert [path.name for path in (out / "snapshots").iterdir()] == ["step-1"]
    assert (out / "notes.txt").read_text() == "mine"


def test_translation_with_language_codes(model_folder, tmp_path):
    folder = shutil.copytree(model_folder("m2m100", pad_token_id=1, eos_token_id=2), tmp_path / "model")
    tiny.nllb_tokenizer().save_pretrained(folder)
    pairs = [("one", "a b c d e"), ("two two", "f g h i"), ("three", "a b c d e"), ("four", "j k l m n")] * 2
    (data := tmp_path / "d.csv").write_text("fra_Latn;rus_Cyrl\n" + "".join(f"{a};{b}\n" for a, b in pairs))
    job = Job(method="full", lr=1e-2, steps=50, batch_size=8, eval_data=data, max_length=14)
    (many := tmp_path / "many.csv").write_text(data.read_text() * 50)
    pairs = [(source, f"{target} z") for source, target in pairs]  # Those that are trained on would not be scored.
    data.write_text("fra_Latn;rus_Cyrl\n" + "".join(f"{a};{b}\n" for a, b in pairs))
    run = loadmaster.train(folder, many, job, out=tmp_path / "out", devices="2xcpu")
    assert run.data[0].languages == ("fra_Latn", "rus_Cyrl")

    tokenizer = transformers.AutoTokenizer.from_pretrained(run.out)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(run.out)
    assert model.generation_config.forced_bos_token_id == tokenizer.convert_tokens_to_ids("rus_Cyrl")
    sources, targets = map(list, zip(*pairs, strict=True))
    generated = model.generate(**tokenizer(sources, padding=True, return_tensors="pt"), max_new_tokens=13)
    outputs = tokenizer.batch_decode(generated, skip_special_tokens=True)
    scores = run.evaluations[-1]
    assert scores.bleu == pytest.approx(sacrebleu.corpus_bleu(outputs, [targets]).score) and scores.bleu > 20
    assert scores.chrf == pytest.approx(sacrebleu.corpus_chrf(outputs, [targets]).score)
    rows = [{"question": source, "answer": target} for source, target in pairs]
    assert stock_loss(model, tokenizer, rows) == pytest.approx(scores.loss, rel=1e-4)


def test_the_best_epoch_is_kept_and_trackers_hear_of_it(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    held_out = [{"question": "add", "answer": "it is QWERTY ZXCV"}]  # Overfitting makes this worse.
    data, eval_data = write_jsonl(tmp_path / "d.jsonl", sums(4)), write_jsonl(tmp_path / "e.jsonl", held_out)
    job = Job(method="full", lr=1e-2, epochs=25, eval_data=eval_data, keep_best=True, report_to="tensorboard,wandb")
    run = loadmaster.train(model_folder("llama-untied"), data, job, out=tmp_path / "out", devices="cpu")
    best = min(run.evaluations[1:], key=lambda each: each.loss)
    assert run.saved_step == best.step < 25
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.out)
    assert stock_loss(plain.load(run.out), tokenizer, held_out) == pytest.approx(best.loss, rel=1e-4)
    assert not (run.out / "snapshots").exists()

    board = EventAccumulator(str(run.out / "tensorboard")).Reload()
    assert [each.value for each in board.Scalars("loss")] == pytest.approx(
        [line["loss"] for line in command.metrics(run.out)]
    )
    (record,) = run.out.glob("wandb/offline-run-*/*.wandb")
    assert b"eval_loss" in record.read_bytes()


def test_with_dropout_a_seed_repeats_exactly(model_folder, tmp_path):
    data = write_jsonl(tmp_path / "d.jsonl", sums(6))
    job = Job(method="full", lr=0, steps=3, batch_size=6, shuffle=False)
    for out in "ab":
        loadmaster.train(model_folder("t5", dropout_rate=0.3), data, job, out=tmp_path / out, devices="2xcpu")
    first, second = ([line["loss"] for line in command.metrics(tmp_path / out)] for out in "ab")
    assert first == second
    assert len(set(first)) == 3  # The same examples and weights, under new masks.


def test_conversations_of_several_sequences_equal_a_plain_loop(model_folder, tmp_path):
    folder, rows = model_folder("llama-tied"), [tiny.reasoned_chat(number, 1 + number % 3) for number in range(5)]
    (template := tmp_path / "t.jinja").write_text(tiny.FORGETFUL_TEMPLATE)
    job = Job(method="full", batch_size=2, shuffle=False, lr=1e-3, chat_template=template, warmup=0)
    data = write_jsonl(tmp_path / "d.jsonl", rows)
    run = loadmaster.train(folder, data, job, out=tmp_path / "out", devices="2xcpu", micro_batch_tokens=128)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")

    def sequences(turns):
        for end in range(1, len(turns), 2):
            context = tokenizer.apply_chat_template(turns[:end], add_generation_prompt=True, return_dict=False)
            ids = tokenizer.apply_chat_template(turns[: end + 1], return_dict=False)[:-1]
            yield ids, [-100] * len(context) + ids[len(context) :]

    steps = [[each for row in rows[start : start + 2] for each in sequences(row["messages"])] for start in (0, 2, 4)]
    reference = plain.train(plain.load(folder), steps, 1e-3, weight_decay=0.01, max_grad_norm=1.0, warmup=0)
    assert [line["loss"] for line in command.metrics(tmp_path / "out")] == pytest.approx(reference.losses, rel=1e-4)
    assert run.plan.devices[0].peak_allocated_bytes == pytest.approx(run.devices[0].peak_bytes, rel=0.1)


@pytest.mark.parametrize("kind", ["base", "chat"])
def test_a_tuned_model_writes_its_tool_call_and_stops(kind, model_folder, tmp_path):
    folder, out = tmp_path / "model", tmp_path / "out"
    shutil.copytree(model_folder("llama-untied", hidden_size=64, initializer_range=0.05), folder)
    calls = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
    template = tiny.CHAT_TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + calls)
    job = {"lr": 4e-3, "steps": 200, "batch_size": 2, "method": "full"}
    if kind == "base":  # It has neither a template nor its markers.
        (folder / "chat_template.jinja").unlink()
        (tmp_path / "t.jinja").write_text(template.replace("<|start|>", "<|go|>").replace("<|end|>", "<|halt|>"))
        job |= {"chat_template": tmp_path / "t.jinja", "add_tokens": "<|go|>,<|halt|>"}
    else:
        (folder / "chat_template.jinja").write_text(template)
    asked = {berth: [{"role": "user", "content": f"to {berth}"}] for berth in "AB"}
    rows = []
    for berth, request in asked.items():
        call = {"type": "function", "function": {"name": "moor", "arguments": json.dumps({"at": berth})}}
        rows.append({"messages": [*request, {"role": "assistant", "content": None, "tool_calls": [call]}]})
    loadmaster.train(folder, write_jsonl(tmp_path / "d.jsonl", rows), Job(**job), out=out, devices="cpu")

    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    for berth, request in asked.items():
        inputs = tokenizer.apply_chat_template(request, add_generation_prompt=True, return_tensors="pt")
        *written, last = model.generate(**inputs, max_new_tokens=100)[0, inputs.input_ids.shape[1] :].tolist()
        assert last == tokenizer.eos_token_id != 1
        call = json.loads(tokenizer.decode(written).removeprefix("<call>").removesuffix("</call>"))
        assert call == {"name": "moor", "arguments": {"at": berth}}
