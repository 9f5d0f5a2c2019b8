"""How long planning takes, and how near it comes to our own loop's measured peaks on the CPU.

python benchmarks/planner.py speed MODELS_FOLDER          # with a config for llama-3-70b
python benchmarks/planner.py accuracy INSTRUCTIONS PAIRS  # data for a chat model, and for T5
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

TIMED = """
import resource, sys, time
import torch, transformers
transformers.PreTrainedModel  # transformers imports itself on first use.
started = time.perf_counter()
import loadmaster
job = loadmaster.Job(method=sys.argv[2], batch_size=int(sys.argv[5]))
plan = loadmaster.plan(sys.argv[1], job, devices=sys.argv[3], nodes=int(sys.argv[4]))
resident_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(f"{time.perf_counter() - started:.1f} | {resident_mib:.0f} | {plan.name}")
"""


def speed(models, folder):
    model = Path(models, "llama-3-70b")
    config = json.loads((model / "config.json").read_text())
    (deep := folder / "deep").mkdir()
    (deep / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 10 * config["num_hidden_layers"]}))
    print("| Job | Seconds | Resident MiB | Winner |\n|---|--:|--:|---|")
    for label, cache, *arguments in (
        ("Llama-3-70B, full, 64 H100s", "a", model, "full", "8xH100", 8, 512),
        ("The same on 32 A100s, from the cached profile", "a", model, "full", "8xA100-80GB", 4, 512),
        ("QLoRA, 64 H100s", "b", model, "qlora", "8xH100", 8, 512),
        ("Full, 640 H100s", "c", model, "full", "8xH100", 80, 5120),
        ("QLoRA with 800 layers, 64 H100s", "d", deep, "qlora", "8xH100", 8, 512),
    ):
        environment = os.environ | {"XDG_CACHE_HOME": str(folder / cache)}
        line = subprocess.check_output([sys.executable, "-c", TIMED, *map(str, arguments)], env=environment, text=True)
        print(f"| {label} | {line.strip()} |", flush=True)


def accuracy(instructions, pairs, folder):
    import loadmaster

    chat, t5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
    rows = []
    for label, model, data, job, options in (
        ("SmolLM2-135M, LoRA", chat, instructions, {}, {"devices": "2xcpu"}),
        (
            "SmolLM2-135M, QLoRA, all recomputed",
            chat,
            instructions,
            {"method": "qlora"},
            {"devices": "2xcpu", "recompute": "all"},
        ),
        ("SmolLM2-135M, full", chat, instructions, {"method": "full"}, {"devices": "cpu"}),
        (
            "SmolLM2-135M, full, bf16-mixed",
            chat,
            instructions,
            {"method": "full", "precision": "bf16-mixed"},
            {"devices": "2xcpu"},
        ),
        ("t5-small, full", t5, pairs, {"method": "full"}, {"devices": "2xcpu"}),
        ("t5-small, LoRA, with generation", t5, pairs, {"eval_split": 8}, {"devices": "cpu"}),
    ):
        job = loadmaster.Job(steps=3, batch_size=8, max_length=1024, overwrite=True, **job)
        run = loadmaster.train(model, data, job, out=folder / "out", **options)
        for planned, used in zip(run.plan.devices, run.devices, strict=True):
            predicted, measured = planned.peak_allocated_bytes, used.peak_bytes
            rows.append(
                f"| {label} | {used.index} | {predicted / 2**20:,.0f} | {measured / 2**20:,.0f} "
                f"| {predicted / measured - 1:+.1%} |"
            )
    print("\n| Job | Worker | Predicted MiB | Measured MiB | Error |\n|---|--:|--:|--:|--:|", *rows, sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        {"speed": speed, "accuracy": accuracy}[sys.argv[1]](*sys.argv[2:], Path(temporary))
