"""Naming the phases of a run, and noticing what libraries do to a model without saying."""

from typing import Any

import peft
import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from loadmaster.config.errors import Finding
from loadmaster.diagnose.faults.other import MODEL_MOVED
from loadmaster.diagnose.faults.ranks import ACCIDENTAL_DATA_PARALLEL
from loadmaster.rehearsal.cuda.functions import located
from loadmaster.rehearsal.cuda.gpus import VirtualGpus
from loadmaster.rehearsal.frames import called_by_user, current_stack, place
from loadmaster.rehearsal.patching import Patches

_PHASES = (
    (transformers.Trainer, "evaluation_loop", "evaluation"),
    (transformers.GenerationMixin, "generate", "evaluation"),
    (transformers.Trainer, "_save_checkpoint", "save"),
    (transformers.PreTrainedModel, "save_pretrained", "save"),
    (peft.PeftModel, "save_pretrained", "save"),
    (transformers.Trainer, "_load_from_checkpoint", "resume"),
    (transformers.Trainer, "_load_optimizer_and_scheduler", "resume"),
    (transformers.Trainer, "_load_best_model", "resume"),
)


def name_phases(patches: Patches, gpus: VirtualGpus) -> None:
    def enter(phase: str) -> None:
        if not gpus.phase_is_fixed:
            gpus.phase = phase

    def before_a_module(module: nn.Module, _: Any) -> None:
        if torch.is_grad_enabled():
            enter("forward")
        elif not module.training:
            enter("evaluation")

    def within(phase: str) -> Any:
        def call(real: Any, *args: Any, **options: Any) -> Any:
            with gpus.during(phase):
                return real(*args, **options)

        return call

    patches.enter_context(register_module_forward_pre_hook(before_a_module))
    patches.enter_context(register_optimizer_step_pre_hook(lambda *_: enter("optimizer")))
    patches.enter_context(register_optimizer_step_post_hook(lambda *_: enter("forward")))
    for owner, name, phase in _PHASES:
        patches.wrap(owner, name, within(phase))


def watch_models(patches: Patches, findings: list[Finding]) -> None:
    def homes(module: nn.Module) -> set[int]:
        return {located(parameter) for parameter in module.parameters()}

    def to(real: Any, module: nn.Module, *args: Any, **options: Any) -> Any:
        if not isinstance(module, transformers.PreTrainedModel | peft.PeftModel):
            return real(module, *args, **options)
        before, result, after = homes(module), real(module, *args, **options), homes(module)
        by_library = not called_by_user(through=("transformers.modeling_utils", "accelerate.big_modeling"))
        if before != after and min(before | after) >= 0 and by_library:
            findings.append(
                MODEL_MOVED.finding(
                    severity="warning",
                    message=f"The model was loaded on {_names(before)}, and was moved to {_names(after)} unasked.",
                    **_place_of(module),
                )
            )
        return result

    def data_parallel(real: Any, wrapper: Any, module: nn.Module, *args: Any, **options: Any) -> None:
        real(wrapper, module, *args, **options)
        if len(wrapper.device_ids) > 1 and not called_by_user():
            count = len(wrapper.device_ids)
            findings.append(
                ACCIDENTAL_DATA_PARALLEL.finding(
                    severity="warning",
                    message=f"One process sees {count} GPUs, so Trainer wrapped the model in DataParallel: it copies "
                    f"the model each step, gathers logits on the first GPU, and multiplies the batch by {count}.",
                    fix=f"start it with `torchrun --nproc-per-node {count}`, or make one GPU visible.",
                    **_place_of(module),
                )
            )

    patches.wrap(nn.Module, "to", to)
    patches.wrap(nn.DataParallel, "__init__", data_parallel)


def _place_of(model: nn.Module) -> dict[str, Any]:
    return place(current_stack()) | {"module": type(model).__name__}


def _names(ordinals: set[int]) -> str:
    return ", ".join(f"cuda:{ordinal}" for ordinal in sorted(ordinals))
