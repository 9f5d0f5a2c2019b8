"""The peaks of `train`'s own workers on virtual GPUs, shape-only and with a checkpoint, beside its plan's.

Usage: python benchmarks/train_rehearsal.py MODELS [CASE...]
MODELS has a folder with the config.json of each of llama-3.1-8b, qwen2.5-7b and llama-3-70b.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GIB = 2**30
EXAMPLES, TOKENS = 32, 2048
CASES = {
    "8b-lora": ("llama-3.1-8b", "RTX4090", "--batch-size 4"),
    "8b-lora-ddp": ("llama-3.1-8b", "2xA100-80GB", "--batch-size 8 --layout ddp"),
    "8b-qlora": ("llama-3.1-8b", "RTX4090", "--batch-size 4 --method qlora"),
    "7b-zero3": ("qwen2.5-7b", "4xA100-80GB", "--batch-size 8 --method full --layout zero3"),
    "7b-offload": ("qwen2.5-7b", "2xA6000", "--batch-size 4 --method full --layout zero3 --offload"),
    "7b-offload-one": ("qwen2.5-7b", "A100-80GB", "--batch-size 2 --method full --layout zero3 --offload"),
    "70b-pipeline": ("llama-3-70b", "2xA6000", "--batch-size 4 --method qlora --layout pipeline"),
    "70b-pipeline-four": ("llama-3-70b", "4xRTX4090", "--batch-size 8 --method qlora --layout pipeline"),
}


def rehearse(model: Path, devices: str, flags: str, folder: Path) -> dict:
    data, report = folder / "data.jsonl", folder / "report.json"
    data.write_text((json.dumps({"text": "word" * (TOKENS - 1)}) + "\n") * EXAMPLES)  # Four characters are a token.
    command = [sys.executable, "-m", "loadmaster", "rehearse", "--devices", devices, "--report", report]
    command += ["-m", "loadmaster", "train", model, data, "--steps", "2", *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return json.loads(report.read_text())


def compared(rehearsed: int, planned: int) -> str:
    return f"{rehearsed / GIB:.2f} ({planned / rehearsed - 1:+.1%})"


def main() -> None:
    print("| Case | GPUs: GiB (the plan's error) | Host | Host tensors | Pinned | Seconds |\n|---|---|---|---|---|---|")
    for name in sys.argv[2:] or CASES:
        model, devices, flags = CASES[name]
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            report = rehearse(Path(sys.argv[1], model), devices, flags, Path(folder))
        host, planned = report["host"], report["plan"]["host_breakdown"]
        cells = [
            name,
            ", ".join(
                dict.fromkeys(
                    compared(each["peak_allocated_bytes"], each["planned_bytes"]) for each in report["devices"]
                )
            ),
            compared(host["peak_total_bytes"], host["planned_bytes"]),
            compared(host["peak_allocated_bytes"], planned["tensors"] + planned["pinned"]),
            f"{host['pinned_bytes'] / GIB:.1f}",
            f"{time.monotonic() - started:.0f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
