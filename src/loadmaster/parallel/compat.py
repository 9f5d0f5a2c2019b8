"""Every private torch and transformers name that this package relies on. tests/parallel runs through each."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only


@contextlib.contextmanager
def after_each_weight(take: Callable[[Any, str], None]) -> Iterator[None]:
    """Make `from_pretrained` read one weight at a time, and call `take(model, name)` before it reads the next."""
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
    """Say whether a weight is tied. Loading compares those at its end, to see if the checkpoint really ties them."""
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
            if each.all_gather_outputs:  # Empty until its first gather.
                look(each.sharded_param, each.unsharded_param)
        reduce(*arguments)

    group.post_backward = look_and_reduce


def laid_out_like(sharded: Any, part: Tensor) -> Tensor:
    """Wrap `part` as a DTensor like `sharded`. `DTensor.from_local` would copy an offloaded part to the GPU."""
    return type(sharded)(part, sharded._spec, requires_grad=False)


@contextlib.contextmanager
def handed_back(tensor: Any) -> Iterator[None]:
    """Wait until gloo's thread lets go of the tensor, which it holds a moment longer than the collective lasts.

    If it were the last to let go, the memory would be freed late, and unseen by this thread's meter.
    """

    def holders() -> int:
        return tensor._use_count() + torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)

    before = holders()
    yield
    patience = time.monotonic() + 1
    while tensor.is_cpu and holders() > before and time.monotonic() < patience:
        os.sched_yield()


def stage_base() -> Any:
    """Build the stage class that torch's schedules drive. Its public one wants one shape for all micro-batches."""
    from torch.distributed.pipelining.stage import _PipelineStageBase

    class Base(_PipelineStageBase):
        def _nothing_to_prepare(self, *arguments: Any, **options: Any) -> Any:
            return None

        _prepare_forward_infra = _prepare_backward_infra = _create_grad_recv_info = _nothing_to_prepare

        def _get_init_p2p_neighbors_ops(self) -> list[Any]:
            """Skip the warm-up: the communicator exists already, and each new schedule would wait for the GPU."""
            return []

    return Base
