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


def tokenized(tokenizer, row, max_length):
    prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)
    ids = tokenizer.apply_chat_template(row["prompt"] + row["completion"], return_dict=False)
    ids = ids[: ids.index(tokenizer.eos_token_id, len(prompt)) + 1]  # As ours, a response ends on its stop token.
    labels = [-100] * len(prompt) + ids[len(prompt) :]
    return {"input_ids": ids[:max_length], "labels": labels[:max_length]}


def causal_trainer(job, peer, arguments):
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(model, job["adapter"], is_trainable=True)
    rows = datasets.Dataset.from_list(job["rows"])
    if peer["trainer"] == "trl":
        import trl

        config = trl.SFTConfig(max_length=job["max_length"], **arguments)
        return trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)

    return transformers.Trainer(
        model,
        transformers.TrainingArguments(**arguments),
        train_dataset=rows.map(
            lambda row: tokenized(tokenizer, row, job["max_length"]), remove_columns=rows.column_names
        ),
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


def on_deepspeed(job, peer):
    """Its own loop, since Trainer runs DeepSpeed on accelerators only. One example a pass, as is fastest here."""
    import deepspeed

    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32).train()
    if job["adapter"]:
        model = peft.PeftModel.from_pretrained(model, job["adapter"], is_trainable=True)
    rank, ranks, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), peer["batch"]
    optimizer = torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad], job["lr"], fused=True, weight_decay=0
    )
    config = {"train_batch_size": size, "train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1.0}
    config["zero_optimization"] = {"stage": peer["stage"]} | peer["zero"]
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    rows = [tokenized(tokenizer, row, job["max_length"]) for row in job["rows"]]
    losses, started = [], time.perf_counter()
    for step in (rows[start : start + size] for start in range(0, len(rows), size)):
        labels = [sum(label != -100 for label in row["labels"]) for row in step]
        mean = torch.zeros(())
        for row, count in zip(step[rank::ranks], labels[rank::ranks], strict=True):
            loss = (
                engine(**{name: torch.tensor([ids]) for name, ids in row.items()}, use_cache=False).loss
                * count
                / sum(labels)
            )
            engine.backward(loss * size)
            engine.step()
            mean += loss.detach()
        torch.distributed.all_reduce(mean)
        losses.append(mean.item())
    return {"seconds": time.perf_counter() - started, "losses": losses}


def main():
    folder = Path(sys.argv[1])
    job, peer = json.loads((folder / "peer.json").read_text())
    if peer["trainer"] == "deepspeed":
        result = on_deepspeed(job, peer)
        if os.environ["RANK"] == "0":
            (folder / "result.json").write_text(json.dumps(result))
        torch.distributed.barrier()
        os._exit(0)  # DeepSpeed can abort while the interpreter shuts down on a CPU.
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
