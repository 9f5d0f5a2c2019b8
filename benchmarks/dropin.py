"""`loadmaster.load` beside stock behaviour, on virtual GPUs, as one table.

    python benchmarks/dropin.py MODELS_FOLDER [even] [length] [ranks]

The folder has configs for llama-3-8b, mistral-7b, nllb-200-1.3b and qwen2.5-1.5b. The sweep is tests/split_sweep.py.
"""

import sys
from pathlib import Path

import loadmaster

FOUNDING = Path(__file__).parent.parent / "examples/founding"
SCRIPTS = Path(__file__).with_name("scripts")
WAYS = ("stock", "loadmaster")


def evenness(models):
    for label, script, model, devices in (
        ("Case 4", "4_uneven_memory", "llama-3-8b", "2xA6000"),
        ("Case 4", "4_uneven_memory", "llama-3-8b", "4xA6000"),
        ("Case 3", "3_two_devices", "nllb-200-1.3b", "2xA6000"),
        ("Case 1", "1_empty_first_gpu", "mistral-7b", "8xTITANV"),
    ):
        cells = []
        for suffix in ("", "_after"):
            rehearsal = loadmaster.rehearse(FOUNDING / f"{script}{suffix}.py", [models / model], devices=devices)
            assert rehearsal.ok, rehearsal.findings
            peaks = [device.peak_allocated_bytes / 2**20 for device in rehearsal.devices]
            ratio = f"{max(peaks) / min(peaks):.2f}" if min(peaks) >= 1 else "a GPU is idle"
            cells.append(f"{ratio} ({' / '.join(f'{peak:,.0f}' for peak in peaks)} MiB)")
        yield f"{label} on {devices}: fullest GPU over emptiest", *cells


def longest(models):
    """To 512 tokens. A length trains if no allocation fails, and is safe if the usual slack fits too."""
    cells = {"trains": [], "trains with the allocator's usual slack": []}
    for way in WAYS:
        tried = {}

        def outcome(length, way=way, tried=tried):
            if length not in tried:
                arguments = [models / "llama-3-8b", way, length]
                rehearsal = loadmaster.rehearse(SCRIPTS / "long_sequence.py", arguments, devices="2xRTX3090")
                safe = rehearsal.ok and min(device.headroom_bytes for device in rehearsal.devices) >= 0
                tried[length] = rehearsal.ok, safe
            return tried[length]

        for place, found in enumerate(cells.values()):
            low, high = 0, 2**16
            while high - low > 512:
                middle = (low + high) // 2
                low, high = (middle, high) if outcome(middle)[place] else (low, middle)
            found.append(low)
    for label, (stock, ours) in cells.items():
        yield (
            f"Llama-3-8B QLoRA on 2xRTX3090: longest sequence that {label}",
            f"{stock:,}",
            f"{ours:,} ({ours / stock:.1f}×)",
        )


def ranks(models):
    for task, label in (("adapter", "loading an adapter"), ("resume", "resuming Trainer and loading its best")):
        cells = []
        for way in WAYS:
            arguments = [models / "qwen2.5-1.5b", way, task]
            rehearsal = loadmaster.rehearse(SCRIPTS / "ranks.py", arguments, devices="8xA6000", processes=8)
            assert rehearsal.ok, rehearsal.findings
            foreign = rehearsal.devices[0].foreign_bytes
            cells.append(f"{foreign / 2**20:,.0f} MiB" if foreign else "0 bytes")
        yield f"8 ranks, {label}: other ranks' memory on GPU 0", *cells


def main():
    parts = {"even": evenness, "length": longest, "ranks": ranks}
    rows = [row for name in sys.argv[2:] or parts for row in parts[name](Path(sys.argv[1]))]
    print("\n| On virtual GPUs | Stock | `loadmaster.load` |\n|---|---|---|")
    print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n")


if __name__ == "__main__":
    main()
