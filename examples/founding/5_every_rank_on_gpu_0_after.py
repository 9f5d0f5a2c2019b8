"""Case 5 with loadmaster: each rank reads the adapter to its own GPU. Usage: SCRIPT MODEL"""

import sys

import torch
from accelerate import PartialState
from peft import LoraConfig, get_peft_model

import loadmaster

state = PartialState()
model = loadmaster.load(sys.argv[1], dtype=torch.bfloat16)
model = get_peft_model(model, LoraConfig(r=64, target_modules="all-linear"))
if state.is_main_process:
    model.save_pretrained("adapter")
state.wait_for_everyone()
model = loadmaster.load_adapter(model, "adapter", "second")
