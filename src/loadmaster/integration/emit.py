"""The files that make a stock script run as planned."""

import json
import os
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import yaml

from loadmaster.config.devices import Device
from loadmaster.config.errors import InputError
from loadmaster.config.ownership import refuse_to_replace, unchanged_files, write_record, write_whole
from loadmaster.config.plan import Plan
from loadmaster.hardware.visibility import is_mig
from loadmaster.planner.cost import deepspeed

_LAUNCHER = "launch.sh"
_RECORD = ".loadmaster-emitted.json"
_ALWAYS = (_LAUNCHER, "accelerate.yaml", "settings.json")
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "bf16-mixed": "bfloat16", "fp16-mixed": "float16"}
_TRAINER_OPTIMIZERS = {
    "adamw": "adamw_torch_fused",
    "adamw-foreach": "adamw_torch",
    "adamw-8bit": "adamw_8bit",
    "paged-adamw": "paged_adamw_32bit",
    "adafactor": "adafactor",
}


def check_folder(folder: Path, on_deepspeed: bool) -> None:
    """Refuse, before anything is planned, a folder that holds the user's own files under the names to come."""
    _refuse_collisions(folder, [*_ALWAYS, "deepspeed.json"] if on_deepspeed else _ALWAYS)


def _refuse_collisions(folder: Path, names: Iterable[str]) -> None:
    own = unchanged_files(folder / _RECORD)
    there = (folder / name for name in names if os.path.lexists(folder / name))
    refuse_to_replace("--emit", folder, (path for path in there if path not in own))


def write_configs(plan: Plan, folder: Path) -> list[Path]:
    """Write the files, in place of those of an earlier plan. One that the user wrote or edited is never touched."""
    if plan.parallel.sharded and not _on_deepspeed(plan) and not plan.devices[0].is_gpu:
        raise InputError(
            f"the plan is {plan.layout}, but accelerate runs FSDP only on GPUs.", "add --engine deepspeed."
        )
    if isinstance(plan.recompute, int):
        raise InputError(
            f"--recompute {plan.recompute}: gradient checkpointing is all or nothing.", "give none or all."
        )
    folder = folder.absolute()
    files = {
        _LAUNCHER: _launcher(plan),
        "accelerate.yaml": yaml.safe_dump(_accelerate(plan, folder), sort_keys=False),
        "settings.json": _json(_settings(plan)),
    }
    if _on_deepspeed(plan):
        files["deepspeed.json"] = _json(_deepspeed(plan))
    if plan.device_map:
        on_cpu = not plan.devices[0].is_gpu
        files["device_map.json"] = _json({name: "cpu" if on_cpu else place for name, place in plan.device_map.items()})
    _refuse_collisions(folder, files)
    folder.mkdir(parents=True, exist_ok=True)
    for path in unchanged_files(folder / _RECORD):
        path.unlink()
    written = {}
    for name, text in files.items():
        write_whole(folder / name, text)
        written[name] = folder / name
        write_record(folder / _RECORD, written)
    (folder / _LAUNCHER).chmod(0o755)
    return list(written.values())


def _json(value: Any) -> str:
    return json.dumps(value, indent=2) + "\n"


def _on_deepspeed(plan: Plan) -> bool:
    return plan.parallel.sharded and plan.loop.engine == "deepspeed"


def _nodes(plan: Plan) -> int:
    return len({device.node for device in plan.devices})


def _autocast(plan: Plan) -> str:
    """Choose accelerate's mixed precision. It keeps fp32 shards whenever that is on, so pure bf16 goes without it."""
    mixed = plan.precision.endswith("-mixed") or (plan.precision == "bf16" and _on_deepspeed(plan))
    return plan.precision[:4] if mixed else "no"


def _launcher(plan: Plan) -> str:
    first_node = [device for device in plan.devices if device.node == plan.devices[0].node]
    lines = [
        "#!/usr/bin/env bash",
        "# Written by loadmaster plan. Usage: launch.sh SCRIPT [ARGS...]",
        "set -euo pipefail",
    ]
    if first_node[0].is_gpu:
        lines += _gpu_selection(first_node)
    elif not _on_deepspeed(plan):
        lines += ["export ACCELERATE_USE_CPU=true"]
    rendezvous = ' --machine_rank "$NODE_RANK" --main_process_ip "$MASTER_ADDR"' if _nodes(plan) > 1 else ""
    port = ' --main_process_port "${MASTER_PORT:-29500}"' if plan.processes > 1 else ""
    lines += [f'exec accelerate launch --config_file "$(dirname "$0")/accelerate.yaml"{rendezvous}{port} "$@"']
    return "\n".join(lines) + "\n"


def _gpu_selection(node: Sequence[Device]) -> list[str]:
    """Write the shell lines that choose the GPUs among those that the scheduler or the user made visible.

    They run on every node and in later allocations, so a GPU goes by its number, and not by its UUID.
    """
    if node[0].uuid is None:  # A described machine's numbers are places in the visible list.
        needed = max(device.index for device in node) + 1
        planned = ",".join(map(str, range(needed)))
        choosing = ['chosen="' + ",".join(f"${{gpus[{device.index}]}}" for device in node) + '"']
    else:
        needed = len(node)
        # A MIG instance has no number of its own.
        planned = ",".join(str(each.uuid if is_mig(each) else each.index) for each in node)
        choosing = [
            "chosen=$planned",
            "for gpu in ${planned//,/ }; do  # If a planned GPU is not visible, take the first that are.",
            f'  [[ ",$visible," == *",$gpu,"* ]] || chosen=$(IFS=,; echo "${{gpus[*]:0:{needed}}}")',
            "done",
        ]
    return [
        "export CUDA_DEVICE_ORDER=PCI_BUS_ID",
        f"planned={shlex.quote(planned)}",
        "visible=${CUDA_VISIBLE_DEVICES:-$planned}",
        'IFS=, read -ra gpus <<< "$visible"',
        f"if (( ${{#gpus[@]}} < {needed} )); then",
        f'  echo "error: the plan needs {needed} GPUs on each node, but CUDA_VISIBLE_DEVICES=$visible." >&2',
        f'  echo "fix: make {needed} visible, or run loadmaster plan again for these." >&2',
        "  exit 1",
        "fi",
        *choosing,
        "export CUDA_VISIBLE_DEVICES=$chosen",
    ]


def _accelerate(plan: Plan, folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_GPU" if plan.processes > 1 else "NO",  # On CPUs too, it starts gloo ranks.
        "num_machines": _nodes(plan),
        "num_processes": plan.processes,
    }
    if _on_deepspeed(plan):
        engine = {
            "deepspeed_config_file": str(folder / "deepspeed.json"),
            "zero3_init_flag": plan.parallel.reshard_after_forward,
            "deepspeed_multinode_launcher": "standard",
        }
        return config | {"distributed_type": "DEEPSPEED", "deepspeed_config": engine}
    config["mixed_precision"] = _autocast(plan)
    if not plan.parallel.sharded:
        return config
    engine = {
        "fsdp_version": 2,
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "fsdp_transformer_layer_cls_to_wrap": ",".join(plan.block_classes),
        "fsdp_reshard_after_forward": plan.parallel.reshard_after_forward,
        "fsdp_offload_params": plan.offload,
        "fsdp_cpu_ram_efficient_loading": True,
        "fsdp_state_dict_type": "FULL_STATE_DICT",  # With any other, Trainer.save_model writes nothing.
    }
    return config | {"distributed_type": "FSDP", "fsdp_config": engine}


def _deepspeed(plan: Plan) -> dict[str, Any]:
    zero: dict[str, Any] = {
        "stage": plan.parallel.zero_stage,
        "overlap_comm": True,
        "contiguous_gradients": True,
        "reduce_bucket_size": deepspeed.BUCKET,
    }
    if plan.parallel.reshard_after_forward:
        zero |= {
            "stage3_max_live_parameters": deepspeed.MAX_LIVE,
            "sub_group_size": deepspeed.SUB_GROUP,
            "stage3_gather_16bit_weights_on_model_save": True,
        }
    if plan.offload:
        moved = ["offload_optimizer", "offload_param"] if plan.parallel.reshard_after_forward else ["offload_optimizer"]
        zero |= {name: {"device": "cpu", "pin_memory": True} for name in moved}
    return {
        "train_micro_batch_size_per_gpu": plan.micro_batch,
        "gradient_accumulation_steps": plan.passes,
        "gradient_clipping": plan.job["max_grad_norm"],
        "bf16": {"enabled": _autocast(plan) == "bf16"},
        "fp16": {"enabled": _autocast(plan) == "fp16"},
        "communication_data_type": plan.loop.reduce_dtype or plan.precision[:4],
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero,
    }


def _settings(plan: Plan) -> dict[str, Any]:
    """List the keyword arguments that the script itself must pass."""
    job, dtype = plan.job, _DTYPES[plan.precision]
    masters = job["method"] == "full" and plan.precision.endswith("-mixed") and not _on_deepspeed(plan)
    loading: dict[str, Any] = {"dtype": "float32" if masters else dtype}
    if attention := plan.loop.attention:
        loading["attn_implementation"] = "flash_attention_2" if attention == "flash" else attention.replace("-", "_")
    settings = {
        "from_pretrained": loading,
        "TrainingArguments": {
            "per_device_train_batch_size": plan.micro_batch,
            "per_device_eval_batch_size": plan.micro_batch,
            "gradient_accumulation_steps": plan.passes,
            "gradient_checkpointing": plan.recompute != "none",
            "bf16": _autocast(plan) == "bf16",
            "fp16": _autocast(plan) == "fp16",
            "optim": _TRAINER_OPTIMIZERS[job["optimizer"]],
            "max_grad_norm": job["max_grad_norm"],
            **({"tf32": True} if plan.loop.tf32 else {}),
        },
    }
    settings["tokenizer"] = {"truncation": True, "max_length": job["max_length"]}
    if job["method"] != "full" and not job["adapter"]:
        shape = {"r": job["lora_rank"], "lora_alpha": job["lora_alpha"], "lora_dropout": job["lora_dropout"]}
        settings["LoraConfig"] = shape | {"target_modules": job["lora_targets"] or "all-linear"}
    if job["method"] == "qlora":
        settings["BitsAndBytesConfig"] = {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
            "bnb_4bit_compute_dtype": dtype,
            "bnb_4bit_quant_storage": dtype if plan.parallel.sharded else "uint8",
        }
    return settings
