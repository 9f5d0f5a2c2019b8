"""A quantized 7B model loaded with balanced_low_0, and trained with accelerate. Usage: SCRIPT MODEL"""

import collections
import sys

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from tokens import random_examples
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, default_data_collator

accelerator = Accelerator(mixed_precision="fp16")
quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float16)
model = AutoModelForCausalLM.from_pretrained(
    sys.argv[1], dtype=torch.float16, quantization_config=quantization, device_map="balanced_low_0"
)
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
