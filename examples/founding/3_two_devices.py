"""A translation model split over two GPUs, in Seq2SeqTrainer. Usage: SCRIPT MODEL [--cut-inside-a-layer]"""

import sys

import torch
from tokens import random_examples
from transformers import AutoConfig, AutoModelForSeq2SeqLM, Seq2SeqTrainer, Seq2SeqTrainingArguments

device_map = "auto"
if "--cut-inside-a-layer" in sys.argv:
    with torch.device("meta"):
        names = AutoModelForSeq2SeqLM.from_config(AutoConfig.from_pretrained(sys.argv[1])).state_dict()
    modules = {name.rpartition(".")[0] for name in names}
    device_map = {name: int(name.startswith("model.encoder.layers.0.fc")) for name in modules}
    device_map |= {"model.encoder.embed_positions": 0, "model.decoder.embed_positions": 0}  # Only buffers.

model = AutoModelForSeq2SeqLM.from_pretrained(sys.argv[1], device_map=device_map)
arguments = Seq2SeqTrainingArguments(
    "translator",
    per_device_train_batch_size=16,
    per_device_eval_batch_size=16,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=1,
    predict_with_generate=True,
    load_best_model_at_end=True,
)
examples = random_examples(256, 128)
trainer = Seq2SeqTrainer(
    model, arguments, train_dataset=examples, eval_dataset=examples[:16], compute_metrics=lambda _: {"bleu": 0.0}
)
trainer.train()
trainer.save_model()
