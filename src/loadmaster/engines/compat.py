"""Every private torch and transformers name that this package relies on. tests/engines runs through each."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["after_each_weight", "before_reduction", "is_tied", "laid_out_like", "tree_leaves", "tree_map_only"]


@contextlib.contextmanager
def after_each_weight(take: Callable[[Any, str], None]) -> Iterator[None]:
    """`from_pretrained` reads one weight at a time, and calls `take(model, name)` before it reads the next."""
    from transformers import core_model_loading, modeling_utils

    stock = core_model_loading.set_param_for_module

    def set_weight(model: Any, name: str, *others: Any, **options: Any) -> None:
        stock(model, name, *others, **options)
        take(model, name)

    with (
        mock.patch.object(core_model_loading, "set_param_for_module", set_weight),
        mock.patch.object(modeling_utils, "caching_allocator_warmup"),  # It would claim room for the whole model.
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # Its threads would read all weights ahead.
    ):
        yield


def is_tied(model: Any, name: str) -> bool:
    """Loading compares such weights at its end, to see whether the checkpoint really ties them."""
    ties = model.all_tied_weights_keys
    return name in ties or name in ties.values()


def before_reduction(module: Any, look: Callable[[nn.Parameter, nn.Parameter], None]) -> None:
    """Call `look(shard, gathered)` for each weight of a sharded module, just before FSDP2 reduces their gradients."""
    group = module._get_fsdp_state()._fsdp_param_group
    if group is None:
        return
    reduce = group.post_backward

    def look_and_reduce(*arguments: Any) -> None:
        for each in group.fsdp_params:
            if hasattr(each, "_unsharded_param"):  # Absent until its first gather.
                look(each.sharded_param, each._unsharded_param)
        reduce(*arguments)

    group.post_backward = look_and_reduce


def laid_out_like(sharded: Any, part: Tensor) -> Tensor:
    """`DTensor.from_local` would copy an offloaded part to the GPU."""
    return type(sharded)(part, sharded._spec, requires_grad=False)


def stage_base() -> Any:
    """What torch's schedules drive. Its public subclass wants one shape for all micro-batches."""
    from torch.distributed.pipelining.stage import _PipelineStageBase

    class Base(_PipelineStageBase):
        def _nothing_to_prepare(self, *arguments: Any, **options: Any) -> Any:
            return None

        _prepare_forward_infra = _prepare_backward_infra = _create_grad_recv_info = _nothing_to_prepare

    return Base
