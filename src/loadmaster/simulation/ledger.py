"""Counting the bytes of live tensors, operator by operator."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from loadmaster.simulation.compat import Operator, TorchDispatchMode, functions_disabled

CUDA_BLOCK_BYTES = 512  # The caching allocator rounds every request up to this.

Execute = Callable[[Operator, tuple[Any, ...], dict[str, Any]], Any]


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


class Ledger(TorchDispatchMode):
    """While it is entered, each storage that an operator returns is counted until it dies.

    `execute` runs the operators: for real by default, or shape-only. Subclasses hear of each change.
    """

    def __init__(self, execute: Execute | None = None, block_bytes: int = 1) -> None:
        super().__init__()
        self.live_bytes = 0
        self.peak_bytes = 0
        self._execute = execute or (lambda operator, args, kwargs: operator(*args, **kwargs))
        self._block_bytes = block_bytes
        self._storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def __torch_dispatch__(self, operator: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with functions_disabled():
            result = self._execute(operator, args, kwargs or {})
            inputs, outputs = tensors_in(args), tensors_in([result])
            known = {id(tensor.untyped_storage()) for tensor in inputs}
            for output in outputs:
                if id(output.untyped_storage()) not in known:
                    self._count(output.untyped_storage())
            self.ran(operator, args, inputs, outputs)
        return result

    def ran(self, operator: Operator, args: tuple[Any, ...], inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """An operator has run, and its outputs are counted."""

    def change(self, size: int, key: int = 0) -> None:
        """The storage that `key` names was allocated, or with a negative size released."""
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def rounded(self, size: int) -> int:
        return -(-size // self._block_bytes) * self._block_bytes

    def _count(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), self.rounded(storage.nbytes())
        if key in self._storages:
            return

        def release(_: object) -> None:
            del self._storages[key]
            self.change(-size, key)

        # torch keeps a storage's Python object for as long as the storage lives.
        self._storages[key] = weakref.ref(storage, release)
        self.change(size, key)
