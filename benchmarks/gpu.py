"""Loadmaster beside its peers on one GPU: Llama-3-8B with random weights, in bf16, with no network.

    python benchmarks/gpu.py                  # 80 GB of GPU memory, 17 GB of temporary disk
    python benchmarks/gpu.py --tiny           # a toy model on the CPU, to see that it runs

The peers need trl; liger-kernel, flash-attn and unsloth are used where they are installed. It prints Markdown.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import transformers
from rates import needed_flops

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
TINY = dict(zip(LLAMA_3_8B, (64, 128, 2, 4, 2, 512), strict=True))
COMMON = {"max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "pad_token_id": 0, "eos_token_id": 1}
# The median and the log's deviation, for prompts and responses: near those of Self-Instruct, and of GSM8K.
MIXED_LENGTHS = [((48, 0.7), (34, 1.35)), ((68, 0.29), (116, 0.43))]
JOBS = {
    "LoRA, mixed lengths": {"method": "lora", "batch": 32, "length": 1024, "mixed": True, "warm": 2, "timed": 6},
    "QLoRA, mixed lengths": {"method": "qlora", "batch": 32, "length": 1024, "mixed": True, "warm": 2, "timed": 6},
    "LoRA, 4,096-token rows": {"method": "lora", "batch": 4, "length": 4096, "mixed": False, "warm": 1, "timed": 3},
    "QLoRA, 8,192 tokens": {"method": "qlora", "batch": 1, "length": 8192, "mixed": False, "warm": 1, "timed": 2},
}
PUBLISHED = {"LoRA, 4,096-token rows": ("NeMo Automodel, as published for an H100", 12473)}
LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes", "trl", "liger-kernel", "flash-attn", "unsloth")


def trainers(name, job, on_gpu):
    """Each trainer's settings, by its name, and a rank: should time run out, the higher ones are left out."""

    def batches(each, total=job["batch"]):
        return {"per_device_train_batch_size": each, "gradient_accumulation_steps": total // each}

    fast = {"gradient_checkpointing": False, "use_liger_kernel": on_gpu and bool(find_spec("liger_kernel"))}
    attention = "flash_attention_2" if on_gpu and find_spec("flash_attn") else "sdpa"
    tuned = f"{'Liger' if fast['use_liger_kernel'] else 'Liger absent'}, no recomputation"
    ours = {"Loadmaster": (0, {"trainer": "loadmaster", "overrides": {}})}
    if job["mixed"]:  # Five packed rows hold about as many tokens as a step's examples.
        packed = {"packing": True} | batches(5, 5)
        peers = {
            "TRL, defaults": (0, {"trainer": "trl", "arguments": batches(8)}),
            f"TRL, packing, {tuned}": (0, {"trainer": "trl", "attention": attention, "arguments": fast | packed}),
        }
        unsloth = {"recompute": False, "arguments": packed}
    elif job["method"] == "lora":
        ours["Loadmaster, start of a long run"] = (1, {"trainer": "loadmaster", "overrides": {}, "long": True})
        peers = {f"TRL, {tuned}": (2, {"trainer": "trl", "attention": attention, "arguments": fast | batches(1)})}
        unsloth = {"recompute": False, "arguments": batches(1)}
    else:
        ours = {"Loadmaster": (0, {"trainer": "loadmaster", "overrides": {"recompute": "all"}})}
        least = batches(1) | {"gradient_checkpointing": True}
        peers = {
            "Trainer, recomputation": (0, {"trainer": "plain", "arguments": least}),
            "TRL, recomputation": (0, {"trainer": "trl", "arguments": least}),
        }
        unsloth = {"recompute": "unsloth", "arguments": batches(1)}
    if on_gpu and find_spec("unsloth"):
        unsloth["arguments"] |= {"gradient_checkpointing": bool(unsloth["recompute"])}
        peers["Unsloth"] = (3, {"trainer": "unsloth"} | unsloth)
    return [(rank, name, trainer, settings) for trainer, (rank, settings) in (ours | peers).items()]


def draw_examples(job, vocabulary, shrink):
    """Each is its ids, the last of them the end marker, and the length of its prompt."""
    random, examples = np.random.default_rng(0), []
    # Twice what is trained on, so that a peer that packs has whole rows for every step.
    for number in range(2 * job["batch"] * (job["warm"] + job["timed"])):
        prompt, length = 1, job["length"]
        if job["mixed"]:
            drawn = (random.lognormal(np.log(median), spread) for median, spread in MIXED_LENGTHS[number % 2])
            prompt, response = (min(int(each / shrink) + 2, length // 2) for each in drawn)
            length = prompt + response
        examples.append(([*random.integers(2, vocabulary, length - 1).tolist(), 1], prompt))
    return examples


class Task:
    """A process that imports its libraries at once, and touches the GPU only when it is run."""

    def __init__(self, folder, number, task):
        self.folder = folder / f"task-{number}"
        self.folder.mkdir()
        (self.folder / "task.json").write_text(json.dumps(task | {"model": str(folder / "model")}))
        offline = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO", "UNSLOTH_DISABLE_STATISTICS": "1"}
        paths = {"PYTHONPATH": os.pathsep.join(str(Path(each).resolve()) for each in sys.path)}
        one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
        with (self.folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, str(Path(__file__).resolve().with_name("gpu_task.py"))],
                cwd=self.folder,
                env=os.environ | offline | paths | one_gpu,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def run(self, deadline):
        started = time.monotonic()
        try:
            self._process.communicate(b"go\n" if started < deadline else b"", timeout=max(deadline - started, 0))
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
            return {"error": "out of time"}
        log = (self.folder / "log").read_text(errors="replace")
        if self._process.returncode:
            print(log[-3000:], file=sys.stderr)
            return {"error": (log.strip().splitlines() or ["no output"])[-1][:200]}
        dropped = re.findall(r"training goes on without.*", log)
        result = json.loads((self.folder / "result.json").read_text())
        return result | {"wall": time.monotonic() - started, "dropped": dropped}


def print_job(name, job, results, flops_a_token, rate):
    def speed(result):
        return sum(result["tokens"][job["warm"] :]) / sum(result["seconds"][job["warm"] :])

    def cells(tokens_a_second):
        lead = f"{speed(ours) / tokens_a_second:.2f}×" if "error" not in ours else ""
        return f"{tokens_a_second:,.0f} | {lead} | {tokens_a_second * flops_a_token / rate:.0%}"

    ours = results["Loadmaster"]
    print(f"\n### {name}\n\n{job['timed']} steps of {job['batch']} examples, after {job['warm']} to warm up.\n")
    print(
        "| Trainer | Tokens/s | Loadmaster is | Of the matrix rate | Peak MiB | Warm-up, s | In all, s | First loss |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for trainer, result in results.items():
        if "error" in result:
            print(f"| {trainer}: {result['error']} | | | | | | | |")
            continue
        peak = f"{result['peak_bytes'] / 2**20:,.0f}" if result["peak_bytes"] else ""
        times = f"{sum(result['seconds'][: job['warm']]):.1f} | {result['wall']:.0f}"
        print(f"| {trainer} | {cells(speed(result))} | {peak} | {times} | {result['first_loss']:.4f} |")
    if name in PUBLISHED and job["device"] == "cuda":
        print(f"| {PUBLISHED[name][0]} | {cells(PUBLISHED[name][1])} | | | | |")
    print()
    for trainer, result in results.items():
        print(f"- {trainer}: `{json.dumps(result['settings'])}`", *result.get("dropped", ()))


def installed():
    for name in LIBRARIES:
        try:
            yield f"{name} {version(name)}"
        except PackageNotFoundError:
            yield f"no {name}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--jobs", default="", help="only the jobs whose name matches this pattern")
    parser.add_argument("--peers", default="", help="only the peers whose name matches this pattern")
    parser.add_argument("--seconds", type=float, default=570, help="what has not run by then is left out")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    device, shrink = ("cpu", 16) if options.tiny else ("cuda", 1)
    config = (TINY if options.tiny else LLAMA_3_8B) | COMMON
    jobs = {
        name: job | {"length": job["length"] // shrink, "device": device}
        for name, job in JOBS.items()
        if re.search(options.jobs, name)
    }
    examples = {name: draw_examples(job, config["vocab_size"], shrink) for name, job in jobs.items()}
    runs = [each for name, job in jobs.items() for each in trainers(name, job, not options.tiny)]
    runs = [each for each in runs if each[2] == "Loadmaster" or re.search(options.peers, each[2])]
    results = {name: {} for name in jobs}
    runs.sort(key=lambda each: each[0])
    tasks = [jobs[name] | settings | {"examples": examples[name]} for _, name, _, settings in runs]
    with tempfile.TemporaryDirectory() as temporary:
        waiting = (
            Task(Path(temporary), number, task)
            for number, task in enumerate([{"trainer": "prepare", "config": config, "device": device}, *tasks])
        )
        preparing, following = next(waiting), next(waiting, None)
        if "error" in (machine := preparing.run(deadline)):
            sys.exit(f"the model could not be made: {machine['error']}")
        for _, name, trainer, settings in runs:
            running, following = following, next(waiting, None)
            result = running.run(deadline)
            results[name][trainer] = result | {"settings": settings | result.get("settings", {})}
            print(f"{name}; {trainer}: {result.get('error', 'done')}", file=sys.stderr)
    print(f"{machine['name']}, multiplying bf16 matrices at {machine['rate'] / 1e12:.3g} TFLOP/s")
    print(", ".join(installed()))
    for name, job in jobs.items():
        timed = examples[name][job["batch"] * job["warm"] : job["batch"] * (job["warm"] + job["timed"])]
        lengths = [(len(ids), len(ids) - prompt) for ids, prompt in timed]
        flops = needed_flops(transformers.LlamaConfig(**config), False, lengths)
        print_job(name, job, results[name], flops / sum(length for length, _ in lengths), machine["rate"])
    sys.exit(any("error" in each["Loadmaster"] for each in results.values()))


if __name__ == "__main__":
    main()
