"""From a loaded model to its tuned objective, and the batching that suits it."""

from typing import Any

import torch

from loadmaster.data.feed import Batching
from loadmaster.models.blocks import find_blocks
from loadmaster.models.precision import PRECISIONS
from loadmaster.plans import Plan
from loadmaster.step.compat import longest_exact_row
from loadmaster.step.linear import blas_is_slow_here, fuse_lora, use_onednn
from loadmaster.step.objective import Objective
from loadmaster.step.probe import choose_route
from loadmaster.step.recompute import recompute_blocks

# A pass reads every weight and launches every operation, which takes about as long as this many tokens.
_PASS_TOKENS = {"cpu": 48, "cuda": 512}


def tune(model: Any, plan: Plan, pad_id: int, device: torch.device) -> tuple[Objective, Batching]:
    precision = PRECISIONS[plan.precision]
    if device.type == "cpu" and precision.compute == torch.float32 and blas_is_slow_here():
        use_onednn(model)
    fuse_lora(model)
    route = choose_route(model, pad_id, precision, device)
    recompute_blocks(model, plan.recompute)
    embedding = model.get_input_embeddings().weight
    block_weights = sum(each.numel() for block in find_blocks(model) for each in block.parameters())
    row_limit = longest_exact_row(model.config) if route.packed else None
    batching = Batching(
        packed=route.packed,
        encoder_decoder=model.config.is_encoder_decoder,
        pad_id=pad_id,
        most_tokens=min(plan.micro_batch_tokens, row_limit or plan.micro_batch_tokens),
        most_examples=plan.micro_batch,
        pass_tokens=_PASS_TOKENS[device.type],
        label_cost=embedding.numel() / max(block_weights, 1),
        # A block costs about 24 × width² operations a token, and attention 4 × width for each token seen.
        attention_span=6 * embedding.shape[-1],
    )
    return Objective(model, route, precision, device), batching
