"""Loadmaster beside its peers on two CPU ranks, in fp32, with the same examples in the same steps.

    python benchmarks/compare.py lora instructions.jsonl    # instruction/input/output, or question/answer as in GSM8K
    python benchmarks/compare.py translation pairs.csv      # two columns, separated by semicolons

Run it on an otherwise idle Linux machine. It prints a Markdown table.
"""

import argparse
import contextlib
import csv
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peft
import psutil
import torch
import transformers
from rates import matmul_rates, needed_flops

from loadmaster.launch.environment import CPU_ALLOCATOR

RANKS = 2
BATCH = 16
PER_RANK = BATCH // RANKS
ONE_AT_A_TIME = {
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": PER_RANK,
    "gradient_checkpointing": False,
    "ddp_find_unused_parameters": False,
}
PEERS = {
    "lora": {
        "TRL SFTTrainer, defaults": {"trainer": "trl", "arguments": {}},
        "TRL SFTTrainer, hand-tuned": {"trainer": "trl", "arguments": ONE_AT_A_TIME},
        "Trainer, hand-tuned": {"trainer": "plain", "arguments": ONE_AT_A_TIME},
        "Trainer, hand-tuned, our malloc settings": {
            "trainer": "plain",
            "arguments": ONE_AT_A_TIME,
            "environment": {"GLIBC_TUNABLES": CPU_ALLOCATOR},
        },
    },
    "translation": {
        "Seq2SeqTrainer, defaults": {"trainer": "seq2seq", "arguments": {}},
        "Seq2SeqTrainer, length-grouped": {
            "trainer": "seq2seq",
            "arguments": {"train_sampling_strategy": "group_by_length", "ddp_find_unused_parameters": False},
        },
    },
}


def lora_job(data, examples, folder):
    """The first examples whose response starts within the length limit, and one adapter for everyone."""
    job = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_length": 1024, "lr": 2e-4, "rows": [], "lengths": []}
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    for row in map(json.loads, data.read_text(encoding="utf-8").splitlines()):
        request = "\n\n".join(filter(None, map(row.get, ("instruction", "input", "question"))))
        prompt = [{"role": "user", "content": request}]
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
        if len(ids) < job["max_length"] and len(job["rows"]) < examples:
            completion = [{"role": "assistant", "content": row.get("output") or row["answer"]}]
            job["rows"].append({"prompt": prompt, "completion": completion})
            whole = tokenizer.apply_chat_template(prompt + completion, return_dict=False)
            length = min(whole.index(tokenizer.eos_token_id, len(ids)) + 1, job["max_length"])
            job["lengths"].append((length, length - len(ids)))
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    job["adapter"] = str(folder / "adapter")
    peft.get_peft_model(model, config).save_pretrained(job["adapter"])
    return job, ["--method", "lora", "--adapter", job["adapter"]]


def translation_job(data, examples, folder):
    with data.open(encoding="utf-8", newline="") as file:
        pairs = list(csv.reader(file, delimiter=";"))[1 : examples + 1]
    rows = [{"source": source, "target": target} for source, target in pairs]
    job = {"model": "google-t5/t5-small", "max_length": 512, "lr": 5e-5, "rows": rows}
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    job["lengths"] = [[min(len(tokenizer.encode(text)), job["max_length"]) for text in pair] for pair in pairs]
    return job, ["--method", "full", "--weight-decay", "0"]


def watch(command, environment, log):
    """Run a command. Returns its wall seconds, and the most resident memory that any process below it held."""
    started, peak_kib = time.perf_counter(), 0
    with log.open("w") as output:
        environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
        process = psutil.Popen([sys.executable, *command], env=environment, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                for child in process.children(recursive=True):
                    marks = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{child.pid}/status").read_text())
                    peak_kib = max([peak_kib, *map(int, marks)])
            time.sleep(0.25)
    if process.returncode:
        sys.exit(log.read_text()[-4000:])
    return {"wall": time.perf_counter() - started, "resident_mib": peak_kib / 1024}


def run_loadmaster(job, flags, folder, ranks=RANKS):
    data, out = folder / "data.jsonl", folder / "out"
    data.write_text("".join(json.dumps(row) + "\n" for row in job["rows"]))
    command = ["-m", "loadmaster", "train", job["model"], str(data), "--out", str(out), "--overwrite", *flags]
    command += ["--devices", f"{ranks}xcpu", "--precision", "fp32", "--batch-size", str(BATCH), "--no-shuffle"]
    command += ["--max-length", str(job["max_length"]), "--lr", str(job["lr"]), "--warmup", "0"]
    watched = watch(command, {}, folder / "log")
    run = json.loads((out / "run.json").read_text())
    losses = [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]
    figures = {"seconds": run["train_seconds"], "tokens": run["tokens"], "losses": losses, "plan": run["plan"]}
    return watched | figures | {"peaks": [device["peak_bytes"] for device in run["devices"]]}


def run_peer(job, peer, folder):
    (folder / "peer.json").write_text(json.dumps([job, peer]))
    command = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}"]
    command += [str(Path(__file__).with_name("peer.py")), str(folder)]
    return watch(command, peer.get("environment", {}), folder / "log") | json.loads(
        (folder / "result.json").read_text()
    )


def print_table(results, flops, rates):
    def median(name, figure):
        return statistics.median(run[figure] for run in results[name])

    tokens = median("Loadmaster", "tokens")
    print(f"{tokens:,.0f} tokens; torch {torch.__version__}, transformers {transformers.__version__}")
    print(
        "One core multiplies at", " and ".join(f"{rate / 1e9:.0f} GFLOP/s with {name}" for name, rate in rates.items())
    )
    min_seconds = flops / (RANKS * max(rates.values()))
    print(
        "\n| Trainer | Tokens/s | Loadmaster is | Of the best matrix rate "
        "| Whole command, s | Resident MiB a rank | First and last loss |"
    )
    print("|---|--:|--:|--:|--:|--:|---|")
    for name, runs in results.items():
        seconds, losses = median(name, "seconds"), runs[0]["losses"]
        print(
            f"| {name} | {tokens / seconds:,.0f} | {seconds / median('Loadmaster', 'seconds'):.1f}× "
            f"| {min_seconds / seconds:.0%} "
            f"| {median(name, 'wall'):.0f} | {median(name, 'resident_mib'):,.0f} | {losses[0]:.4f}, {losses[-1]:.4f} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=PEERS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--examples", type=int, default=48, help=f"a multiple of {BATCH}")
    parser.add_argument("--repeats", type=int, default=1, help="rounds over all trainers; medians are shown")
    parser.add_argument("--peers", default="", help="only the peers whose name matches this pattern")
    options = parser.parse_args()
    peers = {name: peer for name, peer in PEERS[options.job].items() if re.search(options.peers, name)}
    results = {name: [] for name in ("Loadmaster", *peers)}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        job, flags = (lora_job if options.job == "lora" else translation_job)(options.data, options.examples, folder)
        for _ in range(options.repeats):
            results["Loadmaster"].append(run_loadmaster(job, flags, folder))
            for name, peer in peers.items():
                results[name].append(run_peer(job, peer, folder))
    torch.set_num_threads(1)
    flops = needed_flops(transformers.AutoConfig.from_pretrained(job["model"]), options.job != "lora", job["lengths"])
    print_table(results, flops, matmul_rates("cpu", torch.float32, 1024))


if __name__ == "__main__":
    main()
