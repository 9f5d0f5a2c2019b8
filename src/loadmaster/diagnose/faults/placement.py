"""Faults in where a script puts its model."""

import re
from collections.abc import Iterator
from typing import Any

from loadmaster.diagnose.context import LaunchContext
from loadmaster.diagnose.fault import WARNING, Evidence, Fault, Problem, Symptom, severity_if
from loadmaster.diagnose.logs.excerpt import Excerpt
from loadmaster.diagnose.scripts.library import FIRST_GPU
from loadmaster.diagnose.scripts.values import UNKNOWN, Rank, dtype_of

AUTOMATIC = ("auto", "balanced", "balanced_low_0", "sequential")
_SHARDED = r"(?i)fsdp|fully_shard|deepspeed|zero"
_QUANTIZED = r"(?i)bitsandbytes|bnb|[48].?bit|int8|qlora|quant"


def is_fixed_gpu(value: Any) -> bool:
    """Say whether a device is the same GPU on every rank."""
    return type(value) is int or (isinstance(value, str) and re.fullmatch(r"cuda:\d+", value) is not None)


def _targets(device_map: Any) -> list[Any]:
    return list(device_map.values()) if isinstance(device_map, dict) else [device_map]


def _spelled(device_map: Any) -> str:
    plain = all(isinstance(each, str) or type(each) is int for each in _targets(device_map))
    return f"device_map={device_map!r}" if plain and len(repr(device_map)) < 60 else "A device_map"


def _under_launcher(context: LaunchContext) -> Iterator[Problem]:
    if not context.shares_gpus or context.shards_weights:
        return
    ranks = f"{context.processes} processes" if (context.processes or 1) > 1 else "processes"
    for each in context.device_maps:
        targets, place = _targets(each.value), context.place(each.call)
        if each.value in AUTOMATIC:
            effect = "spreads its own copy of the model over all the GPUs, which accelerate refuses to train"
        elif any(map(is_fixed_gpu, targets)) or FIRST_GPU in targets:
            effect = "loads the model onto the same GPU, and not onto its own"
        else:
            continue
        certain = each.certain and (each.value in AUTOMATIC or any(map(is_fixed_gpu, targets)))
        yield Problem(
            f"With {_spelled(each.value)} ({each.origin}), each of the {ranks} {effect}.",
            severity=severity_if(certain),
            place=place,
        )
        return


def _split_under_ddp(excerpt: Excerpt) -> Problem | None:
    """Report a mismatch under DDP that passed through accelerate's hooks, which a device_map leaves on a model."""
    devices = list(dict.fromkeys(re.findall(r"cuda:\d+", excerpt.message[:400])))
    if len(devices) < 2 or not re.search(r"(?s)parallel[/\\]distributed\.py.*accelerate[/\\]hooks\.py", excerpt.trace):
        return None
    return Problem(
        f"A rank's copy of the model lies on {devices[0]} and {devices[1]} through its device_map, but DDP needs all "
        "of it on the rank's own GPU."
    )


MAP_UNDER_LAUNCHER = Fault(
    code="map-under-launcher",
    summary=(
        "An automatic or fixed-GPU `device_map` in a multi-process run; a quantized model on another GPU than "
        "its rank's."
    ),
    fix="give each rank its own GPU, with device_map={'': PartialState().local_process_index}. To split one model "
    "over the GPUs, start it with plain `python`.",
    check=_under_launcher,
    symptoms=(
        Symptom(
            r"model that has been loaded with `device_map='auto'` in any",
            "The model was split over the GPUs with a device_map, but the run has several processes, each of which "
            "needs a whole copy on its own GPU.",
        ),
        Symptom(
            r"model that has been loaded in 8-bit (?:or 4-bit )?precision on multiple\s+devices",
            "The quantized model was split over several GPUs, but each process of a distributed run needs a whole "
            "copy on its own.",
        ),
        Symptom(
            r"model that has been loaded in 8-bit (?:or 4-bit )?precision on a\s+different",
            "The quantized model was loaded on another GPU than the one that its process trains on, and cannot be "
            "moved.",
        ),
        Symptom(
            "DistributedDataParallel device_ids and output_device arguments only work with single-device",
            "DDP was given a model that is not wholly on its rank's GPU.",
            within=r"module parameters \{[^}]*cuda",
        ),
        Symptom("Expected all tensors to be on the same device", _split_under_ddp),
        Symptom(
            "Your model contains `DTensor` parameters, which is incompatible with DDP",
            "Under a launcher, device_map='auto' split the model's tensors over the ranks, which DDP cannot train.",
        ),
    ),
    causes=("device-mismatch", "crowded-first-gpu", "out-of-memory"),
)


def _is_quantized(context: LaunchContext, bits: int) -> bool:
    flags = (f"load_in_{bits}bit", f"use_{bits}bit_quantization")
    return any(each.value is True for each in context.given(*flags)) or context.value("quantization_bit") == bits


def _under_sharding(context: LaunchContext) -> Iterator[Problem]:
    if not (sharding := context.shards_weights):
        return
    for each in context.device_maps:
        targets = _targets(each.value)
        if not isinstance(each.value, str | int | dict):
            continue
        wrong = sharding.value == "ZeRO-3" or each.value in AUTOMATIC or any(map(is_fixed_gpu, targets))
        whole = any(isinstance(target, Rank) or target == "cuda" for target in targets) and not _is_quantized(
            context, 4
        )
        if wrong or whole:
            effect = "which places the weights itself" if wrong else "so each rank first holds the whole model"
            yield Problem(
                f"{_spelled(each.value)} ({each.origin}) is used with {sharding.value} ({sharding.origin}), {effect}.",
                severity=severity_if(wrong and each.certain),
                place=context.place(each.call),
            )
            return


MAP_UNDER_SHARDING = Fault(
    code="map-under-sharding",
    summary="A `device_map` together with ZeRO-3 or FSDP.",
    fix="remove device_map from from_pretrained; ZeRO-3 and FSDP place the weights themselves.",
    check=_under_sharding,
    symptoms=(
        Symptom(
            "DeepSpeed Zero-3 is not compatible with",
            "The model was loaded with a device_map (or, in old versions, low_cpu_mem_usage) under ZeRO-3, which "
            "places the weights itself.",
        ),
        Symptom(
            "FSDP only supports single device modules but got params on",
            "FSDP was given a model that a device_map had split over several GPUs.",
        ),
        Symptom(
            "Inconsistent compute device and `device_id` on rank",
            "FSDP was given a model that a device_map had put on another GPU than its rank's.",
        ),
        Symptom(
            "FSDP does not support modules with different device types",
            "FSDP was given a model that a device_map had partly offloaded.",
        ),
        Symptom(
            r"model that has been loaded with `device_map='auto'` in any",
            "The model was split with a device_map, in a run that shards it with FSDP or ZeRO-3.",
            within=r"(?i)fsdp|zero-?3",
        ),
    ),
    causes=("map-under-launcher", "device-mismatch"),
)


def _quantized(context: LaunchContext) -> Iterator[Problem]:
    sharding = context.shards_weights
    if sharding is None:
        return
    under = f"{sharding.value} ({sharding.origin})"
    if _is_quantized(context, 8):
        (*_, asked) = context.given("load_in_8bit", "use_8bit_quantization", "quantization_bit")
        yield Problem(
            f"The model is loaded in 8 bits ({asked.origin}), but {under} cannot shard integer weights.",
            "load it in 4 bits with bnb_4bit_quant_storage set to the model's dtype, or use DDP or ZeRO-2.",
            severity_if(asked.certain),
            place=context.place(asked.call),
        )
    elif _is_quantized(context, 4) and context.value("quantization_bit") is None:
        (*_, asked) = context.given("load_in_4bit", "use_4bit_quantization")
        stored = context.value("bnb_4bit_quant_storage", "bnb_4bit_quant_storage_dtype")
        storage = "uint8" if stored is None and not (asked.call and asked.call.open_ended) else dtype_of(stored)
        loads = [
            each
            for each in context.given("dtype", "torch_dtype")
            if not each.call or each.call.last.endswith(("from_pretrained", "Config"))
        ]
        dtype = dtype_of(loads[-1].value if loads else UNKNOWN)
        if storage in {"uint8", "int8"} or (storage and dtype and storage != dtype):
            model = f"the rest of the model is {dtype}" if dtype else "the rest of the model is floating point"
            yield Problem(
                f"The 4-bit weights ({asked.origin}) are stored as {storage} while {model}, and {under} shards only "
                "weights of one floating type.",
                f"set bnb_4bit_quant_storage=torch.{dtype or 'bfloat16'}, and load the model with the same dtype.",
                # accelerate leaves integer weights out of FSDP2's shards, and a script's own default may be right.
                WARNING if sharding.value == "FSDP2" or not asked.call else severity_if(asked.certain),
                place=context.place(asked.call),
            )


def _mixed_dtypes(excerpt: Excerpt) -> Problem | None:
    found = excerpt.found
    if "int" not in found["one"] + found["other"] and not re.search(_QUANTIZED, excerpt.around):
        return None
    return Problem(
        f"FSDP found {found['one']} and {found['other']} weights in one unit: the quantized weights' storage type "
        "is not that of the rest."
    )


_INTEGERS = "FSDP was given integer weights: 8-bit ones, or 4-bit ones in their default uint8 storage."

QUANTIZED_SHARDING = Fault(
    code="quantized-sharding",
    summary="8-bit weights, or 4-bit ones with the wrong storage type, under FSDP or ZeRO-3.",
    fix=(
        "load in 4 bits, with bnb_4bit_quant_storage and the model's dtype both torch.bfloat16. For 8 bits use DDP "
        "or ZeRO-2."
    ),
    check=_quantized,
    symptoms=(
        Symptom("Cannot flatten integer dtype tensors", _INTEGERS),
        Symptom("Integer parameters are unsupported", _INTEGERS),
        Symptom(r"requires uniform dtype but got (?P<one>torch\.\w+) and (?P<other>torch\.\w+)", _mixed_dtypes),
        Symptom(r"tensors with uniform dtype but got (?P<one>torch\.\w+) and (?P<other>torch\.\w+)", _mixed_dtypes),
        Symptom("FSDP expects uniform original parameter dtype", _INTEGERS, within="int8"),
        Symptom(
            r"ensors of floating point (?:and complex )?dtype can require gradients",
            _INTEGERS,
            within="(?i)fsdp|fully_shard",
        ),
        Symptom(
            "output tensor must have the same type as input tensor",
            "ZeRO-3 gathered weights of different types together, as it does when 4-bit storage is not the model's "
            "dtype.",
            within=_SHARDED,
        ),
        Symptom(
            r"non-floating frozen Params4bit",
            "The 4-bit weights are stored as integers, so accelerate left them out of FSDP2's shards, and every "
            "rank holds them all.",
            evidence=Evidence.NOTICE,
        ),
    ),
)
