"""Each rank of a DDP run loads an adapter. Usage: SCRIPT MODEL"""

import sys

import torch
from accelerate import PartialState
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

state = PartialState()
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16, device_map={"": state.device})
model = get_peft_model(model, LoraConfig(r=64, target_modules="all-linear"))
if state.is_main_process:
    model.save_pretrained("adapter")
state.wait_for_everyone()
model.load_adapter("adapter", "second")
