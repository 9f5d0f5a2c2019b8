"""A full fine-tune with accelerate, started with more processes than visible GPUs. Usage: SCRIPT MODEL"""

import sys

import torch
from accelerate import Accelerator
from tokens import random_examples
from transformers import AutoModelForCausalLM, default_data_collator

accelerator = Accelerator(gradient_accumulation_steps=2)
print(f"rank {accelerator.process_index} is on {accelerator.device}")
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
loader = torch.utils.data.DataLoader(random_examples(512, 64), batch_size=8, collate_fn=default_data_collator)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
model.train()
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
