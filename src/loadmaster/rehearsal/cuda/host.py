"""The host's RAM: ordinary tensors, and pinned ones as torch's allocator keeps them."""

import threading
from collections import Counter

from loadmaster.hardware.overhead import pinned_bytes
from loadmaster.tracing.ledger import Account


class Host(Account):
    """`peak_bytes` is of both kinds together."""

    def __init__(self) -> None:
        super().__init__()
        self.pinned = _Pinned(self)
        self._lock = threading.RLock()

    def change(self, size: int, key: int = 0) -> None:
        with self._lock:
            super().change(size, key)


class _Pinned(Account):
    """A freed block serves a later request of its size, and is never given back."""

    def __init__(self, host: Host) -> None:
        super().__init__()
        self.held_bytes = 0
        self._host = host
        self._free: Counter[int] = Counter()

    def rounded(self, size: int) -> int:
        return pinned_bytes(size)

    def change(self, size: int, key: int = 0) -> None:
        if size < 0:
            self._free[-size] += 1
        elif self._free[size]:
            self._free[size] -= 1
        else:
            self.held_bytes += size
            self._host.change(size)
