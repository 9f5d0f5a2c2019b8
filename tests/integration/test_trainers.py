"""Stock trainers on a model from `load`, with real arithmetic: the losses of one device, and nothing is moved."""

import os
from importlib.util import find_spec
from unittest import mock

import accelerate
import datasets
import peft
import pytest
import torch
import transformers

import loadmaster
from loadmaster import Job
from tests import split_sweep
from tests.support import plain

ROWS = [
    {"input_ids": list(range(5 + n, 17 + n)), "labels": [-100] * (n % 3) + list(range(5 + n + n % 3, 17 + n))}
    for n in range(8)
]
FULL = Job(method="full", precision="fp32", max_length=12)


def homes(model):
    return {name: weight.device.index for name, weight in model.named_parameters()}


def losses_of(
    model,
    trainer_class=transformers.Trainer,
    arguments_class=transformers.TrainingArguments,
    resume=None,
    settings=(),
    **options,
):
    arguments = arguments_class(
        "out",
        **{
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "num_train_epochs": 1,
            "learning_rate": 1e-2,
            "logging_steps": 1,
            "save_strategy": "no",
            "bf16": False,
            "disable_tqdm": True,
        }
        | dict(settings),
    )
    rows = datasets.Dataset.from_list(ROWS)
    trainer = trainer_class(model, arguments, train_dataset=rows, eval_dataset=rows, **options)
    trainer.train(resume_from_checkpoint=resume)
    assert not isinstance(trainer.model_wrapped, torch.nn.DataParallel)
    return [*(entry["loss"] for entry in trainer.state.log_history if "loss" in entry), trainer.evaluate()["eval_loss"]]


def with_lora(model, task="CAUSAL_LM", **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", task_type=task, **options))


def on_one_card(train, folder, **options):
    with loadmaster.virtual_gpus("A6000"):
        return train(plain.load(folder, device_map={"": 0}, **options))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama-untied", {}),
        ("llama-untied", {"devices": "0"}),
        ("llama-untied", {"devices": "2"}),
        ("gemma2-capped", {"devices": "1,2", "chunked_loss": True}),
        ("bart", {"chunked_loss": True}),
    ],
)
def test_trainer(name, options, model_folder, virtual_gpus, capsys):
    expected = on_one_card(losses_of, model_folder(name))
    gpus = virtual_gpus("3xA6000")
    model = loadmaster.load(model_folder(name), FULL, micro_batch=2, **options)
    before = homes(model)
    assert ",".join(map(str, sorted(set(before.values())))) == options.get("devices", "0,1,2")
    assert losses_of(model) == pytest.approx(expected, rel=1e-4)
    assert homes(model) == before and "full logits" not in capsys.readouterr().err
    assert {index for index, gpu in enumerate(gpus.gpus) if gpu.max_bytes} == set(before.values())


def test_trainer_never_makes_a_left_out_gpu_current(model_folder, virtual_gpus, monkeypatch):
    """On a real GPU that would start a context."""
    virtual_gpus("3xA6000")
    earlier, made_current, set_device = transformers.TrainingArguments("out"), set(), torch.cuda.set_device
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "set_device", lambda device: (set_device(device), made_current.add(str(device)[-1])))
        loadmaster.load(model_folder("llama-untied"), FULL, devices="1,2")
        assert transformers.TrainingArguments("out").device == earlier.device == torch.device("cuda:1")
    assert made_current == {"1"}
    loadmaster.load(model_folder("llama-untied"), FULL)
    assert transformers.TrainingArguments("out").device == torch.device("cuda:0")


@pytest.mark.parametrize("half", ["bf16", "fp16"])
def test_trainer_under_autocast_never_makes_the_logits(half, model_folder, virtual_gpus):
    def train(model):
        return losses_of(model, settings={half: True})

    expected = on_one_card(train, model_folder("llama-untied"))
    virtual_gpus("2xA6000")
    model, rows = loadmaster.load(model_folder("llama-untied"), FULL, chunked_loss=True), []
    model.lm_head.register_forward_hook(lambda head, _, logits: rows.append(logits.shape[0] * head.training))
    assert train(model) == pytest.approx(expected, rel=1e-2)
    assert max(rows) == 1  # Chunks are one row; the batch has two.


def test_sft_trainer_with_a_saved_head(model_folder, virtual_gpus, monkeypatch):
    trl, folder = pytest.importorskip("trl"), model_folder("llama-untied")
    if find_spec("trl.kernels"):  # Triton's would not run on virtual GPUs.
        monkeypatch.setattr("trl.kernels.chunked_logprob._TRITON_AVAILABLE", False, raising=False)

    def train(model):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        model = with_lora(model, modules_to_save=["lm_head"])
        return losses_of(model, trl.SFTTrainer, trl.SFTConfig, processing_class=tokenizer)

    expected = on_one_card(train, folder)
    virtual_gpus("2xA6000")
    assert train(loadmaster.load(folder, Job(max_length=12))) == pytest.approx(expected, rel=1e-4)


def test_seq2seq_trainer_generates_and_keeps_the_best(model_folder, virtual_gpus):
    def train(model):
        said = []
        settings = {"predict_with_generate": True, "generation_max_length": 4, "load_best_model_at_end": True}
        settings |= {"eval_strategy": "epoch", "save_strategy": "epoch"}
        kinds = transformers.Seq2SeqTrainer, transformers.Seq2SeqTrainingArguments
        score = lambda found: said.append(found.predictions.tolist()) or {}  # noqa: E731
        return losses_of(model, *kinds, settings=settings, compute_metrics=score), said

    losses, said = on_one_card(train, model_folder("t5"))
    virtual_gpus("2xA6000")
    assert train(loadmaster.load(model_folder("t5"), FULL, chunked_loss=True)) == (
        pytest.approx(losses, rel=1e-4),
        said,
    )


@pytest.mark.parametrize(("bits", "devices"), [(4, "1"), (8, "0,1")])
def test_accelerator_leaves_a_quantized_model_in_place(bits, devices, model_folder, virtual_gpus):
    quantization = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})

    def train(model):
        accelerator, model = accelerate.Accelerator(mixed_precision="bf16"), with_lora(model).train()
        before, optimizer = homes(model), torch.optim.SGD(plain.trainable(model).values(), lr=0.1)
        loader = torch.utils.data.DataLoader(ROWS[:4], batch_size=2, collate_fn=transformers.default_data_collator)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        found = []
        for batch in loader:
            outputs = model(**batch)
            found += [outputs.loss.item(), outputs.logits.gather(2, batch["input_ids"][..., None]).sum().item()]
            accelerator.backward(outputs.loss)
            optimizer.step()
        assert homes(model) == before and outputs.logits.dtype == torch.float32
        return found

    folder = model_folder("llama-untied")
    expected = on_one_card(train, folder, quantization_config=quantization)
    gpus = virtual_gpus("2xA6000")
    model = loadmaster.load(folder, devices=devices, quantization_config=quantization, chunked_loss=True)
    assert train(model) == pytest.approx(expected, rel=1e-2)
    assert (gpus.gpus[0].max_bytes > 0) == ("0" in devices)


def test_trainer_resumes_an_adapter_on_the_cards_that_own_it(model_folder, virtual_gpus):
    folder, settings = model_folder("llama-untied"), {"save_strategy": "steps", "save_steps": 1}
    expected = on_one_card(lambda model: losses_of(with_lora(model, r=64), settings=settings), folder)
    gpus = virtual_gpus("3xA6000")
    model = with_lora(loadmaster.load(folder, Job(max_length=12), devices="1,2"), r=64)
    assert losses_of(model, resume="out/checkpoint-1") == pytest.approx(expected, rel=1e-4)
    assert gpus.gpus[0].max_bytes == 0


def test_chunked_loss_keeps_a_routers_term_and_builds_no_logits(model_folder, virtual_gpus):
    folder = model_folder("mixtral", output_router_logits=True, router_aux_loss_coef=0.5, vocab_size=2**17)
    ids = torch.randint(5, 200, (2, 600), generator=torch.Generator().manual_seed(0))
    labels = ids.masked_fill(torch.arange(600) < 590, -100)
    gpus = virtual_gpus("2xA6000")
    model = loadmaster.load(folder, FULL, chunked_loss=True).train()
    model(ids.cuda(), labels=labels.cuda()).loss.backward()
    assert max(gpu.max_bytes for gpu in gpus.gpus) < ids.numel() * 2**17 * 4 / 4
    short = {"input_ids": ids[:, :9].cuda(), "labels": ids[:, :9].cuda(), "num_items_in_batch": 40}
    chunked, whole = model(**short), model.eval()(**short)
    assert chunked.loss.item() == pytest.approx(whole.loss.item(), rel=1e-5)
    torch.testing.assert_close(chunked.logits, whole.logits)


def test_chunked_loss_with_a_saved_head_on_another_card(model_folder, virtual_gpus, capsys):
    def train(model):
        return losses_of(with_lora(model, "SEQ_2_SEQ_LM", modules_to_save=["lm_head"]))

    expected = on_one_card(train, model_folder("bart"))
    virtual_gpus("2xA6000")
    assert train(loadmaster.load(model_folder("bart"), FULL, chunked_loss=True)) == pytest.approx(expected, rel=1e-4)
    assert "full logits" not in capsys.readouterr().err


@pytest.mark.parametrize("devices", ["1", "0,1,2"])
def test_hub_kernels_run_on_the_gpu_of_their_operands(devices, model_folder, virtual_gpus, monkeypatch, capsys):
    kernels, folder = pytest.importorskip("kernels"), model_folder("llama-untied")
    stock = transformers.models.llama.modeling_llama.LlamaRMSNorm.forward

    class TritonRMSNorm(torch.nn.Module):
        def forward(self, hidden_states):
            if torch._C._current_graph_task_id() == -1:  # In a real backward pass, autograd sets the device.
                assert hidden_states.device.index == torch.cuda.current_device()
            self.ran_as_kernel = True
            return stock(self, hidden_states)

    def fetch(repository):
        if "RMSNorm" not in repository.layer_name:
            raise FileNotFoundError
        return TritonRMSNorm

    expected = on_one_card(losses_of, folder)
    virtual_gpus("3xA6000")
    monkeypatch.setattr(kernels.LayerRepository, "load", fetch)
    with mock.patch.dict(os.environ, USE_HUB_KERNELS="YES"):
        model = loadmaster.load(folder, FULL, devices=devices, chunked_loss=True)
        if not model.use_kernels:
            pytest.skip("this transformers leaves hub kernels off by default")
        assert losses_of(model, settings={"gradient_checkpointing": True}) == pytest.approx(expected, rel=1e-4)
        torch.cuda.set_device(2)  # As loading a second model would.
        model(torch.tensor([[5, 6, 7]], device=model.device))
    assert all(module.ran_as_kernel for name, module in model.named_modules() if name.endswith("norm"))
    said = capsys.readouterr().err
    assert "or less where hub kernels load" in said and "full logits" not in said


def test_a_loss_that_needs_all_logits_gets_them(model_folder, capsys):
    model = loadmaster.load(model_folder("llama-tied"), chunked_loss=True).train()
    model.loss_function = lambda logits, **_: logits.square().mean()
    outputs = model(torch.tensor([[5, 6, 7]]), labels=torch.tensor([[5, 6, 7]]))
    assert outputs.loss.item() == outputs.logits.square().mean().item()
    assert "needs its full logits, so the chunked loss is off" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [("marian", "text"), ("pegasus", "text"), ("zamba2", "text"), ("llava", "images"), ("whisper", "audio")],
)
def test_a_few_of_the_sweep(model_type, kind):
    outcome, detail = split_sweep.verdict(model_type)
    assert outcome == f"equal: {kind}", detail
