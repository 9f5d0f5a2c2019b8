"""One peer's run of a benchmark job, under torchrun. `compare.py` starts it."""

import json
import os
import sys
import time
from pathlib import Path

import datasets
import peft
import torch
import transformers


class Stopwatch(transformers.TrainerCallback):
    """Seconds from the first step's start to the last one's end, as `train_seconds` counts them."""

    def __init__(self):
        self.started = None
        self.seconds = 0.0

    def on_step_begin(self, *args, **kwargs):
        self.started = self.started or time.perf_counter()

    def on_step_end(self, *args, **kwargs):
        self.seconds = time.perf_counter() - self.started


def causal_trainer(job, peer, arguments):
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(model, job["adapter"], is_trainable=True)
    rows = datasets.Dataset.from_list(job["rows"])
    if peer["trainer"] == "trl":
        import trl

        config = trl.SFTConfig(max_length=job["max_length"], **arguments)
        return trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)

    def tokenize(row):
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)
        ids = tokenizer.apply_chat_template(row["prompt"] + row["completion"], return_dict=False)
        labels = [-100] * len(prompt) + ids[len(prompt) :]
        return {"input_ids": ids[: job["max_length"]], "labels": labels[: job["max_length"]]}

    return transformers.Trainer(
        model,
        transformers.TrainingArguments(**arguments),
        train_dataset=rows.map(tokenize, remove_columns=rows.column_names),
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
    )


def translation_trainer(job, peer, arguments):
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(job["model"], dtype=torch.float32)
    rows = datasets.Dataset.from_list(job["rows"])

    def tokenize(row):
        return tokenizer(row["source"], text_target=row["target"], truncation=True, max_length=job["max_length"])

    return transformers.Seq2SeqTrainer(
        model,
        transformers.Seq2SeqTrainingArguments(**arguments),
        train_dataset=rows.map(tokenize, remove_columns=rows.column_names),
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer, model),
    )


def main():
    folder = Path(sys.argv[1])
    job, peer = json.loads((folder / "peer.json").read_text())
    arguments = {
        "output_dir": str(folder / "peer"),
        "use_cpu": True,
        "bf16": False,
        "ddp_backend": "gloo",
        "num_train_epochs": 1,
        "learning_rate": job["lr"],
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
    }
    build = translation_trainer if peer["trainer"] == "seq2seq" else causal_trainer
    trainer = build(job, peer, arguments | peer["arguments"])
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    stopwatch = Stopwatch()
    trainer.add_callback(stopwatch)
    trainer.train()
    trainer.save_model()
    if trainer.is_world_process_zero():
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        (folder / "result.json").write_text(json.dumps({"seconds": stopwatch.seconds, "losses": losses}))


if __name__ == "__main__":
    main()
