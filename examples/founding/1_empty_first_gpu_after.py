"""Case 1 with loadmaster.load: every GPU takes its share, and the model stays there. Usage: SCRIPT MODEL"""

import collections
import sys

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from tokens import random_examples
from transformers import BitsAndBytesConfig, default_data_collator

import loadmaster

accelerator = Accelerator(mixed_precision="fp16")
quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float16)
job = loadmaster.Job(method="qlora", max_length=512, lora_rank=8, lora_targets="q_proj,v_proj")
script = {"micro_batch": 1, "recompute": "all", "upcast": True}  # prepare_model_for_kbit_training does the last two.
model = loadmaster.load(sys.argv[1], job, dtype=torch.float16, quantization_config=quantization, **script)
layers = collections.Counter(layer.input_layernorm.weight.device.index for layer in model.model.layers)
print("layers on each GPU:", [layers[index] for index in range(torch.cuda.device_count())])

model = get_peft_model(prepare_model_for_kbit_training(model), LoraConfig(task_type="CAUSAL_LM"))
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
loader = torch.utils.data.DataLoader(random_examples(64, 512), batch_size=1, collate_fn=default_data_collator)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
model.train()
for batch in loader:
    accelerator.backward(model(**batch).loss)
    optimizer.step()
    optimizer.zero_grad()
