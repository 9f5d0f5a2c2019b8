"""Case 4 with loadmaster.load, which evens out the training peaks. Usage: SCRIPT MODEL"""

import collections
import sys

import torch
from peft import LoraConfig, get_peft_model
from tokens import random_examples
from transformers import Trainer, TrainingArguments

import loadmaster

job = loadmaster.Job(method="qlora", batch_size=2, max_length=2048, lora_dropout=0.01, optimizer="paged-adamw")
model = loadmaster.load(sys.argv[1], job, micro_batch=1, recompute="none")
layers = collections.Counter(layer.input_layernorm.weight.device.index for layer in model.model.layers)
print("layers on each GPU:", [layers[index] for index in range(torch.cuda.device_count())])

model = get_peft_model(model, LoraConfig(r=16, lora_dropout=0.01, target_modules="all-linear", task_type="CAUSAL_LM"))
arguments = TrainingArguments(
    "assistant", per_device_train_batch_size=1, gradient_accumulation_steps=2, optim="paged_adamw_32bit", bf16=True
)
Trainer(model, arguments, train_dataset=random_examples(64, 2048)).train()
