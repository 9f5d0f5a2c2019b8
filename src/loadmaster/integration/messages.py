"""What `load` says about its decision."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from loadmaster.config.devices import size
from loadmaster.config.plan import Overrides
from loadmaster.integration.arguments import UNEVEN_STRATEGIES
from loadmaster.planner.partition import EVEN, Partition, Scenario, best_partition, gain_of_a_launch, unevenness

_WORTH_A_LAUNCH = 1.2  # Times as fast.


def report(partition: Partition, overrides: Overrides, alone: bool, even: bool, hub_kernels: bool) -> Iterator[str]:
    scenario = partition.scenarios[0]
    peaks = ", ".join(
        f"{size(peak)} on GPU {gpu.index}" for gpu, peak in zip(partition.gpus, partition.peaks(scenario), strict=True)
    )
    media = f", each with {inputs}" if (inputs := scenario.context.structure.inputs) else ""
    kernels = ", or less where hub kernels load" if hub_kernels else ""
    yield f"placed for {_describe_job(scenario)}{media}; expected peak {peaks}{kernels}."
    if overrides.recompute is None and scenario.request.overrides.recompute == "all":
        yield "that fits only with gradient checkpointing" + (
            ", so turn it on." if scenario.returns_logits else ", which is now on."
        )
    if not partition.fits(scenario):
        yield f"this may run out of memory: {_shortfall(partition, scenario)}."
    elif len(partition.gpus) > 1 or scenario.bits:
        for other in partition.scenarios[1:]:
            if other.request.job.method == scenario.request.job.method and not partition.fits(other):
                yield f"if the script {_difference(other)}, it may run out of memory: {_shortfall(partition, other)}."
    if len(partition.gpus) > 1:
        if even and (ratio := unevenness(partition, scenario)) > EVEN:
            yield f"the fullest GPU is {ratio:.2f} times as full as the emptiest: {_why_uneven(partition, scenario)}."
        if alone and (gain := gain_of_a_launch(partition, scenario)) >= _WORTH_A_LAUNCH:
            script = Path(sys.argv[0]).name if sys.argv[0].endswith(".py") else "SCRIPT"
            yield (
                f"one GPU works at a time, though each could hold the whole model: `loadmaster launch {script}` "
                f"would be about {gain:.1f} times as fast."
            )


def strategy(name: str, partition: Partition, gpu_0: int | None, applied: bool) -> str:
    """Say how a `device_map` such as "auto" was followed."""
    used = [gpu.index for gpu in partition.gpus]
    if name not in UNEVEN_STRATEGIES:
        done = "the training peaks are balanced, not the weights" if used[1:] else f"it is all on GPU {used[0]}"
    elif not applied:
        done = "the job has no room to spare in that order, so the training peaks are balanced"
    elif name == "sequential":
        done = f"filled GPU {', then '.join(map(str, used))}, leaving room to train"
    elif gpu_0 not in used:
        done = f"GPU {gpu_0 or 0} is left empty"
    else:
        done = f"the job does not fit without GPU {gpu_0}, which holds as little as it can"
    return f"device_map={name!r}: {done}."


def refusal(partition: Partition) -> str:
    scenario = partition.scenarios[0]
    return (
        f"{scenario.request.source.name} will not fit for {_describe_job(scenario)}: "
        f"at best, {_shortfall(partition, scenario)}. "
        "No weights were downloaded."
    )


def advice(changes: Sequence[str]) -> str:
    other = "`loadmaster plan MODEL --stock` also weighs sharding and offload."
    return (
        f"any one of these would fit: {'; '.join(changes)}. {other}" if changes else f"no one change is enough. {other}"
    )


def sharded_refusal(scenario: Scenario, peak_bytes: float, ranks: int) -> tuple[str, str]:
    gpu = scenario.request.machine.devices[0]
    return (
        f"{scenario.request.source.name} will not fit for {_describe_job(scenario)}: "
        f"even sharded over {ranks} and offloaded, "
        f"it needs {size(peak_bytes)} on {gpu}, which has {size(gpu.free_bytes)} free. No weights were downloaded.",
        "use a smaller micro_batch or max_length, or recompute='all'; `loadmaster plan MODEL --stock` says what fits.",
    )


def _describe_job(scenario: Scenario) -> str:
    bits, job, sized = scenario.bits, scenario.request.job, scenario.request.overrides
    method = "a full fine-tune" if job.method == "full" else f"LoRA of rank {job.lora_rank}"
    weights = f"{bits}-bit" if bits else scenario.script.weights
    recomputing = "" if sized.recompute in {"none", 0} else " with gradient checkpointing"
    return f"{method} on {weights} weights, {sized.micro_batch} × {job.max_length:,} tokens a micro-batch{recomputing}"


def _shortfall(partition: Partition, scenario: Scenario) -> str:
    place = int(partition.fills(scenario).argmax())
    gpu = partition.gpus[place]
    return f"{gpu} needs about {size(partition.needs(scenario)[place])} and has {size(gpu.free_bytes)} free"


def _difference(scenario: Scenario) -> str:
    if scenario.script.upcast:
        return "calls prepare_model_for_kbit_training"
    return "uses autocast" if scenario.script.autocast else "uses no autocast"


def _why_uneven(partition: Partition, scenario: Scenario) -> str:
    place = int(partition.fills(scenario).argmax())
    holding, chain, structure = partition.holdings(scenario)[place], scenario.chain, scenario.context.structure
    units, head = holding.units or (), len(structure.names) - 1
    evenest = best_partition([scenario], partition.gpus, keep_order=True)
    if partition.fills(scenario).max() > evenest.fills(scenario).max():
        said = "upcast=False" if scenario.may_upcast else "the job's method and precision"
        return f"it leaves room for what the script may do and has not said; stating {said} would even it out"
    if len(units) > (chain.pinned if place == 0 else 1):
        return "blocks are whole, and no other cut makes it emptier"
    if head not in units:
        return f"it holds only {structure.names[units[0]]}, which cannot be divided"
    piece = "the head, its logits and the embedding that is tied to it" if place == 0 else "the head and its logits"
    relief = "" if scenario.script.chunked_loss or scenario.returns_logits else "; chunked_loss=True would shrink them"
    return f"it holds only {piece}, which cannot be divided{relief}"
