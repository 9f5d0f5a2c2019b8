"""Two DDP ranks with two GPUs each, in Trainer: 4-bit, a chunked loss, and a resume. Usage: SCRIPT MODEL RESULT"""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers

import loadmaster

job = loadmaster.Job(method="qlora", precision="fp32", max_length=12)
model = loadmaster.load(sys.argv[1], job, layout="split", chunked_loss=True)
torch.manual_seed(0)
model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
rows = [{"input_ids": list(range(5 + n, 17 + n)), "labels": list(range(5 + n, 17 + n))} for n in range(4)]
for epochs in (1, 3):
    settings = {"learning_rate": 1e-2, "lr_scheduler_type": "constant", "logging_steps": 1, "save_strategy": "epoch"}
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments("out", num_train_epochs=epochs, **settings), train_dataset=rows
    )
    trainer.train(resume_from_checkpoint=epochs > 1)
    trainer.accelerator.wait_for_everyone()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
cards = sorted({weight.device.index for weight in model.parameters()})
Path(f"{sys.argv[2]}-{trainer.args.process_index}.json").write_text(json.dumps({"losses": losses, "cards": cards}))
