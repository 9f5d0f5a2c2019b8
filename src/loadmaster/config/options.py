"""Dataclass fields that are also flags and config keys.

A field's converter takes the text a user typed or the Python value, so the command line, a config file
and the API share one check and one message.
"""

import codecs
import dataclasses
import difflib
import math
import os
from collections.abc import Callable, Collection
from typing import Any

from loadmaster.config.errors import InputError, excerpt

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Kind:
    """What an option accepts. `convert` raises ValueError, TypeError or LookupError on anything else."""

    metavar: str
    expected: str
    convert: Callable[[Any], Any]


def option(default: Any, kind: Kind, summary: str) -> Any:
    return dataclasses.field(default=default, metadata={"kind": kind, "summary": summary})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def convert(name: str, value: Any, kind: Kind) -> Any:
    try:
        return kind.convert(value)
    except (ValueError, TypeError, LookupError, OverflowError):
        raise InputError(f"{flag(name)} cannot be {excerpt(value)}.", f"give {kind.expected}.") from None


def convert_fields(options: Any) -> None:
    """Replace each field of a frozen dataclass with its checked value. None means the default."""
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        value = field.default if value is None else convert(field.name, value, field.metadata["kind"])
        object.__setattr__(options, field.name, value)


def sort_into(options: dict[str, Any], *groups: Any) -> list[Any]:
    """Build each dataclass from the options that are its fields."""
    names = [{field.name for field in dataclasses.fields(group)} for group in groups]
    known = sorted(set().union(*names))
    for name in options.keys() - set(known):
        raise InputError(
            f"there is no option {name!r}.{suggest_option(name, known)}",
            f"use one of {', '.join(known)}, or a field of the Job.",
        )
    return [
        group(**{name: options[name] for name in own & options.keys()})
        for group, own in zip(groups, names, strict=True)
    ]


def whole(minimum: int, maximum: int = 10**9) -> Kind:
    def parse(value: Any) -> int:
        number = float(value)
        if isinstance(value, bool) or not number.is_integer() or not minimum <= number <= maximum:
            raise ValueError(value)
        return int(number)

    return Kind("N", f"a whole number from {minimum} to {maximum:,}", parse)


def real(expected: str, accepts: Callable[[float], bool]) -> Kind:
    def parse(value: Any) -> float:
        number = float(value)
        if isinstance(value, bool) or not math.isfinite(number) or not accepts(number):
            raise ValueError(value)
        return number

    return Kind("X", expected, parse)


def choice(*names: str) -> Kind:
    def parse(value: Any) -> str:
        return names[names.index(str(value).strip().lower().replace("_", "-"))]

    return Kind("|".join(names), f"one of {', '.join(names)}", parse)


def several(kind: Kind) -> Kind:
    def parse(value: Any) -> tuple[Any, ...]:
        items = [item.strip() for item in str(value).split(",")] if isinstance(value, str | int) else value
        return tuple(kind.convert(item) for item in items if item != "")

    return Kind("A,B", f"{kind.expected}, or several with commas between them", parse)


def either(first: Kind, second: Kind) -> Kind:
    def parse(value: Any) -> Any:
        try:
            return first.convert(value)
        except ValueError:
            return second.convert(value)

    return Kind(f"{first.metavar}|{second.metavar}", f"{first.expected}, or {second.expected}", parse)


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(value)
    return value


def _name(value: Any) -> str:
    if not _text(value)[0].isalpha():
        raise ValueError(value)
    return value


def _delimiter(value: Any) -> str:
    character = {"tab": "\t", "\\t": "\t"}.get(_text(value).lower(), value)
    if len(character) != 1 or character in '"\r\n':
        raise ValueError(value)
    return character


_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

TEXT = Kind("TEXT", "some text", _text)
WORD = Kind("TEXT", "some text", lambda value: _text(str(value) if isinstance(value, int) else value))
NAME = Kind("NAME", "a name", _name)
PATH = Kind("PATH", "a path", lambda value: _text(os.path.expanduser(value)))  # noqa: PTH111 (hub ids too)
SWITCH = Kind("", "true or false", lambda value: _TRUTHS[str(value).lower()])
_REDUCE_DTYPES = {"fp32": "fp32", "float32": "fp32", "bf16": "bf16", "bfloat16": "bf16"}
REDUCE_DTYPE = Kind("fp32|bf16", "fp32 or bf16", lambda value: _REDUCE_DTYPES[str(value).lower()])
DELIMITER = Kind("CHAR", "one character, or the word tab", _delimiter)
ENCODING = Kind(
    "NAME", "an encoding such as utf-16 or cp1252", lambda value: "a".encode(value) and codecs.lookup(value).name
)
POSITIVE = real("a number above 0", lambda number: number > 0)
NOT_NEGATIVE = real("a number that is 0 or more", lambda number: number >= 0)
PROBABILITY = real("a number that is 0 or more and below 1", lambda number: 0 <= number < 1)
SHARE_OR_COUNT = real(
    "a share below 1 or a whole count", lambda number: number >= 0 and (number < 1 or number.is_integer())
)


# What transformers' Trainer, TRL and peft call our options. Our value for their "true" may follow our name.
_OTHER_NAMES = {
    "lr": "learning_rate",
    "epochs": "num_train_epochs num_epochs",
    "steps": "max_steps",
    "out": "output_dir",
    "overwrite": "overwrite_output_dir",
    "warmup": "warmup_steps warmup_ratio",
    "schedule": "lr_scheduler_type lr_scheduler",
    "optimizer": "optim",
    "save_every": "save_steps save_strategy",
    "keep_best": "load_best_model_at_end",
    "eval_split": "do_eval val_set_size",
    "max_length": "max_seq_length max_seq_len cutoff_len block_size",
    "lora_rank": "lora_r r",
    "lora_targets": "lora_target_modules target_modules",
    "revision": "model_revision",
    "micro_batch": "per_device_train_batch_size per_device_eval_batch_size micro_batch_size",
    "batch_size": "gradient_accumulation_steps global_batch_size",
    "recompute all": "gradient_checkpointing activation_checkpointing",
    "precision bf16-mixed": "bf16",
    "precision fp16-mixed": "fp16",
    "precision": "dtype torch_dtype mixed_precision",
    "method qlora": "load_in_4bit",
    "method lora": "use_peft",
    "layout zero3": "fsdp deepspeed",
    "devices": "num_processes nproc_per_node gpus num_gpus",
}
# Theirs that we have no option for, by what happens in its place.
_NOT_NEEDED = {
    "The model is the first argument, and the data the second.": "model model_name_or_path data dataset dataset_name",
    "The same command resumes by itself.": "resume resume_from_checkpoint",
    "The plan chooses that by itself.": "packing attn_implementation torch_compile use_liger_kernel",
    "Every step is logged.": "logging_steps logging_strategy",
    "Held-out data is scored before training and after each epoch.": "eval_steps eval_strategy evaluation_strategy",
}


def suggest_option(name: str, known: Collection[str], spell: Callable[[str], str] = repr) -> str:
    """Return ` Did you mean ...?` with our name for a misspelt option or another trainer's, or else nothing."""
    others = {
        other: ours for ours, names in _OTHER_NAMES.items() for other in names.split() if ours.split()[0] in known
    }
    for instead, names in _NOT_NEEDED.items():
        if name in names.split() and "lr" in known:
            return f" {instead}"
    nearest = difflib.get_close_matches(name, [*known, *others], n=1, cutoff=0.75)
    if not nearest:
        return ""
    ours, _, value = others.get(nearest[0], nearest[0]).partition(" ")
    note = f" Its value {value} turns that on." if value else ""
    note += " It counts the examples of a whole step, over all devices." * (ours == "batch_size")
    return f" Did you mean {spell(ours)}?{note}"
