"""The dispatch mode, below autograd: each operator's inputs must share a device, and its outputs are counted there."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from loadmaster.rehearsal.cuda import compat
from loadmaster.rehearsal.cuda.gpus import HOST, UNPLACED, VirtualGpus, device_name, ordinal_of
from loadmaster.rehearsal.frames import caller, current_stack, place
from loadmaster.tracing.compat import Operator, TorchDispatchMode, functions_disabled, schema, sums_in_place
from loadmaster.tracing.ledger import Account, new_storages, tensors_in
from loadmaster.tracing.operators import scratch_rule
from loadmaster.tracing.shape_only import ABOUT_SHAPES, UnsupportedError, is_small

_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
_POINT_TO_POINT = {"send", "recv_"}
# They ask a group which devices it takes, and gloo's answer differs from NCCL's.
_ADAPTIVE = ("torch.", "accelerate.", "transformers.", "deepspeed.")
_CAT = torch.ops.aten.cat.default
_READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _OpKind(NamedTuple):
    rule: str  # How its device follows from its inputs.
    takes_device: bool
    may_resize: bool
    reads_values: bool  # The host needs them to go on.


@functools.cache
def _kind(operator: Operator) -> _OpKind:
    name, arguments = operator.overloadpacket.__name__, schema(operator).arguments
    rules = {
        "composite": compat.is_composite(operator),
        "view": operator.is_view or name in ABOUT_SHAPES or name == "set_",
        "collective": operator.namespace == "c10d",
        "copy": name in {"copy_", "_foreach_copy_"},
        "each": name.startswith(("_foreach_", "_fused_")),
        "index": name in _INDEXING,
    }
    return _OpKind(
        next((rule for rule, applies in rules.items() if applies), "common"),
        takes_device=any(each.name == "device" and each.kwarg_only for each in arguments),
        may_resize=name.startswith("resize") or any(each.is_out for each in arguments),
        reads_values=not _READING.isdisjoint(operator.tags),
    )


class VirtualDispatchMode(TorchDispatchMode):
    def __init__(self, gpus: VirtualGpus) -> None:
        super().__init__()
        self._gpus = gpus
        self._summing: Account | None = None  # The account that has a sum of gradients to settle.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and the guard costs time on every operator.

    def __torch_dispatch__(self, operator: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(hasattr(each, "__tensor_flatten__") for each in types):
            return NotImplemented  # The wrapper unwraps itself, and its inner operators come back here.
        kwargs, kind = kwargs or {}, _kind(operator)
        with functions_disabled():
            if self._summing:
                self._summing.settle()
                self._summing = None
            if kind.rule == "view" or compat.is_faking():
                return operator(*args, **kwargs)
            if kind.rule == "composite":  # These arrive whole only in inference mode.
                with self:
                    return operator.decompose(*args, **kwargs)
            inputs = tensors_in([*args, *kwargs.values()] if kwargs else args)
            device = getattr(kwargs.get("device"), "type", None)
            if all(each.is_cpu and each.layout == torch.strided for each in inputs) and device != "meta":
                ordinals = self._ordinals(operator, kind, args, inputs)
            elif device == "cpu":  # A real tensor in the likeness of a meta one.
                ordinals = [HOST if self._gpus.thread.wanted is None else self._gpus.thread.wanted]
            else:
                return operator(*args, **kwargs)
            if self._gpus.waits is not None and _waits(operator, kind, args, kwargs, inputs):
                self._gpus.wait()
            result = self._run(operator, kind, args, kwargs, inputs)
            self._count(operator, kind, args, inputs, tensors_in([result]), ordinals)
            return result

    def _run(self, operator: Operator, kind: _OpKind, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        if kind.rule == "collective":
            self._check_nccl(operator, args, list(map(ordinal_of, inputs)))
            if self._gpus.shape_only and not all(map(is_small, inputs)):
                return _without_data(operator, args, kwargs)
            result = operator(*args, **kwargs)
            # gloo ends this one with a copy on the thread that waits, which would seem to come from the host.
            return _finished(result, args) if "reduce_scatter" in operator.name() else result
        try:
            return self._gpus.execute(operator, args, kwargs)
        except (UnsupportedError, NotImplementedError):
            if any(ordinal_of(each) >= 0 for each in inputs) or self._gpus.shape_only:
                self._gpus.unsupported.append((str(operator), place(current_stack())))
            raise

    def _check_nccl(self, operator: Operator, args: Any, ordinals: list[int]) -> None:
        """Refuse what NCCL would of a collective that gloo runs, and note the communicator that it would make."""
        group, position = compat.group_of(args)
        if on_gpu := max(ordinals, default=HOST) >= 0:
            lone = operator.overloadpacket.__name__ in _POINT_TO_POINT and not self._gpus.thread.in_p2p_batch
            self._gpus.communicators.add((group.group_name, args[position + 1] if lone else None))
        to_nccl = on_gpu or group.group_name in self._gpus.nccl_only_groups
        if to_nccl and HOST in ordinals and not (origin := caller()).startswith(_ADAPTIVE):
            raise RuntimeError(
                "No backend type associated with device type cpu: NCCL takes only tensors on a GPU. "
                f"(virtual GPUs, in {operator} at {origin})"
            )

    def _count(
        self,
        operator: Operator,
        kind: _OpKind,
        args: Any,
        inputs: list[Tensor],
        outputs: list[Tensor],
        ordinals: list[int],
    ) -> None:
        gpus = self._gpus
        if kind.may_resize:
            for output in outputs:
                gpus.put(output.untyped_storage(), ordinal_of(output))
        if ordinals[0] >= 0 and sums_in_place(operator, args):
            outputs[0].untyped_storage().__dict__["ordinal"] = ordinals[0]
            self._summing = gpus.visible[ordinals[0]]
            self._summing.count_sum(outputs[0], inputs)
            return
        outputs = [each for each in outputs if each.layout == torch.strided]
        for position, storage in enumerate(new_storages(inputs, outputs)):
            gpus.put(storage, ordinals[position % len(ordinals)])
        if ordinals[0] >= 0 and (rule := scratch_rule(operator)):
            gpus.visible[ordinals[0]].touch(int(rule(args, outputs)))

    def _ordinals(self, operator: Operator, kind: _OpKind, args: Any, inputs: list[Tensor]) -> list[int]:
        """Return the outputs' ordinals: one for all, or one each."""
        thread = self._gpus.thread
        if thread.wanted is not None and (kind.takes_device or not inputs):
            return [thread.wanted]
        if not inputs:  # C++ makes a tensor like one of the arguments of the call that it serves.
            return [
                UNPLACED if thread.arguments is None else max([HOST, *map(ordinal_of, tensors_in(thread.arguments))])
            ]
        if kind.rule == "copy":
            for destination, origin in zip(tensors_in(args[:1]), tensors_in(args[1:2]), strict=True):
                if ordinal_of(destination) == UNPLACED and ordinal_of(origin) >= 0:
                    self._gpus.put(destination.untyped_storage(), ordinal_of(origin))
            return [HOST]
        if kind.rule == "collective":
            return [HOST]
        if kind.rule == "each":
            lists = [each for each in args if isinstance(each, list) and each and isinstance(each[0], Tensor)]
            return [self._common(operator, list(row)) for row in zip(*lists, strict=True)] or [
                self._common(operator, inputs)
            ]
        if kind.rule == "index":
            home = ordinal_of(args[0])
            indices = [each for each in args[1] if each is not None and ordinal_of(each) != HOST]
            if home != UNPLACED and any(ordinal_of(each) not in {home, UNPLACED} for each in indices):
                raise RuntimeError(
                    f"indices should be either on cpu or on the same device as the indexed tensor ({device_name(home)})"
                )
            inputs = [args[0], *indices, *tensors_in(args[2:3])]
        return [self._common(operator, inputs)]

    def _common(self, operator: Operator, tensors: list[Tensor]) -> int:
        """Apply CUDA's rule: one device, except for scalars on the CPU and the empty tensor that `cat` ignores."""
        ordinals = list(map(ordinal_of, tensors))
        if min(ordinals) == max(ordinals):
            return ordinals[0]
        bound = [
            ordinal
            for ordinal, tensor in zip(ordinals, tensors, strict=True)
            if ordinal >= 0 or (ordinal == HOST and tensor.ndim and (tensor.shape != (0,) or operator is not _CAT))
        ]
        if other := [ordinal for ordinal in bound if ordinal != bound[0]]:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{device_name(bound[0])} and {device_name(other[0])}! (virtual GPUs, in {operator})"
            )
        if not bound:
            return UNPLACED
        for ordinal, tensor in zip(ordinals, tensors, strict=True):
            if ordinal == UNPLACED:
                self._gpus.put(tensor.untyped_storage(), bound[0])
        return bound[0]


def _waits(operator: Operator, kind: _OpKind, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> bool:
    """Say whether CUDA would make the host wait for it. `VirtualFunctionMode` judges `Tensor.to`."""
    if operator is torch.ops.aten.copy_.default:
        ordinals = sorted(map(ordinal_of, inputs))
        return ordinals[0] == HOST and ordinals[-1] >= 0 and not (any(args[2:]) or kwargs.get("non_blocking"))
    if kind.rule == "index":  # A mask has to be counted, and indices on the host have to be copied.
        indices = [each for each in args[1] if each is not None]
        blocking = any(each.dtype == torch.bool or ordinal_of(each) == HOST for each in indices)
        return blocking and ordinal_of(args[0]) >= 0
    return kind.reads_values and kwargs.get("output_size") is None and any(ordinal_of(each) >= 0 for each in inputs)


def _without_data(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a collective on empty stand-ins, so that the ranks still meet."""
    stand_ins = {tensor: torch.empty(0, dtype=tensor.dtype) for tensor in tensors_in(args)}
    originals = {stand_in: tensor for tensor, stand_in in stand_ins.items()}
    result = tree_map_only(Tensor, originals.get, operator(*tree_map_only(Tensor, stand_ins.get, args), **kwargs))
    if operator.overloadpacket.__name__ in _POINT_TO_POINT:  # Two ranks that both send first would wait for ever.
        return result
    return _finished(result, args)


def _finished(result: Any, args: Any) -> Any:
    """Wait for a collective, and give back its result with a work that is done."""
    *outputs, work = result if isinstance(result, tuple) else (result,)
    finished = compat.finished_work(work, tensors_in(args[:1]))  # DDP reads its bucket from the future.
    return (*outputs, finished) if isinstance(result, tuple) else finished
