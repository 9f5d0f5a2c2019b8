"""One run of the GPU comparison, in its own folder. `gpu.py` starts it, and says on standard input when to go."""

import contextlib
import itertools
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

TASK = json.loads(Path("task.json").read_text())
if TASK["trainer"] == "unsloth":  # It must be the first import, and it takes to the GPU at once.
    sys.stdin.readline() or sys.exit()
    import unsloth

import datasets  # noqa: E402
import peft  # noqa: E402
import tokenizers  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from rates import matmul_rates  # noqa: E402

if TASK["trainer"] in {"trl", "unsloth"}:
    from trl import SFTConfig, SFTTrainer
if TASK["trainer"] == "loadmaster":
    from loadmaster import Job, train

ON_GPU = TASK["device"] == "cuda"
LORA = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.0}
LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LR = 2e-4
LONG_RUN_STEPS = 20_000


def prepare():
    """Random weights, and a tokenizer whose words are their own ids."""
    config = transformers.LlamaConfig(**TASK["config"])
    torch.manual_seed(0)
    with torch.device(TASK["device"]):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(TASK["model"])
    words = {"<pad>": 0, "</s>": 1} | {f"w{index}": index for index in range(2, config.vocab_size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>")
    tokenizer.save_pretrained(TASK["model"])
    rates = matmul_rates(TASK["device"], torch.bfloat16, 8192 if ON_GPU else 256, seconds=2)
    return {"name": torch.cuda.get_device_name() if ON_GPU else "CPU", "rate": max(rates.values())}


def run_loadmaster():
    """The real command, planner included. A long run, which compiles its kernels, is stopped after the same steps."""
    steps = TASK["warm"] + TASK["timed"]
    with Path("data.jsonl").open("w") as file:
        for ids, prompt in TASK["examples"]:
            words = [f"w{each}" for each in ids[:-1]]
            print(
                json.dumps({"prompt": " ".join(words[:prompt]), "completion": " " + " ".join(words[prompt:])}),
                file=file,
            )
    settings = {"method": TASK["method"], "batch_size": TASK["batch"], "max_length": TASK["length"], "lr": LR}
    settings |= {"precision": "bf16-mixed", "lora_rank": LORA["r"], "shuffle": False, "warmup": 0}
    job = Job(**settings, steps=LONG_RUN_STEPS if TASK.get("long") else steps)
    options = TASK["overrides"] | ({} if ON_GPU else {"devices": "cpu"})
    lines, result = [], {"peak_bytes": None}
    if TASK.get("long"):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell has background jobs ignore it.
        threading.Thread(target=interrupt_after, args=(steps, lines), daemon=True).start()
        with contextlib.suppress(KeyboardInterrupt):
            train(TASK["model"], "data.jsonl", job, out="out", **options)
    else:
        run = train(TASK["model"], "data.jsonl", job, out="out", **options)
        lines, plan = read_metrics(), run.plan
        result["peak_bytes"] = run.devices[0].peak_bytes
        result["settings"] = {
            "micro_batch_tokens": plan.micro_batch_tokens,
            "recompute": plan.recompute,
            "predicted_peak_mib": plan.devices[0].peak_allocated_bytes >> 20,
            "predicted_tokens_per_second": round(plan.tokens_per_second or 0),
        }
    columns = {name: [line[name] for line in lines[:steps]] for name in ("tokens", "seconds")}
    assert sum(columns["tokens"]) == sum(len(ids) for ids, _ in TASK["examples"][: steps * TASK["batch"]])
    return result | columns | {"first_loss": lines[0]["loss"]}


def read_metrics():
    text = "".join(path.read_text() for path in Path().rglob("metrics.jsonl"))
    return [json.loads(line) for line in text.split("\n")[:-1]]


def interrupt_after(steps, lines):
    while len(lines) < steps:
        time.sleep(0.5)
        lines[:] = read_metrics()
    os.kill(os.getpid(), signal.SIGINT)


def peer_model():
    quantized = TASK["method"] == "qlora"
    if TASK["trainer"] == "unsloth":
        options = {"max_seq_length": TASK["length"], "dtype": torch.bfloat16, "load_in_4bit": quantized}
        model, _ = unsloth.FastLanguageModel.from_pretrained(TASK["model"], **options)
        options = LORA | {"target_modules": LAYERS, "use_gradient_checkpointing": TASK["recompute"]}
        return unsloth.FastLanguageModel.get_peft_model(model, **options)
    options = {"dtype": torch.bfloat16, "device_map": TASK["device"], "attn_implementation": TASK.get("attention")}
    if quantized:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(TASK["model"], **options)
    model.config.use_cache = False
    # No prepare_model_for_kbit_training: its upcasts would only cost the peer time and memory.
    return peft.get_peft_model(model, peft.LoraConfig(**LORA, target_modules=LAYERS, task_type="CAUSAL_LM"))


def peer_trainer(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TASK["model"])
    arguments = TASK["arguments"] | {
        "output_dir": "out",
        "use_cpu": not ON_GPU,
        "bf16": True,
        "max_steps": TASK["warm"] + TASK["timed"],
        "learning_rate": LR,
        "train_sampling_strategy": "sequential",
        "logging_first_step": True,
        "logging_steps": 100,
        "save_strategy": "no",
        "report_to": [],
    }
    rows = [{"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]} for ids, prompt in TASK["examples"]]
    data = datasets.Dataset.from_list(rows)
    if TASK["trainer"] == "plain":
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        return transformers.Trainer(model, transformers.TrainingArguments(**arguments), collator, data)
    config = SFTConfig(max_length=TASK["length"], **arguments)
    return SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)


class Meter(transformers.TrainerCallback):
    """Each step's seconds and real tokens. A peer that packs has its own examples in a step."""

    def __init__(self, trainer):
        self.marks, self.tokens, self._counts = [], [], []
        self._training_step, trainer.training_step = trainer.training_step, self._counting
        trainer.add_callback(self)

    def _counting(self, model, inputs, *arguments, **options):
        self._counts.append(inputs["input_ids"].count_nonzero())
        return self._training_step(model, inputs, *arguments, **options)

    def on_train_begin(self, *arguments, **options):
        self.marks.append(time.perf_counter())

    def on_step_end(self, *arguments, **options):
        self.tokens.append(sum(self._counts).item())  # This waits for the GPU, as reading our loss does.
        self._counts.clear()
        self.marks.append(time.perf_counter())


def run_peer():
    trainer = peer_trainer(peer_model())
    meter = Meter(trainer)
    trainer.train()
    recorded = ("gradient_checkpointing", "optim", "pad_to_multiple_of", "padding_free", "packing_strategy")
    return {
        "tokens": meter.tokens,
        "seconds": [end - start for start, end in itertools.pairwise(meter.marks)],
        "first_loss": trainer.state.log_history[0]["loss"],
        "peak_bytes": torch.cuda.max_memory_allocated() if ON_GPU else None,
        "settings": {"in_effect": {name: value for name, value in trainer.args.to_dict().items() if name in recorded}},
    }


if __name__ == "__main__" and (TASK["trainer"] == "unsloth" or sys.stdin.readline()):
    work = {"prepare": prepare, "loadmaster": run_loadmaster}.get(TASK["trainer"], run_peer)
    Path("result.json").write_text(json.dumps(work()))
