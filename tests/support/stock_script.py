"""A user's script: it takes its settings from an emitted folder, and reports what the launch gave it."""

import json
import os
import sys
from pathlib import Path

import accelerate
import torch
import transformers

if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo serves, and that takes a minute to compile.

model_folder, emitted = sys.argv[1], Path(sys.argv[2])
settings = json.loads((emitted / "settings.json").read_text())
arguments = settings["TrainingArguments"]
accelerator = accelerate.Accelerator(gradient_accumulation_steps=arguments["gradient_accumulation_steps"])
model = transformers.AutoModelForCausalLM.from_pretrained(model_folder, **settings["from_pretrained"])
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-2))
ids = torch.arange(5, 25).repeat(arguments["per_device_train_batch_size"], 1)
losses = []
for _ in range(3 * arguments["gradient_accumulation_steps"]):
    with accelerator.accumulate(model):
        loss = model(input_ids=ids, labels=ids).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    losses.append(loss.item())
report = {
    "processes": torch.distributed.get_world_size(),
    "engine": type(model).__name__,
    "stage": getattr(model, "zero_optimization_stage", lambda: None)(),
    "losses": losses,
}
(emitted / f"rank-{torch.distributed.get_rank()}.json").write_text(json.dumps(report))
torch.distributed.barrier()
os._exit(0)  # DeepSpeed can abort while the interpreter shuts down on a CPU.
