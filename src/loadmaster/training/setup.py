"""Building a rank's engine as its plan says. A worker verifies the plan, and decides nothing anew."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from loadmaster.config.errors import Log
from loadmaster.config.precision import PRECISIONS
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.data.batching.collation import MicroBatch
from loadmaster.kernels.attention import avoid_cudnn_attention
from loadmaster.kernels.checks import Checks, KernelTarget
from loadmaster.kernels.compat import compiler_is_off
from loadmaster.kernels.compiling import start_compiling
from loadmaster.kernels.packed_attention import attend_per_document
from loadmaster.kernels.registry import (
    CHUNKED_LOSS,
    COMPILE,
    PACKING,
    apply_checkpointing,
    apply_kernels,
    packed_kernel,
)
from loadmaster.launch.failures import PlanMismatchError
from loadmaster.models.blocks import find_blocks
from loadmaster.models.builder import ModelSpec
from loadmaster.models.tiny import TinyModelError, isolated
from loadmaster.parallel.engine import Engine
from loadmaster.parallel.mesh import RankContext
from loadmaster.tasks import find_task, model_spec
from loadmaster.tasks.objective import Objective
from loadmaster.tasks.probe import check_route, require_causal, require_causal_in_parts


def build_engine(source: ModelSource, context: RankContext, pad_id: int, log: Log) -> Engine:
    """Load, optimize and parallelize the model. Raises `PlanMismatchError` if an optimization is not exact here."""
    plan, precision, names = context.plan, context.precision, context.plan.optimizations or ()
    spec, engine = model_spec(source, context.job, precision, bool(context.media)), Engine(context)
    model = engine.load(spec, log)
    context, blocks = replace(context, device=engine.device), find_blocks(model)
    probed = optimize(model, spec, context, plan.parallel.holds_whole_model)
    start_compiling(Checks(context.device, log) if COMPILE in names and not compiler_is_off() else None)
    apply_checkpointing(blocks, plan.recompute)
    objective = Objective(model, find_task(context.job), names, precision, context.device)
    limits = {"max_tokens": plan.micro_batch_tokens, "max_examples": plan.micro_batch}
    engine.apply(objective, objective.batching(blocks, pad_id=pad_id, **limits))
    if not probed:
        require_causal_in_parts(model, precision, context.media, lambda batch: engine.score([batch]))
    return engine


def optimize(model: Any, spec: ModelSpec, context: RankContext, whole: bool) -> bool:
    """Verify and apply the plan's optimizations. Returns whether the model was shown not to read its labels.

    Unless the rank holds the `whole` model, a tiny copy stands in for it, since only the architecture matters.
    """
    names, checks = context.plan.optimizations or (), Checks(context.device)
    target = KernelTarget(find_blocks(model), context.precision, _capability(context.device))
    if target.is_gpu:
        avoid_cudnn_attention()
    apply_kernels(model, names, target, checks)
    kernel = packed_kernel(model, names, target, checks)
    if whole:
        require_causal(model, context.precision, context.device, context.media)
        check_route(model, names, context.precision, checks, context.media, kernel)
    probed = whole or _probe_tiny_model(spec, names, checks, context.media)
    if failures := checks.failures:
        reasons = "; ".join(f"{name}, since {reason}" for name, reason in failures.items())
        raise PlanMismatchError(f"{context.plan.devices[context.rank]} cannot use {reasons}.", "plan again.", *failures)
    if PACKING in names:
        attend_per_document(model.config, kernel)
    return probed


def _probe_tiny_model(spec: ModelSpec, names: Collection[str], checks: Checks, media: MicroBatch | None) -> bool:
    with isolated():
        try:
            model = spec.tiny(checks.device)
        except TinyModelError as error:
            checks.outcomes |= dict.fromkeys({PACKING, CHUNKED_LOSS} & set(names), error.problem)
            return False
        if media:  # Its vocabulary is smaller.
            media = replace(media, inputs=media.inputs | {"labels": media.inputs["labels"].clamp(max=9)})
        require_causal(model, PRECISIONS["fp32"], checks.device, media)
        check_route(model, names, PRECISIONS["fp32"], checks, media)
    return True


def _capability(device: torch.device) -> float | None:
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return major + minor / 10
