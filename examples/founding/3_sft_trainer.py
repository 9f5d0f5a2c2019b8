"""TRL's SFTTrainer on a model that is split over GPUs. Usage: SCRIPT MODEL TOKENIZER"""

import sys

from datasets import Dataset
from peft import LoraConfig
from tokens import random_examples
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map="auto")
SFTTrainer(
    model,
    SFTConfig("assistant", per_device_train_batch_size=1),
    train_dataset=Dataset.from_list(random_examples(32, 256)).remove_columns("labels"),
    processing_class=AutoTokenizer.from_pretrained(sys.argv[2]),
    peft_config=LoraConfig(task_type="CAUSAL_LM"),
).train()
