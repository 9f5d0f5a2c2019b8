"""Case 3 with loadmaster.load: even peaks, and safe cuts for any architecture. Usage: SCRIPT MODEL"""

import sys

from tokens import random_examples
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

import loadmaster

model = loadmaster.load(sys.argv[1], loadmaster.Job(method="full", batch_size=16, max_length=128), micro_batch=16)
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
