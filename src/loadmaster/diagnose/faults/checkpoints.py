"""Faults of what was saved."""

import re

from loadmaster.diagnose.fault import Evidence, Fault, Problem, Symptom
from loadmaster.diagnose.logs.excerpt import Excerpt

_ADAPTER = r"(?i)lora|adapter|peft"
_RESUMING = (
    r"(?i)resume|load_checkpoint|_load_from_checkpoint|_load_optimizer|load_state\b|load_fsdp|load_zero|_restore_from"
)
_UNGATHERED = "The adapter was saved from ZeRO-3 or FSDP shards that were not gathered"
_STRIP = (
    "save from accelerator.unwrap_model(model, keep_torch_compile=False); for this file, remove the prefix "
    "from its keys."
)


def _shard_saved(excerpt: Excerpt) -> Problem | None:
    name, saved, wanted = (excerpt.found[key] for key in ("name", "saved", "wanted"))
    if "," in saved or "," not in wanted or not re.search(r"lora|adapter|modules_to_save|base_model", name):
        return None
    return Problem(f"{_UNGATHERED}: {name} has the shape [{saved}] in the file, and [{wanted}] in the model.")


def _unmatched_keys(excerpt: Excerpt) -> Problem | None:
    prefix = re.search(
        r"_orig_mod\.|_fsdp_wrapped_module\.|_checkpoint_wrapped_module\.|\bmodule\.|(?:base_model\.model\.){2}",
        excerpt.message,
    )
    if not re.search("lora_|adapter keys", excerpt.message) or not (
        prefix or re.search("adapter (keys|weights)", excerpt.line)
    ):
        return None
    cause = (
        f"carry a wrapper's prefix, `{prefix[0]}`"
        if prefix
        else "do not match the model's, as when it was saved from inside a wrapper or ungathered"
    )
    return Problem(
        f"The adapter's weights were not loaded, so it does nothing: the keys in its file {cause}.",
        _STRIP if prefix else "",
    )


EMPTY_ADAPTER = Fault(
    code="empty-adapter",
    summary="An adapter was saved ungathered, or with a wrapper's prefix in its keys.",
    fix="call trainer.save_model() on every rank, with stage3_gather_16bit_weights_on_model_save or "
    "FULL_STATE_DICT, and save the unwrapped model. zero_to_fp32.py can recover the weights from a DeepSpeed "
    "checkpoint.",
    symptoms=(
        Symptom(
            r"size mismatch for (?P<name>[\w.]{1,200}): copying a param with shape torch\.Size\(\[(?P<saved>[\d, "
            r"]*)\]\) from\s+"
            r"checkpoint, the shape in current model is torch\.Size\(\[(?P<wanted>[\d, ]*)\]",
            _shard_saved,
        ),
        Symptom(
            r"LoRA tensor\(s\) have invalid shape",
            f"{_UNGATHERED}, so its tensors are flat or empty.",
            evidence=Evidence.PRINTED,
        ),
        Symptom("InvalidHeaderDeserialization", "The adapter's file holds no tensors.", within=_ADAPTER),
        Symptom("missing adapter keys", _unmatched_keys, evidence=Evidence.PRINTED),
        Symptom(
            "Loading adapter weights from",
            _unmatched_keys,
            evidence=Evidence.PRINTED,
            within="(unexpected|missing) keys",
        ),
        Symptom(r"Unexpected key\(s\) in state_dict", _unmatched_keys),
    ),
)


def _other_size(excerpt: Excerpt) -> Problem | None:
    """Report shards of unequal length on resume. They differ by the ratio of the two numbers of ranks."""
    small, large = sorted(int(excerpt.found[key]) for key in ("saved", "wanted"))
    if (
        not small
        or not re.search(_RESUMING, excerpt.trace)
        or not re.search(r"(?i)fsdp|zero|deepspeed|shard", excerpt.trace)
    ):
        return None
    return Problem(
        f"A shard of the checkpoint and its place in this run have {large:,} and {small:,} elements, so it was "
        "saved on another number of GPUs."
    )


_MORE_RANKS = "This run has more ranks than the one that saved the checkpoint"

RESUME_WORLD_SIZE = Fault(
    code="resume-world-size",
    summary="A sharded checkpoint is resumed on another number of GPUs.",
    fix="resume on as many GPUs as saved it; or convert it first, with DeepSpeed's ds_to_universal.py or "
    "`accelerate merge-weights`.",
    symptoms=(
        Symptom(
            r"used a DP world size of (?P<saved>\d+) but the current world size is (?P<now>\d+)",
            "The ZeRO checkpoint was saved on {saved} GPUs, and this run has {now}.",
        ),
        Symptom(
            "checkpoint load requires the same DP world size",
            "The ZeRO checkpoint was saved on another number of GPUs.",
        ),
        Symptom(
            "AssertionError",
            f"{_MORE_RANKS}, so DeepSpeed found no shard for one of them.",
            within=r"len\(self\.ckpt_list\) > 0",
        ),
        Symptom(
            r"No such file or directory: '[^']{0,400}?(?P<file>(?:bf16_)?zero_pp_rank_[1-9]\w+\.pt"
            r"|rng_state_[1-9]\d*\.pth|\w+_rank_?[1-9]\d*\.(?:bin|pt)|\w*world_size_\d+_rank_\d+\.pt)'",
            f"{_MORE_RANKS}, or another number: there is no {{file}}.",
        ),
        Symptom(
            r"Loading a checkpoint for MP=(?P<saved>\d+) but world size is (?P<now>\d+)",
            "The checkpoint was saved in {saved} shards, and this run has {now} ranks.",
        ),
        Symptom("The following zero checkpoints paths are missing", f"{_MORE_RANKS}, so some have no shard."),
        Symptom(
            r"world size at save time was (?P<saved>\d+), but at load time was (?P<now>\d+)",
            "The sharded checkpoint was saved on {saved} ranks, and this run has {now}.",
        ),
        Symptom(
            r"The size of tensor a \((?P<wanted>\d+)\) must match the size of tensor b \((?P<saved>\d+)\)", _other_size
        ),
        Symptom(
            r"Size mismatch between saved torch\.Size\(\[(?P<saved>\d+)\]\) and current: torch\.Size\(\["
            r"(?P<wanted>\d+)\]",
            _other_size,
        ),
        Symptom(
            r"size mismatch for [\w.]*flat_param\w*: copying a param with shape torch\.Size\(\[(?P<saved>\d+)\]",
            "This rank's FSDP shard is not as long as the saved one, of {saved} elements, so the number of GPUs has "
            "changed.",
        ),
        Symptom(
            r"exceeds dimension size \((?P<saved>\d+)\)",
            "The saved shard, of {saved} elements, is too short for this rank, so the number of GPUs has changed.",
            within=r"(?s)load_checkpoint.*zero",
        ),
        Symptom(
            r"Missing key in checkpoint state_dict: \S*dp_rank_(?P<rank>\d+)",
            f"{_MORE_RANKS}: it has no state for rank {{rank}}.",
        ),
        Symptom(
            r"Didn't find an RNG file for process (?P<rank>\d+)",
            f"{_MORE_RANKS}: it has no random state for rank {{rank}}.",
            evidence=Evidence.NOTICE,
        ),
    ),
)
