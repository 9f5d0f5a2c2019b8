"""Two steps of each trainer on each model, on the GPU if there is one. Usage: SCRIPT RESULTS MODEL..."""

import json
import sys
import tempfile
from pathlib import Path

import accelerate
import datasets
import peft
import torch
import transformers
import trl

ROWS = [{"input_ids": list(range(5 + n, 17 + n)), "labels": list(range(5 + n, 17 + n))} for n in range(4)]
GPU = torch.cuda.is_available()


def load(folder, quantized):
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    if not quantized:
        return kind.from_pretrained(folder)
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = kind.from_pretrained(folder, quantization_config=nf4, device_map={"": 0 if GPU else "cpu"})
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))


def with_trainer(model, trainer_class, arguments_class, **options):
    arguments = arguments_class(
        tempfile.mkdtemp(),
        per_device_train_batch_size=2,
        num_train_epochs=1,
        learning_rate=1e-2,
        logging_steps=1,
        save_strategy="no",
        use_cpu=not GPU,
        bf16=False,
        gradient_checkpointing=False,
        disable_tqdm=True,
    )
    trainer = trainer_class(model, arguments, train_dataset=datasets.Dataset.from_list(ROWS), **options)
    trainer.train()
    assert all(weight.is_cuda == GPU for weight in model.parameters())
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def with_accelerate(model):
    accelerator = accelerate.Accelerator(cpu=not GPU)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-2)
    loader = torch.utils.data.DataLoader(ROWS, batch_size=2, collate_fn=transformers.default_data_collator)
    model, optimizer, loader = accelerator.prepare(model.train(), optimizer, loader)
    torch.manual_seed(0)
    losses = []
    for batch in loader:
        loss = model(**batch, use_cache=False).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


results = {}
for argument in sys.argv[2:]:
    folder, _, quantized = argument.partition(":")
    models = (load(folder, quantized) for _ in range(3))
    first = next(models)
    if first.config.is_encoder_decoder:
        special = with_trainer(next(models), transformers.Seq2SeqTrainer, transformers.Seq2SeqTrainingArguments)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        special = with_trainer(next(models), trl.SFTTrainer, trl.SFTConfig, processing_class=tokenizer)
    plain = with_trainer(first, transformers.Trainer, transformers.TrainingArguments)
    results[argument] = [*special, *plain, *with_accelerate(next(models))]
Path(sys.argv[1]).write_text(json.dumps({"gpu": GPU, "losses": results}))
