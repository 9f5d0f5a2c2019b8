"""QLoRA with recomputation in a plain Trainer, one long example a pass. Usage: SCRIPT MODEL stock|loadmaster LENGTH"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments

import loadmaster

name, way, length = sys.argv[1], sys.argv[2], int(sys.argv[3])
quantization = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=torch.bfloat16
)
options = {"dtype": torch.bfloat16, "quantization_config": quantization}
if way == "stock":
    model = AutoModelForCausalLM.from_pretrained(name, device_map="auto", **options)
else:
    job = loadmaster.Job(method="qlora", batch_size=1, max_length=length)
    model = loadmaster.load(name, job, micro_batch=1, recompute="all", chunked_loss=True, **options)

model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
arguments = TrainingArguments(
    "out", per_device_train_batch_size=1, gradient_checkpointing=True, bf16=True, max_steps=2, save_strategy="no"
)
Trainer(model, arguments, train_dataset=[{"input_ids": [7] * length, "labels": [7] * length}] * 2).train()
