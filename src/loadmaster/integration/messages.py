"""What `load` says about its decision."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from loadmaster.integration.arguments import UNEVEN_STRATEGIES
from loadmaster.planner.partition import EVEN, Arrangement, Habit, arrange, unevenness
from loadmaster.config.devices import size
from loadmaster.planner.cost import ddp
from loadmaster.planner.cost import split
from loadmaster.config.plan import Pins

_WORTH_A_LAUNCH = 1.2  # Times as fast.


def report(arrangement: Arrangement, pins: Pins, alone: bool, even: bool) -> Iterator[str]:
    habit = arrangement.habits[0]
    peaks = ", ".join(
        f"{size(peak)} on GPU {card.index}"
        for card, peak in zip(arrangement.cards, arrangement.peaks(habit), strict=True)
    )
    media = f", each with {inputs}" if (inputs := habit.setting.structure.inputs) else ""
    kernels = ", or less where hub kernels load" if habit.wishes.hub_kernels else ""
    yield f"placed for {_pass(habit)}{media}; expected peak {peaks}{kernels}."
    if pins.recompute is None and habit.size.recompute == "all":
        yield "that fits only with gradient checkpointing" + (
            ", so turn it on." if habit.returns_logits else ", which is now on."
        )
    if not arrangement.fits(habit):
        yield f"this may run out of memory: {_shortfall(arrangement, habit)}."
    elif len(arrangement.cards) > 1 or habit.wishes.bits:
        for other in arrangement.habits[1:]:
            if other.job.method == habit.job.method and not arrangement.fits(other):
                yield f"if the script {_difference(other)}, it may run out of memory: {_shortfall(arrangement, other)}."
    if len(arrangement.cards) > 1:
        if even and (ratio := unevenness(arrangement, habit)) > EVEN:
            yield f"the fullest card is {ratio:.2f} times as full as the emptiest: {_why_uneven(arrangement, habit)}."
        if alone and (gain := _gain_of_a_launch(arrangement, habit)) >= _WORTH_A_LAUNCH:
            script = Path(sys.argv[0]).name if sys.argv[0].endswith(".py") else "SCRIPT"
            yield (
                f"one GPU works at a time, though each could hold the whole model: `loadmaster launch {script}` "
                f"would be about {gain:.1f} times as fast."
            )


def strategy(name: str, arrangement: Arrangement, gpu_0: int | None, applied: bool) -> str:
    """Say how a `device_map` such as "auto" was followed."""
    used = [card.index for card in arrangement.cards]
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


def refusal(arrangement: Arrangement) -> str:
    habit = arrangement.habits[0]
    return (
        f"{habit.wishes.source.name} will not fit for {_pass(habit)}: at best, {_shortfall(arrangement, habit)}. "
        "No weights were downloaded."
    )


def advice(changes: Sequence[str]) -> str:
    other = "`loadmaster plan MODEL --stock` also weighs sharding and offload."
    return (
        f"any one of these would fit: {'; '.join(changes)}. {other}" if changes else f"no one change is enough. {other}"
    )


def sharded_refusal(habit: Habit, peak_bytes: float, ranks: int) -> tuple[str, str]:
    card = habit.machine.devices[0]
    return (
        f"{habit.wishes.source.name} will not fit for {_pass(habit)}: even sharded over {ranks} and offloaded, "
        f"it needs {size(peak_bytes)} on {card}, which has {size(card.free_bytes)} free. No weights were downloaded.",
        "use a smaller micro_batch or max_length, or recompute='all'; `loadmaster plan MODEL --stock` says what fits.",
    )


def _pass(habit: Habit) -> str:
    bits, job, sized = habit.wishes.bits, habit.job, habit.size
    method = "a full fine-tune" if job.method == "full" else f"LoRA of rank {job.lora_rank}"
    weights = f"{bits}-bit" if bits else habit.script.weights
    recomputing = "" if sized.recompute in {"none", 0} else " with recomputation"
    return f"{method} on {weights} weights, {sized.micro_batch} × {sized.length:,} tokens a pass{recomputing}"


def _shortfall(arrangement: Arrangement, habit: Habit) -> str:
    place = int(arrangement.fills(habit).argmax())
    card = arrangement.cards[place]
    return f"{card} needs about {size(arrangement.needs(habit)[place])} and has {size(card.free_bytes)} free"


def _difference(habit: Habit) -> str:
    if habit.script.upcast:
        return "calls prepare_model_for_kbit_training"
    return "uses autocast" if habit.script.autocast else "uses no autocast"


def _why_uneven(arrangement: Arrangement, habit: Habit) -> str:
    place = int(arrangement.fills(habit).argmax())
    holding, chain, structure = arrangement.holdings(habit)[place], habit.chain, habit.setting.structure
    units, head = holding.units or (), len(structure.names) - 1
    if arrangement.fills(habit).max() > arrange([habit], arrangement.cards, keep_order=True).fills(habit).max():
        said = "upcast=False" if habit.wishes.bits and habit.wishes.upcast is None else "the job's method and precision"
        return f"it leaves room for what the script may do and has not said; stating {said} would even it out"
    if len(units) > (chain.pinned if place == 0 else 1):
        return "blocks are whole, and no other cut makes it emptier"
    if head not in units:
        return f"it holds only {structure.names[units[0]]}, which cannot be divided"
    piece = "the head, its logits and the embedding that is tied to it" if place == 0 else "the head and its logits"
    relief = "" if habit.script.chunked_loss or habit.returns_logits else "; chunked_loss=True would shrink them"
    return f"it holds only {piece}, which cannot be divided{relief}"


def _gain_of_a_launch(arrangement: Arrangement, habit: Habit) -> float:
    """In examples a second, with the same micro-batch on every card."""
    choice = replace(habit.choice, devices=arrangement.cards)
    replicas = ddp.estimate(habit.setting, replace(choice, layout="ddp"))
    if not replicas.fits:
        return 0.0
    chain = split.estimate_cuts(habit.setting, choice, habit.chain, arrangement.bounds)
    gain = replicas.load.passes.sum() / replicas.seconds / (chain.load.passes.sum() / chain.seconds)
    return min(float(gain), len(arrangement.cards))
