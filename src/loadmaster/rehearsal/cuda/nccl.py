"""What NCCL would refuse of the collectives that gloo runs, and how many communicators it would make for them."""

import threading
from typing import Any

from loadmaster.rehearsal.cuda.compat import group_of
from loadmaster.rehearsal.frames import caller
from loadmaster.tracing.compat import Operator

POINT_TO_POINT = {"send", "recv_"}
# They ask a group which devices it takes, and gloo's answer differs from NCCL's.
_ADAPTIVE = ("torch.", "accelerate.", "transformers.", "deepspeed.")


class Nccl(threading.local):
    in_batch = False  # In `batch_isend_irecv`, which uses the group's own communicator.

    def __init__(self, gpu_only: set[str], communicators: set[tuple[str, int | None]]) -> None:
        """Threads share the two sets."""
        self.gpu_only = gpu_only  # The groups that were given no backend for the CPU, by name.
        self.communicators = communicators  # Each one's group, and the peer if it is of a pair.

    def hear(self, operator: Operator, args: tuple[Any, ...], ordinals: list[int]) -> None:
        """`ordinals` are those of the collective's tensors."""
        group, place = group_of(args)
        if max(ordinals, default=-1) >= 0:
            lone = operator.overloadpacket.__name__ in POINT_TO_POINT and not self.in_batch
            self.communicators.add((group.group_name, args[place + 1] if lone else None))
        to_nccl = max(ordinals, default=-1) >= 0 or group.group_name in self.gpu_only
        if to_nccl and -1 in ordinals and not (where := caller()).startswith(_ADAPTIVE):
            raise RuntimeError(
                "No backend type associated with device type cpu: NCCL takes only tensors on a GPU. "
                f"(virtual GPUs, in {operator} at {where})"
            )
