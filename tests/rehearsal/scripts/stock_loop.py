"""A plain loop under DDP, FSDP2 or neither. Usage: SCRIPT MODEL LAYOUT ROWS LENGTH [checkpointing]"""

import os
import sys

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

folder, layout, rows, length, *checkpointing = sys.argv[1:]
if layout != "single":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
if checkpointing:
    model.gradient_checkpointing_enable()
if layout == "zero3":
    for part in (*model.model.layers, model):
        fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
else:
    model.cuda()
if layout == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(model, device_ids=[torch.cuda.current_device()])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)
for ids in torch.utils.data.DataLoader(torch.full((50 * int(rows), int(length)), 7), batch_size=int(rows)):
    ids = ids.cuda()
    with torch.autocast("cuda", torch.bfloat16, enabled=layout != "zero3"):
        loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item()}\n", end="")  # In one piece, since ranks share the output.
print("peak", torch.cuda.max_memory_allocated())
