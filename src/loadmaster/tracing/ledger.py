"""Counting the bytes of live tensors, operator by operator."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from loadmaster.tracing.compat import Operator, TorchDispatchMode, functions_disabled, sums_in_place

CUDA_BLOCK_BYTES = 512  # The caching allocator rounds every request up to this.

Execute = Callable[[Operator, tuple[Any, ...], dict[str, Any]], Any]


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    # This runs several times an operator, where pytree takes twice as long.
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


class Account:
    """The bytes of the storages that were handed to it, each until it dies. Subclasses hear of each change."""

    def __init__(self, block_bytes: int = 1) -> None:
        self.live_bytes = 0
        self.peak_bytes = 0
        self._block_bytes = block_bytes
        self._storages: dict[int, tuple[weakref.ref[torch.UntypedStorage], int]] = {}
        self._sum: list[weakref.ref[torch.UntypedStorage]] = []  # A result, then its two terms.

    def change(self, size: int, key: int = 0) -> None:
        """Record that the storage that `key` names was allocated, or with a negative size released."""
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def rounded(self, size: int) -> int:
        return -(-size // self._block_bytes) * self._block_bytes

    def count(self, storage: torch.UntypedStorage, size: int) -> None:
        """Count a storage until it dies. Counting the same one again means that it was resized."""
        key, size = id(storage), self.rounded(size)
        # torch keeps a storage's Python object for as long as the storage lives.
        watcher, before = self._storages.get(key) or (weakref.ref(storage, lambda _: self._release(key)), 0)
        if size != before:
            self.change(size - before, key)
        self._storages[key] = watcher, size

    def count_sum(self, result: Tensor, terms: Iterable[Tensor]) -> None:
        """Count a sum of gradients at the next `settle`, when autograd has let go of the term that it replaces."""
        self._sum = [weakref.ref(each.untyped_storage()) for each in (result, *terms)]

    def settle(self) -> None:
        if not self._sum:
            return
        (result, first, second), self._sum = [each() for each in self._sum], []
        if result is not None:
            self.count(result, result.nbytes())
            if first is not None and second is None:  # The first was still in use, so all three were held.
                self.touch(self.rounded(result.nbytes()))

    def touch(self, size: int) -> None:
        """Count scratch space that is released at once."""
        self.change(size)
        self.change(-size)

    def _release(self, key: int) -> None:
        if entry := self._storages.pop(key, None):
            self.change(-entry[1], key)


def new_storages(inputs: list[Tensor], outputs: list[Tensor]) -> list[torch.UntypedStorage]:
    known = [tensor.untyped_storage() for tensor in inputs]
    storages = (tensor.untyped_storage() for tensor in outputs)
    return [storage for storage in storages if not any(storage is each for each in known)]


class Ledger(Account, TorchDispatchMode):
    """A dispatch mode that counts each storage that an operator returns.

    `execute` runs the operators: for real by default, or shape-only.
    """

    def __init__(self, execute: Execute | None = None, block_bytes: int = 1) -> None:
        Account.__init__(self, block_bytes)
        TorchDispatchMode.__init__(self)
        self._execute = execute or run_for_real

    def __torch_dispatch__(self, operator: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with functions_disabled():
            self.settle()
            result = self._execute(operator, args, kwargs or {})
            inputs, outputs = tensors_in(args), tensors_in([result])
            if sums_in_place(operator, args):
                self.count_sum(result, inputs)
            else:
                for storage in new_storages(inputs, outputs):
                    self.count(storage, storage.nbytes())
            self.ran(operator, args, inputs, outputs)
        return result

    def ran(self, operator: Operator, args: tuple[Any, ...], inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Let a subclass see an operator that has run, once its outputs are counted."""


def run_for_real(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return operator(*args, **kwargs)
