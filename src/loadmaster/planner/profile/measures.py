"""A model's memory and work at any micro-batch size, from a few traces."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from loadmaster.planner.cost.context import Load
from loadmaster.planner.cost.profile import Pass
from loadmaster.planner.profile.config import Lengths
from loadmaster.planner.profile.profiler import Profiler
from loadmaster.planner.profile.workload import Workload


class TracedMeasures:
    """Sizes count examples. `sizes` are those that are traced; others lie on the line between two of them."""

    def __init__(
        self, profiler: Profiler, workload: Workload, sizes: Sequence[int], max_examples: int | None, beams: int
    ) -> None:
        self._beams = beams
        self.profiler, self.workload = profiler, workload
        self.batch_size, self.width = workload.batch_size, workload.width
        self.sizes = sorted(set(sizes))
        self.structure = profiler.structure([workload.longest] * self.sizes[0])
        self.batching = replace(self.structure.batching, max_examples=max_examples)
        self._load = functools.cache(functools.partial(workload.load, self.batching))
        self._pass = functools.lru_cache(maxsize=256)(self._at_size)

    def trace_all(self) -> None:
        """Whatever a search of any machine may ask for, so that the next one finds it cached."""
        for size, recompute, cast in itertools.product(self.sizes, (0, self.structure.blocks), (False, True)):
            self.memory(size, recompute, cast)

    def load(self, speeds: Sequence[float], tokens: int) -> Load:
        return self._load(tuple(speeds), tokens)

    def memory(self, size: float, recompute: int, cast: bool) -> Pass:
        return self._pass(self.workload.longest, tuple(self.sizes), size, recompute, cast)

    def work(self, size: float, recompute: int, cast: bool) -> Pass:
        if self.workload.examples is None:
            return self.memory(size, recompute, cast)
        return self._pass(self.workload.typical, (1, 4), size, recompute, cast)

    def evaluation_bytes(self, size: float) -> float:
        lengths = self.workload.evaluated
        if lengths is None:
            return 0.0
        one = self._between(lengths, [each * self._beams for each in self.sizes], size * self._beams, "evaluate", False)
        return float((np.cumsum(one.kept) - one.kept + one.forward_peak).max())

    def exactly(self, examples: Sequence[Lengths], recompute: int, cast: bool = False) -> Pass:
        return self._recomputing(lambda kind: self.profiler.one_pass(examples, kind, cast), recompute)

    def _at_size(self, lengths: Lengths, sizes: Sequence[int], size: float, recompute: int, cast: bool) -> Pass:
        return self._recomputing(lambda kind: self._between(lengths, sizes, size, kind, cast), recompute)

    def _recomputing(self, traced: Callable[[str], Pass], recompute: int) -> Pass:
        if recompute in {0, self.structure.blocks}:
            return traced("recompute" if recompute else "train")
        return traced("train").towards(traced("recompute"), (self.structure.block_order < recompute).astype(np.float64))

    def _between(self, lengths: Lengths, sizes: Sequence[int], size: float, kind: str, cast: bool) -> Pass:
        def traced(count: int) -> Pass:
            return self.profiler.one_pass([lengths] * count, kind, cast)

        if size in sizes:
            return traced(int(size))
        if len(sizes) == 1:
            sizes = [math.floor(size), math.floor(size) + 1] if size > 1 else [1, 2]
        upper = min(max(bisect.bisect(sizes, size), 1), len(sizes) - 1)
        low, high = sizes[upper - 1], sizes[upper]
        return traced(low).towards(traced(high), (size - low) / (high - low))
