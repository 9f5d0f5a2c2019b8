"""From a loaded model to its tuned objective, and the batching that suits it."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from loadmaster.config.devices import AMPERE
from loadmaster.config.errors import Log
from loadmaster.config.plan import Plan
from loadmaster.config.precision import PRECISIONS, Precision
from loadmaster.data.batching.collation import MicroBatch
from loadmaster.data.batching.feed import Batching
from loadmaster.kernels.attention import AttentionKernel, attention_kernel, avoid_cudnn_attention, check_attention
from loadmaster.kernels.checkpointing import apply_checkpointing
from loadmaster.kernels.checks import Checks
from loadmaster.kernels.compat import attention_name, compiler_is_off, is_4bit, longest_exact_row
from loadmaster.kernels.compiling import start_compiling
from loadmaster.kernels.dropout import draw_masks_from_bits
from loadmaster.kernels.gated import check_gated, find_gated, fuse_gated
from loadmaster.kernels.lora import check_adapters, find_adapters, fuse_adapters
from loadmaster.kernels.norm import check_norms, find_norms, fuse_norms
from loadmaster.kernels.onednn import blas_is_slow_here, use_onednn
from loadmaster.kernels.packed_attention import attend_per_document
from loadmaster.kernels.rotary import check_rotary, find_rotary, fuse_rotary
from loadmaster.models.blocks import find_blocks
from loadmaster.tasks.objective import Objective, Route
from loadmaster.tasks.probe import choose_route

# A pass reads every weight and launches every operation, which takes about as long as this many tokens.
_PASS_TOKENS = {"cpu": 48, "cuda": 512}
# By the bytes that they no longer move, compiled kernels save about a twentieth; compiling takes up to half a minute.
_MIN_COMPILED_SECONDS = 600
_PLAIN_GROWTH = 3  # Plain blocks keep up to this many times what fused ones do.


def tune(
    model: Any,
    plan: Plan,
    pad_id: int,
    device: torch.device,
    steps: int = 0,
    log: Log | None = None,
    media: MicroBatch | None = None,
    route: Route | None = None,
) -> tuple[Objective, Batching]:
    """`steps` is the length of the whole run, and `log` hears why a shortcut is dropped.

    A rank that holds only part of the model cannot try routes on it, and gives the `route`.
    """
    precision = PRECISIONS[plan.precision]
    checks = Checks(device, log) if log else Checks(device)
    capability = _capability(device)
    kind = "cpu" if capability is None else "cuda"
    speed_up(model, precision, kind, checks)
    kernel = checked_attention(model, precision, capability, checks)
    planned_memory_holds = not checks.dropped
    # Triton supports no older GPU.
    repays = (capability or 0) >= AMPERE and steps * (plan.step_seconds or 0) >= _MIN_COMPILED_SECONDS
    start_compiling(checks if repays and not compiler_is_off() else None)
    if route is None:
        route = choose_route(model, pad_id, precision, device, media, kernel)
    elif route.packed:
        attend_per_document(model.config, kernel)
    recompute = plan.recompute
    if not (planned_memory_holds or recompute == "all" or _has_room_for_plain_path(plan)):
        checks.log("every block is recomputed, since the plan has no room for what the plain path keeps.")
        recompute = "all"
    apply_checkpointing(model, recompute)
    batching = batching_of(model, find_blocks(model), route.packed, device.type)
    batching = replace(batching, pad_id=pad_id, max_tokens=plan.micro_batch_tokens, max_examples=plan.micro_batch)
    return Objective(model, route, precision, device), batching


def speed_up(model: Any, precision: Precision, device_kind: str, checks: Checks | None = None) -> None:
    """Which layers are replaced follows from the model's code alone, so a run with no weights replaces the same.

    With `checks`, each kind is first held against the plain path on their device.
    """
    compute, blocks = precision.compute, find_blocks(model)

    def passes(name: str, check: Callable[[torch.device], None]) -> bool:
        return checks is None or checks.passes(name, functools.partial(check, checks.device))

    onednn = device_kind == "cpu" and compute == torch.float32 and blas_is_slow_here()
    if onednn:
        use_onednn(model)
        draw_masks_from_bits(model)
    adapters = find_adapters(blocks, compute)
    quantized = any(is_4bit(layer.base_layer) for layer in adapters)
    if adapters and passes("fused adapters", functools.partial(check_adapters, quantized, precision, onednn)):
        fuse_adapters(adapters, compute, onednn)
    gated = find_gated(blocks, compute)
    if passes("fused gated activations", functools.partial(check_gated, gated, precision)):
        fuse_gated(gated)
    rotary = find_rotary(blocks)
    if passes("the fused rotary embedding", functools.partial(check_rotary, rotary, compute)):
        fuse_rotary(rotary)
    norms = find_norms(model) if device_kind == "cuda" else []  # The CPU has no fused kernel.
    if norms and passes("fused norms", functools.partial(check_norms, norms, {compute, precision.trainable})):
        fuse_norms(norms)


def _capability(device: torch.device) -> float | None:
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return major + minor / 10


def checked_attention(model: Any, precision: Precision, capability: float | None, checks: Checks) -> AttentionKernel:
    if capability is not None:
        avoid_cudnn_attention()
    kernel = attention_kernel(capability, precision.compute)
    if kernel == "stock" or model.config.is_encoder_decoder or attention_name(model.config) != "sdpa":
        return "stock"
    check = functools.partial(check_attention, kernel, model.config, precision.compute, checks.device)
    return kernel if checks.passes(f"{kernel} attention", check) else "stock"


def _has_room_for_plain_path(plan: Plan) -> bool:
    return all(0 < _PLAIN_GROWTH * each.peak_total_bytes <= each.free_bytes for each in plan.devices)


def batching_of(model: Any, blocks: list[torch.nn.Module], packed: bool, device_kind: str) -> Batching:
    """For micro-batches of one example; the plan says how large they may be."""
    embedding = next(model.get_input_embeddings().parameters())  # With trained rows, `weight` makes a copy.
    block_weights = sum(each.numel() for block in blocks for each in block.parameters())
    return Batching(
        packed=packed,
        encoder_decoder=model.config.is_encoder_decoder,
        pad_id=0,
        max_tokens=1,
        longest_row=longest_exact_row(model.config),
        pass_tokens=_PASS_TOKENS[device_kind],
        label_cost=embedding.numel() / max(block_weights, 1),
        # A block costs about 24 × width² operations a token, and attention 4 × width for each token seen.
        attention_span=6 * embedding.shape[-1],
    )
