"""The planner against published runs on real GPUs. It prints every row, then the totals.

    python benchmarks/published_runs.py RUNS.json MODELS_FOLDER

RUNS.json lists runs with `model`, `setup`, `hardware` and `measured`. MODELS_FOLDER has a config for each model.
The planner is told only what a user could: the GPU's name, never the links that a run measured.
"""

import itertools
import json
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

import loadmaster

GIB = 2**30
LAYOUTS = {
    "single": "single",
    "ddp": "ddp",
    "fsdp1_no_shard": "ddp",
    "fsdp1_full_shard": "zero3",
    "fsdp2_full_shard": "zero3",
    "zero2": "zero2",
    "zero3": "zero3",
}


def inexpressible(run, config):
    setup = run["setup"]
    if setup["strategy"] not in LAYOUTS:
        return f"there is no {setup['strategy']} layout"
    if setup["method"] == "qlora" and "num_local_experts" in config:
        return "transformers 4 quantized the experts, and transformers 5 does not"
    return None


def predict(run, folder):
    setup, hardware, lora = run["setup"], run["hardware"], run["setup"]["lora"] or {}
    deepspeed = setup["strategy"].startswith("zero")
    half = setup["autocast"] or setup.get("fsdp", {}).get("param_dtype")
    precision = "bf16" if setup["weights_dtype"] == "bfloat16" else "bf16-mixed" if half else "fp32"
    job = loadmaster.Job(
        method=setup["method"],
        batch_size=setup["micro_batch"] * setup["grad_accum"] * hardware["count"],
        max_length=setup["seq_len"],
        precision="bf16-mixed" if deepspeed else precision,
        optimizer="adamw" if "fused" in setup["optimizer"] else "adamw-foreach",
        lora_rank=lora.get("r"),
        lora_dropout=lora.get("dropout"),
        lora_targets=lora.get("targets"),
    )
    return loadmaster.plan(
        folder,
        job,
        devices=f"{hardware['count']}x{hardware['gpu']}",
        layout=LAYOUTS[setup["strategy"]],
        offload=bool(setup["offload"]),
        micro_batch=setup["micro_batch"],
        recompute="all" if setup["gradient_checkpointing"] else "none",
        stock=True,
        engine="deepspeed" if deepspeed else "fsdp",
        attention=setup["attention"],
        tf32=setup.get("tf32", False),
        reduce_dtype=setup.get("grad_reduce_dtype"),
    )


@dataclass
class Row:
    run: dict
    plan: loadmaster.Plan

    @property
    def seconds(self):
        measured, setup = self.run["measured"], self.run["setup"]
        examples = setup["micro_batch"] * setup["grad_accum"]
        if "step_time" in measured:
            return measured["step_time"]["value"] / 1000
        if "tokens_per_s_per_gpu" in measured:
            return examples * setup["seq_len"] / measured["tokens_per_s_per_gpu"]["value"]
        if "time_for_1024_samples" in measured:
            return measured["time_for_1024_samples"]["value"] * examples * self.run["hardware"]["count"] / 1024
        return None

    @property
    def pairs(self):
        """Measured and predicted."""
        measured, device = self.run["measured"], self.plan.devices[0]
        return {
            "allocated": (measured.get("max_allocated_bytes"), device.peak_allocated_bytes),
            "nvidia-smi": (measured.get("nvidia_smi_bytes"), device.peak_total_bytes),
            "step time": (self.seconds, self.plan.step_seconds),
        }

    def error(self, figure):
        measured, predicted = self.pairs[figure]
        return measured and predicted / measured - 1

    @property
    def roomy(self):
        used = self.run["measured"].get("nvidia_smi_bytes") or self.run["measured"].get("max_reserved_bytes")
        return bool(used) and used < 0.9 * self.plan.devices[0].capacity_bytes

    @property
    def job(self):
        """What runs have in common when only their layouts differ."""
        setup = self.run["setup"]
        same = ("method", "micro_batch", "grad_accum", "seq_len", "gradient_checkpointing", "tf32")
        return [
            self.run["model"],
            self.run["source"]["repo"],
            self.run["hardware"]["gpu"],
            self.run["hardware"]["count"],
        ] + [setup.get(name) for name in same]

    def __str__(self):
        cells = []
        for figure, (measured, predicted) in self.pairs.items():
            unit = 1 if figure == "step time" else GIB
            cells.append(
                f"{predicted / unit:.2f}"
                + (f" / {measured / unit:.2f} ({self.error(figure):+.1%})" if measured else "")
            )
        ran = "out of memory" if self.run["measured"].get("oom") else "ran"
        return f"| {self.run['run']} | {' | '.join(cells)} | {'fits' if self.plan.fits else 'does not fit'} / {ran} |"


def print_totals(rows):
    for figure in ("allocated", "nvidia-smi", "step time"):
        errors = [abs(row.error(figure)) for row in rows if row.error(figure) is not None]
        print(
            f"{figure}: median error {statistics.median(errors):.1%} over {len(errors)} runs, worst {max(errors):.1%}"
        )
    a100 = [abs(row.error("allocated")) for row in rows if row.run["run"].startswith("a100-")]
    print(f"allocated on the {len(a100)} one-GPU a100 runs: worst error {max(a100, default=0):.1%}")
    failed, roomy = [row for row in rows if row.run["measured"].get("oom")], [row for row in rows if row.roomy]
    print(f"said to fit: {sum(row.plan.fits for row in failed)} of the {len(failed)} runs that ran out of memory")
    print(f"said to fit: {sum(row.plan.fits for row in roomy)} of the {len(roomy)} runs that used under 90% of the GPU")
    ranked = [
        (fast, slow)
        for fast, slow in itertools.permutations((row for row in rows if row.seconds), 2)
        if fast.job == slow.job and fast.plan.layout != "single" and slow.seconds > 1.15 * fast.seconds
    ]
    wrong = [(fast, slow) for fast, slow in ranked if fast.plan.step_seconds >= slow.plan.step_seconds]
    print(f"ranked rightly: {len(ranked) - len(wrong)} of the {len(ranked)} pairs of layouts that differ by over 15%")
    for fast, slow in wrong:
        print(f"  wrong: {fast.run['run']} is faster than {slow.run['run']}")


def main():
    runs, models = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
    rows, skipped = [], []
    print("| Run: predicted / measured | Allocated, GiB | nvidia-smi, GiB | Step, s | Fit |\n|---|---|---|---|---|")
    for run in runs:
        folder = models / run["model"]
        if reason := inexpressible(run, json.loads((folder / "config.json").read_text())):
            skipped.append(f"not expressible: {run['run']}: {reason}")
        else:
            rows.append(Row(run, predict(run, folder)))
            print(rows[-1], flush=True)
    print("", *skipped, "", sep="\n")
    print_totals(rows)


if __name__ == "__main__":
    main()
