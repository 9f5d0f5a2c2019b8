"""SFTTrainer with loadmaster.load. TRL chunks its loss, and chunked_loss says so. Usage: SCRIPT MODEL TOKENIZER"""

import sys

from datasets import Dataset
from peft import LoraConfig
from tokens import random_examples
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

import loadmaster

job = loadmaster.Job(max_length=256, lora_rank=8, lora_targets="q_proj,v_proj")
model = loadmaster.load(sys.argv[1], job, micro_batch=1, recompute="all", chunked_loss=True)
SFTTrainer(
    model,
    SFTConfig("assistant", per_device_train_batch_size=1),
    train_dataset=Dataset.from_list(random_examples(32, 256)).remove_columns("labels"),
    processing_class=AutoTokenizer.from_pretrained(sys.argv[2]),
    peft_config=LoraConfig(task_type="CAUSAL_LM"),
).train()
