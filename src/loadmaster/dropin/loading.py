"""`load` and `device_map`."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

import torch

from loadmaster.dropin.cards import find_cards
from loadmaster.dropin.deciding import Decision, Question, check_sharded, decide
from loadmaster.dropin.start import read_start
from loadmaster.dropin.wishes import read_wishes
from loadmaster.errors import InputError
from loadmaster.hardware.selection import Hardware
from loadmaster.job import Job
from loadmaster.models.quantization import keep_trainable_format
from loadmaster.placement.adapters import keep_adapters_home
from loadmaster.placement.chunking import use_chunked_loss
from loadmaster.placement.compat import enable_recomputation
from loadmaster.placement.mending import check_placement, settle
from loadmaster.placement.splitting import load_split, split_model
from loadmaster.plans import Pins

_OF_THE_MACHINE = ("devices", "reserve")
_PINS = ("micro_batch", "recompute", "layout")


def say(line: str) -> None:
    print(f"loadmaster: {line}", file=sys.stderr, flush=True)


def choose_map(model: str, job: Job | None, options: dict[str, Any]) -> dict[str, Any] | None:
    options = {name: value for name, value in options.items() if name != "device_map"}
    question = _ask(model, job, False, options, returns_logits=True)
    decision = _decide(question)
    return dict(decision.device_map) if decision else None


def load_model(model: str, job: Job | None, chunked_loss: bool, options: dict[str, Any]) -> Any:
    options = dict(options)
    written = options.pop("device_map", None)
    question = _ask(model, job, chunked_loss, options, returns_logits=False)
    wishes, start, tell = question.wishes, question.start, _teller(question)
    if question.cards.machine.described:
        raise InputError(
            f"devices={options['devices']!r} describes a machine, but a model loads on this one.",
            "name local GPUs, as in devices='0,2', or run the script with `loadmaster rehearse --devices`.",
        )
    auto_class, name = wishes.source.auto_class(media=True), wishes.source.name
    if isinstance(written, int | torch.device) or str(written).startswith(("cpu", "cuda:")):
        written = {"": written}
    # Under a launcher, one map for all ranks is the very fault to be mended.
    by_hand = isinstance(written, Mapping) and start.local_rank is None
    decision = Decision(dict(written)) if by_hand else _decide(question)
    if decision is None:
        loaded = auto_class.from_pretrained(name, **wishes.options)
    elif by_hand:
        loaded = auto_class.from_pretrained(name, device_map=written, **wishes.options)
    else:
        loaded = load_split(auto_class, name, decision.device_map, **wishes.options)
    placed = loaded[0] if wishes.options.get("output_loading_info") else loaded
    if by_hand:
        mend_model(placed)
    if getattr(placed, "is_loaded_in_4bit", False):
        keep_trainable_format(placed)
    if decision:
        settle(placed, as_rank=start.local_rank is not None)
    if decision and decision.recomputes and placed.supports_gradient_checkpointing:
        enable_recomputation(placed)
    if chunked_loss and start.shards_weights:
        tell("the chunked loss needs the whole head after the forward pass, so under sharding it is off.")
    elif chunked_loss:
        use_chunked_loss(placed, say)
    keep_adapters_home(placed)
    return loaded


def mend_model(model: Any) -> Any:
    faults = [finding for finding in check_placement(model) if finding.severity == "error"]
    settle(split_model(model), as_rank=read_start(os.environ, None).local_rank is not None)
    if faults:
        say(f"mended: {faults[0].message}" + f" Also {len(faults) - 1} more." * (len(faults) > 1))
    keep_adapters_home(model)
    return model


def _ask(model: str, job: Job | None, chunked_loss: bool, options: dict[str, Any], returns_logits: bool) -> Question:
    options = dict(options)
    hardware = Hardware(**{name: options.pop(name) for name in _OF_THE_MACHINE if name in options})
    pins = Pins(**{name: options.pop(name) for name in _PINS if name in options})
    if pins.layout == "pipeline" or pins.layout == "ddp" and "LOCAL_RANK" not in os.environ:  # noqa: RUF021
        raise InputError(
            f"layout={pins.layout!r} needs processes that a model cannot start for its script.",
            "leave it out, and start the script with `loadmaster launch`.",
        )
    # from_pretrained would pass these on to the model, which refuses them much later.
    for name in sorted(({field.name for field in fields(Job)} - {"trust_remote_code"}) & options.keys()):
        raise InputError(f"{name} is a field of the job.", f"pass loadmaster.Job({name}=...) after the model.")
    start = read_start(os.environ, pins.layout)
    cards = find_cards(start, hardware, options.pop("max_memory", None))
    if cards.machine.described:
        start = replace(start, local_rank=None, ranks=1)
    elif start.local_rank is not None and (card := cards.machine.devices[0]).kind == "cuda":
        torch.cuda.set_device(cards.ordinals[card.index])  # Whatever says just "cuda" then means this rank's card.
    wishes = read_wishes(model, job, chunked_loss, options, start, cards.machine.devices)
    return Question(wishes=wishes, pins=pins, start=start, cards=cards, returns_logits=returns_logits)


def _decide(question: Question) -> Decision | None:
    """None where an engine places the weights."""
    start, card = question.start, question.cards.machine.devices[0]
    if card.kind == "cpu":
        return None if start.shards_weights else Decision({"": "cpu"})  # type: ignore[dict-item]
    if not start.engine:
        return decide(question, _teller(question))
    check_sharded(question)
    return None if start.shards_weights else Decision({"": question.cards.ordinals[card.index]})


def _teller(question: Question) -> Callable[[str], None]:
    return (lambda _: None) if question.start.local_rank else say
