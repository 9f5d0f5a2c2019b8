"""Under DDP, load an adapter, or resume and keep the best. Usage: SCRIPT MODEL stock|loadmaster adapter|resume"""

import sys

import torch
from accelerate import PartialState
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import loadmaster

name, way, task = sys.argv[1:]
state = PartialState()
if way == "stock":
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, device_map={"": state.device})
else:
    model = loadmaster.load(name, loadmaster.Job(max_length=16), micro_batch=1, dtype=torch.bfloat16)
model = get_peft_model(model, LoraConfig(r=64, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))

if task == "adapter":
    if state.is_main_process:
        model.save_pretrained("adapter")
    state.wait_for_everyone()
    load_adapter = type(model).load_adapter if way == "stock" else loadmaster.load_adapter
    load_adapter(model, "adapter", "second")
else:
    rows = [{"input_ids": [7] * 16, "labels": [7] * 16}] * state.num_processes
    settings = {"per_device_train_batch_size": 1, "eval_strategy": "epoch", "save_strategy": "epoch"}
    for epochs in (1, 2):
        arguments = TrainingArguments("out", num_train_epochs=epochs, load_best_model_at_end=epochs > 1, **settings)
        Trainer(model, arguments, train_dataset=rows, eval_dataset=rows).train(resume_from_checkpoint=epochs > 1)
        state.wait_for_everyone()
