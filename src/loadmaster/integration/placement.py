"""From a call's wishes and this process's cards to a device map, or to a refusal that says what would fit."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from loadmaster.integration import messages
from loadmaster.integration.arguments import UNEVEN_STRATEGIES, WrittenMap
from loadmaster.planner.partition import Arrangement, Habit, Size, arrange, hedge
from loadmaster.integration.gpus import Cards
from loadmaster.integration.launcher import Start
from loadmaster.planner.strategies import apply_strategy
from loadmaster.integration.load_options import Wishes
from loadmaster.config.errors import InputError, LoadmasterError, first_line
from loadmaster.planner.cost import fsdp
from loadmaster.planner.cost.cuts import even_cuts, range_sums
from loadmaster.models.blocks import find_stacks
from loadmaster.models.quantization import nf4_config
from loadmaster.models.skeleton import build_weightless
from loadmaster.parallel.device_map.hooks import held_by
from loadmaster.parallel.device_map.dispatch import DeviceMap, describe
from loadmaster.planner.profile.tracer import TraceError
from loadmaster.config.plan import Loop, Pins

_USUAL_PASS_TOKENS = 2048  # Taken for a script that does not say.
_SHORTEST = 64
_MOST_ADVISED_CARDS = 16


@dataclass(frozen=True, kw_only=True)
class Question:
    wishes: Wishes
    pins: Pins
    start: Start
    cards: Cards
    returns_logits: bool
    strategy: str | None  # A `device_map` such as "auto".
    written: WrittenMap | None  # A `device_map` that names devices.


@dataclass(frozen=True)
class Decision:
    device_map: DeviceMap  # To CUDA's ordinals, in the order of the forward pass.
    recomputes: bool = False  # It fits only with recomputation, which the script did not speak of.


def decide(question: Question, tell: Callable[[str], None]) -> Decision:
    wishes = question.wishes
    try:
        arrangement = _best(question)
    except TraceError as error:
        if question.strategy in UNEVEN_STRATEGIES and len(question.cards.machine.devices) > 1:
            raise InputError(
                f"device_map={question.strategy!r} fills GPUs by their training peaks, but {first_line(error)}",
                "leave device_map out, and choose the GPUs with `devices` and `reserve`.",
            ) from None
        tell(f"{wishes.source.name} cannot be run without weights, so it is placed by its weights alone.")
        return Decision(_by_weights(question))
    except InputError:
        if wishes.states_method or wishes.bits:
            raise
        # peft cannot adapt this model in the usual way, and nobody said that it should.
        whole = replace(wishes, job=replace(wishes.job, method="full"), states_method=True)
        return decide(replace(question, wishes=whole), tell)
    likeliest, *others = arrangement.habits
    matter = len(arrangement.cards) > 1 or wishes.bits or not arrangement.fits(likeliest)
    arrangement = replace(arrangement, habits=[likeliest, *filter(Habit.can_be_traced, others if matter else ())])
    real = {card.index: card for card in question.cards.machine.devices}
    arrangement = replace(hedge(arrangement), cards=tuple(real[card.index] for card in arrangement.cards))
    if not any(map(arrangement.could_run, arrangement.habits)) and not _is_overstated(question):
        raise LoadmasterError(messages.refusal(arrangement), messages.advice(list(_advice(question, arrangement))))
    gpu_0 = next((index for index, ordinal in question.cards.ordinals.items() if ordinal == 0), None)
    uneven = None
    if question.strategy in UNEVEN_STRATEGIES:
        uneven = apply_strategy(question.strategy, arrangement, list(real.values()), gpu_0)
        arrangement = uneven or arrangement
    for line in messages.report(arrangement, question.pins, alone=question.start.local_rank is None, even=not uneven):
        tell(line)
    if question.strategy:
        tell(messages.strategy(question.strategy, arrangement, gpu_0, applied=uneven is not None))
    places = {name: question.cards.ordinals[index] for name, index in arrangement.places().items()}
    on_one = {"": next(iter(places.values()))} if len(arrangement.cards) == 1 else None
    return Decision(on_one or places, question.pins.recompute is None and likeliest.size.recompute == "all")


def _is_overstated(question: Question) -> bool:
    """Whether the trace holds so much more than the real model that it is no ground to refuse."""
    wishes = question.wishes
    if getattr(wishes.source.config, "quantization_config", None) and not wishes.bits:
        return True  # FP8 and the like are planned at full width.
    if not wishes.hub_kernels:
        return False
    # Hub kernels fuse the scan of state-space and linear-attention blocks, which have a depthwise convolution.
    # That spares activations only, so the smallest pass must still fit.
    modules = build_weightless(wishes.source, wishes.dtype, media=True).modules()
    if not any(isinstance(module, nn.Conv1d) and module.groups > 1 for module in modules):
        return False
    short = replace(wishes, job=replace(wishes.job, max_length=_SHORTEST))
    least = _best(replace(question, wishes=short, pins=replace(question.pins, micro_batch=1)))
    return least.could_run(least.habits[0])


def check_sharded(question: Question, offload: bool = True) -> None:
    """An engine's settings are not ours to see, so this refuses only what would not fit at their most frugal."""
    with contextlib.suppress(TraceError):
        *_, size = _sizes(question)
        habit, card = _habits(question, size)[0], question.cards.machine.devices[0]
        cards = tuple(replace(card, index=index) for index in range(question.start.ranks))
        machine = replace(habit.machine, devices=cards, host_bytes=None)
        setting = replace(habit.setting, machine=machine, loop=Loop(stock=True, engine=question.start.engine or "fsdp"))
        sized = {"tokens": habit.choice.tokens, "recompute": habit.choice.recompute}
        choices = (replace(choice, **sized) for choice in fsdp.choices("zero3", setting, cards))  # type: ignore[arg-type]
        least = min(
            fsdp.estimate(setting, choice).holdings[0].timeline.peak_bytes
            for choice in choices
            if offload or not choice.offload
        )
        if least > card.free_bytes:
            raise LoadmasterError(*messages.sharded_refusal(habit, least, len(cards)))


def _sizes(question: Question) -> Iterator[Size]:
    """What the script said. Where it said nothing, the usual and then ever less."""
    source, job, pins = question.wishes.source, question.wishes.job, question.pins
    length = job.max_length or source.default_max_length
    length = min(length, source.position_limit or length)
    micro_batch = pins.micro_batch or min(job.batch_size, max(1, _USUAL_PASS_TOKENS // length))
    size = Size(length=length, micro_batch=micro_batch, recompute="none" if pins.recompute is None else pins.recompute)
    yield size
    if pins.recompute is None:
        yield (size := replace(size, recompute="all"))
    if pins.micro_batch is None and size.micro_batch > 1:
        yield (size := replace(size, micro_batch=1))
    while job.max_length is None and size.length // 4 >= _SHORTEST:
        yield (size := replace(size, length=size.length // 4))


def _habits(question: Question, size: Size) -> list[Habit]:
    ranks = question.start.ranks
    return [
        Habit(
            wishes=question.wishes,
            job=replace(job, batch_size=-(-job.batch_size // ranks)),
            script=script,
            size=size,
            machine=question.cards.machine,
            replicated=question.start.local_rank is not None,
            returns_logits=question.returns_logits,
        )
        for job, script in question.wishes.habits()
    ]


def _best(question: Question) -> Arrangement:
    """The first that fits, or else the most modest. A rank takes a group only if it must."""
    real, common = question.cards.machine.devices, question.cards.common_bytes
    cards = [replace(card, free_bytes=common or card.free_bytes) for card in real]
    is_rank = question.start.local_rank is not None
    groups = [cards[:1], cards] if is_rank and len(cards) > 1 and question.pins.layout != "split" else [cards]
    for size in _sizes(question):
        habits = _habits(question, size)
        for group in groups:
            if (arrangement := arrange(habits, group, keep_order=is_rank)).fits(habits[0]):
                return arrangement
    return arrangement


def _advice(question: Question, refused: Arrangement) -> Iterator[str]:
    """The smallest changes that would fit, each tried by itself."""
    wishes, pins, size = question.wishes, question.pins, refused.habits[0].size

    def fits(changed: Question) -> bool:
        best = _best(changed)
        return best.fits(best.habits[0])

    def wishing(**changes: object) -> Question:
        return replace(question, wishes=replace(wishes, **changes))  # type: ignore[arg-type]

    if size.recompute != "all" and fits(replace(question, pins=replace(pins, recompute="all"))):
        yield "recompute='all', with gradient checkpointing in the script"
    if size.micro_batch > 1 and fits(replace(question, pins=replace(pins, micro_batch=1))):
        yield "micro_batch=1, with more accumulation"
    if not (wishes.chunked_loss or question.returns_logits) and fits(wishing(chunked_loss=True)):
        yield "chunked_loss=True"
    adapted = replace(wishes.job, method="lora").with_defaults(lora_rank=16, lora_alpha=32.0, lora_dropout=0.0)
    if wishes.job.method == "full" and fits(wishing(job=adapted)):
        yield "method='lora'"
    elif wishes.bits != 4:
        half = wishes.autocast or wishes.dtype
        config = type(wishes.source.config).from_dict(wishes.source.config.to_dict())
        config.quantization_config = nf4_config(half).to_dict()
        if fits(wishing(job=adapted, dtype=half, source=replace(wishes.source, config=config))):
            yield "method='qlora'"
    powers = [1 << power for power in range(size.length.bit_length()) if _SHORTEST <= 1 << power < size.length]
    fitting = list(itertools.takewhile(lambda each: fits(wishing(job=replace(wishes.job, max_length=each))), powers))
    if fitting:
        yield f"max_length={fitting[-1]}"
    if question.start.ranks > 1:
        with contextlib.suppress(LoadmasterError):
            check_sharded(question, offload=False)
            yield "FSDP or ZeRO-3, with layout='zero3' here if the script sets that up later"
    card = max(refused.cards, key=lambda card: card.capacity_bytes)
    for count in range(len(refused.cards), _MOST_ADVISED_CARDS + 1):
        cards = [replace(card, index=index, free_bytes=card.capacity_bytes) for index in range(count)]
        if arrange(refused.habits, cards, keep_order=True).fits(refused.habits[0]):
            each = "" if question.start.local_rank is None else " for each process"
            yield f"{count} × {card.name} with nothing else on them{each}"
            return


def _by_weights(question: Question) -> dict[str, int]:
    """Blocks in proportion to each card's room, and all else on the first."""
    cards = question.cards.machine.devices[: 1 if question.start.local_rank is not None else None]
    model = build_weightless(question.wishes.source, question.wishes.dtype, media=True)
    blocks = {f"{name}.{at}": block for name, stack in find_stacks(model).items() for at, block in enumerate(stack)}
    ordinals = [question.cards.ordinals[card.index] for card in cards[: len(blocks) + 1]]
    if len(ordinals) == 1:
        return {"": ordinals[0]}
    sizes = [sum(tensor.nbytes for tensor in held_by(module)) for module in (model, *blocks.values())]
    sums = range_sums(np.array([max(sizes[0] - sum(sizes[1:]), 0), *sizes[1:]], dtype=np.float64))
    bounds = even_cuts([sums / max(card.free_bytes, 1) for card in cards[: len(ordinals)]])
    assert bounds is not None
    places = dict(zip(blocks, np.repeat(ordinals, np.diff(bounds)).tolist()[1:], strict=True))
    return {name: places.get(name, ordinals[0]) for name in describe(model, apart=blocks)}
