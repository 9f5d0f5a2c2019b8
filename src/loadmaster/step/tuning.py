"""From a loaded model to its tuned objective, and the batching that suits it."""

from dataclasses import replace
from typing import Any

import torch

from loadmaster.data.collation import MicroBatch
from loadmaster.data.feed import Batching
from loadmaster.models.blocks import find_blocks
from loadmaster.models.precision import PRECISIONS, Precision
from loadmaster.plans import Plan
from loadmaster.step.attention import attend_per_document
from loadmaster.step.compat import longest_exact_row
from loadmaster.step.linear import blas_is_slow_here, fuse_lora, use_onednn
from loadmaster.step.objective import Objective, Route
from loadmaster.step.probe import choose_route
from loadmaster.step.recompute import recompute_blocks

# A pass reads every weight and launches every operation, which takes about as long as this many tokens.
_PASS_TOKENS = {"cpu": 48, "cuda": 512}


def tune(
    model: Any, plan: Plan, pad_id: int, device: torch.device, media: MicroBatch | None = None, route: Route | None = None
) -> tuple[Objective, Batching]:
    """A rank that holds only part of the model cannot try routes on it, and gives the `route`."""
    precision = PRECISIONS[plan.precision]
    speed_up(model, precision, device.type)
    if route is None:
        route = choose_route(model, pad_id, precision, device, media)
    elif route.packed:
        attend_per_document(model.config)
    recompute_blocks(model, plan.recompute)
    batching = batching_of(model, find_blocks(model), route.packed, device.type)
    batching = replace(batching, pad_id=pad_id, most_tokens=plan.micro_batch_tokens, most_examples=plan.micro_batch)
    return Objective(model, route, precision, device), batching


def speed_up(model: Any, precision: Precision, device_kind: str) -> None:
    if device_kind == "cpu" and precision.compute == torch.float32 and blas_is_slow_here():
        use_onednn(model)
    fuse_lora(model)


def batching_of(model: Any, blocks: list[torch.nn.Module], packed: bool, device_kind: str) -> Batching:
    """For micro-batches of one example; the plan says how large they may be."""
    embedding = model.get_input_embeddings().weight
    block_weights = sum(each.numel() for block in blocks for each in block.parameters())
    return Batching(
        packed=packed,
        encoder_decoder=model.config.is_encoder_decoder,
        pad_id=0,
        most_tokens=1,
        longest_row=longest_exact_row(model.config),
        pass_tokens=_PASS_TOKENS[device_kind],
        label_cost=embedding.numel() / max(block_weights, 1),
        # A block costs about 24 × width² operations a token, and attention 4 × width for each token seen.
        attention_span=6 * embedding.shape[-1],
    )
