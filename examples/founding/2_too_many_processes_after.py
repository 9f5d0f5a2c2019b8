"""Case 2 with loadmaster.load, which refuses a rank that has no GPU of its own. Usage: SCRIPT MODEL"""

import sys

import torch
from accelerate import Accelerator
from tokens import random_examples
from transformers import default_data_collator

import loadmaster

job = loadmaster.Job(method="full", batch_size=64, max_length=64)
model = loadmaster.load(sys.argv[1], job, micro_batch=8, dtype=torch.bfloat16)
accelerator = Accelerator(gradient_accumulation_steps=2)
print(f"rank {accelerator.process_index} is on {accelerator.device}")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
loader = torch.utils.data.DataLoader(random_examples(512, 64), batch_size=8, collate_fn=default_data_collator)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
model.train()
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
