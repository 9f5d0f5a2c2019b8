"""The most tensor memory that a worker has held."""

import contextlib
import itertools
from collections.abc import Iterator

import torch

from loadmaster.training.compat import start_recording_allocations, stop_recording_allocations


class PeakMeter:
    """A meter of peak memory. CUDA keeps its own; on the CPU it is the loaded model plus what is allocated since."""

    def __init__(self, held_bytes: int, device: torch.device) -> None:
        self._device = device
        self._held_bytes = self._peak_bytes = held_bytes
        if device.type == "cpu":
            start_recording_allocations()

    def tally(self) -> None:
        """Fold in what has been recorded. Call it after each micro-batch, so that the record stays small."""
        if self._device.type == "cpu":
            self.finish()
            start_recording_allocations()

    @contextlib.contextmanager
    def transient(self) -> Iterator[None]:
        """Measure work that keeps nothing, such as saving. gloo's threads free some of what it sends, unseen."""
        self.tally()
        held_bytes = self._held_bytes
        yield
        self.tally()
        self._held_bytes = held_bytes

    def finish(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        levels = list(itertools.accumulate(stop_recording_allocations(), initial=self._held_bytes))
        self._held_bytes, self._peak_bytes = levels[-1], max(self._peak_bytes, *levels)
        return self._peak_bytes
