"""Each layout on two CPU workers, beside one worker and DeepSpeed, with one thread a worker.

    python benchmarks/layouts.py gsm8k.jsonl [--method full]

Run it on an otherwise idle Linux machine. It prints a Markdown table.
"""

import argparse
import re
import tempfile
from pathlib import Path

from compare import BATCH, lora_job, run_loadmaster, run_peer

from loadmaster.launch.environment import CPU_ALLOCATOR

LAYOUTS = {"single": 1, "ddp": 2, "pipeline": 2, "zero2": 2, "zero3": 2}
BUCKETS = {"reduce_bucket_size": 50_000_000, "allgather_bucket_size": 50_000_000}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--method", choices=("lora", "full"), default="lora")
    parser.add_argument("--examples", type=int, default=64, help=f"a multiple of {BATCH}")
    parser.add_argument("--only", default="", help="only the rows whose name matches this pattern")
    options = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        job, flags = lora_job(options.data, options.examples, folder)
        if options.method == "full":
            job, flags = job | {"adapter": None, "lr": 5e-5}, ["--method", "full", "--weight-decay", "0"]
        for layout, ranks in LAYOUTS.items():
            if re.search(options.only, layout):
                results[layout] = run_loadmaster(
                    job, [*flags, "--layout", layout, "--schedule", "constant"], folder, ranks
                )
        for stage in (2, 3):
            if re.search(options.only, name := f"DeepSpeed zero{stage}"):
                peer = {"trainer": "deepspeed", "stage": stage, "batch": BATCH, "zero": BUCKETS}
                results[name] = run_peer(job, peer | {"environment": {"GLIBC_TUNABLES": CPU_ALLOCATOR}}, folder)
    first_name, first = next(iter(results.items()))
    print(f"| Layout | Tokens/s | Against {first_name} | Peak MiB | Predicted | Resident MiB a rank | Last loss |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, run in results.items():
        planned = [device["peak_allocated_bytes"] for device in run["plan"]["devices"]] if "plan" in run else []
        peak, predicted = (
            " / ".join(f"{each / 2**20:,.0f}" for each in sizes) for sizes in (run.get("peaks", []), planned)
        )
        print(
            f"| {name} | {first['tokens'] / run['seconds']:,.0f} | {first['seconds'] / run['seconds']:.2f}× | {peak} "
            f"| {predicted} | {run['resident_mib']:,.0f} | {run['losses'][-1]:.4f} |"
        )


if __name__ == "__main__":
    main()
