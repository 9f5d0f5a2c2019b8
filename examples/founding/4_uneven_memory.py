"""QLoRA with device_map="auto" in Trainer. Usage: SCRIPT MODEL"""

import collections
import sys

import torch
from peft import LoraConfig, get_peft_model
from tokens import random_examples
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments

quantization = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=torch.bfloat16
)
model = AutoModelForCausalLM.from_pretrained(
    sys.argv[1], dtype=torch.bfloat16, quantization_config=quantization, device_map="auto"
)
layers = collections.Counter(layer.input_layernorm.weight.device.index for layer in model.model.layers)
print("layers on each GPU:", [layers[index] for index in range(torch.cuda.device_count())])

model = get_peft_model(model, LoraConfig(r=16, lora_dropout=0.01, target_modules="all-linear", task_type="CAUSAL_LM"))
arguments = TrainingArguments(
    "assistant", per_device_train_batch_size=1, gradient_accumulation_steps=2, optim="paged_adamw_32bit", bf16=True
)
Trainer(model, arguments, train_dataset=random_examples(64, 2048)).train()
