"""How long a rehearsal takes, and how its peaks compare with the planner's.

python benchmarks/rehearsal.py MODELS_FOLDER    # with configs for llama-3-70b, llama-3-8b and qwen2.5-1.5b
"""

import resource
import sys
import time
from pathlib import Path

import loadmaster

ROOT = Path(__file__).parent.parent


def main():
    models, rows = Path(sys.argv[1]), []
    started = time.perf_counter()
    script = ROOT / "examples/founding/4_uneven_memory.py"
    assert loadmaster.rehearse(script, [models / "llama-3-70b"], devices="2xA100-80GB").ok
    seconds, resident_mib = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    for model, layout, cards, recompute in (
        ("qwen2.5-1.5b", "single", 1, "none"),
        ("qwen2.5-1.5b", "ddp", 2, "all"),
        ("qwen2.5-1.5b", "zero3", 2, "none"),
        ("llama-3-8b", "zero3", 4, "all"),
    ):
        devices, job = f"{cards}xA100-80GB", loadmaster.Job(method="full", batch_size=2 * cards, max_length=1024)
        arguments = [models / model, layout, 2, 1024, *["checkpointing"] * (recompute == "all")]
        script = ROOT / "tests/rehearsal/scripts/stock_loop.py"
        rehearsal = loadmaster.rehearse(script, arguments, devices=devices, processes=cards if cards > 1 else None)
        overrides = {"layout": layout, "micro_batch": 2, "recompute": recompute}
        plan = loadmaster.plan(models / model, job, devices=devices, stock=True, **overrides)
        rehearsed, planned = (each.devices[0].peak_allocated_bytes / 2**20 for each in (rehearsal, plan))
        rows.append(
            f"| {model}, {layout} on {cards} | {rehearsed:,.0f} | {planned:,.0f} | {rehearsed / planned - 1:+.1%} |"
        )
    print(f"\nLlama-3-70B QLoRA: {seconds:.0f} s, {resident_mib:,.0f} MiB resident\n")
    print("| Full fine-tune | Rehearsed MiB | Planned MiB | Difference |\n|---|--:|--:|--:|", *rows, sep="\n")


if __name__ == "__main__":
    main()
