"""A model's memory and work at any micro-batch size, from a few traces that are kept on disk."""

import bisect
import contextlib
import functools
import hashlib
import itertools
import json
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from loadmaster.config.files import cache_folder, from_json
from loadmaster.config.precision import PRECISIONS
from loadmaster.parallel.pipeline.verification import why_not_staged
from loadmaster.planner.cost.context import Load
from loadmaster.planner.cost.profile import Pass, Structure
from loadmaster.planner.profile.config import Lengths, TraceConfig
from loadmaster.planner.profile.tracer import Tracer
from loadmaster.planner.profile.workload import Workload
from loadmaster.tracing.shape_only import ShapeOnly


class Profiler:
    def __init__(self, config: TraceConfig) -> None:
        self._config = config
        self._fingerprint = config.fingerprint()
        self._execute = ShapeOnly()
        self._tracers: dict[bool, Tracer] = {}
        self._passes: dict[Any, Pass] = {}

    def structure(self, examples: Sequence[Lengths]) -> Structure:
        """Trace the model's structure. Examples of any length show it, but their media decide which towers run.

        Giving those that are needed anyway saves a trace.
        """

        def trace() -> dict[str, Any]:
            structure, one = self._tracer(False).structure(examples)
            self._cached((tuple(examples), "train", False), lambda: one)
            return asdict(structure)

        samples = sorted({each.sample for each in examples if each.sample})
        return from_json(Structure, self._cached(("structure", samples), trace))

    def one_pass(self, examples: Sequence[Lengths], kind: str, cast: bool) -> Pass:
        # Casting an adapter changes next to nothing, so it shares the plain trace.
        cast = cast and self._config.job.method == "full" and PRECISIONS[self._config.precision].mixed
        key = (tuple(examples), kind, cast)
        if key not in self._passes:
            columns = self._cached(key, lambda: self._tracer(cast).trace(examples, kind))
            self._passes[key] = Pass(*map(np.array, columns))
        return self._passes[key]

    def why_not_staged(self, stages: Mapping[str, int], count: int) -> str | None:
        """Say why a pipeline with these cuts would change the gradients, if it would."""
        spec = self._config.spec(PRECISIONS["fp32"])
        return self._cached(("stages", stages, count), lambda: why_not_staged(spec, stages, count))

    def _tracer(self, cast: bool) -> Tracer:
        if cast not in self._tracers:
            self._tracers[cast] = Tracer(self._config, cast, self._execute)
        return self._tracers[cast]

    def _cached(self, key: Any, compute: Callable[[], Any]) -> Any:
        """Return the value as JSON gives it back, whether it was found or computed."""
        name = hashlib.sha256(json.dumps([self._fingerprint, key]).encode()).hexdigest()[:32]
        path = cache_folder() / "profiles" / f"{name}.json"
        if self._fingerprint:
            with contextlib.suppress(OSError, ValueError):
                return json.loads(path.read_bytes())
        text = json.dumps(compute(), default=lambda array: array.tolist())
        if self._fingerprint:
            with contextlib.suppress(OSError):  # A read-only home only costs time.
                path.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.NamedTemporaryFile("w", dir=path.parent, suffix=".partial", delete=False) as file:
                    file.write(text)
                Path(file.name).replace(path)
        return json.loads(text)


class TracedMeasures:
    """Memory and work by a micro-batch's examples. `sizes` are traced; others lie on the line between two of them."""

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
        """Trace whatever a search of any machine may ask for, so that the next one finds it cached."""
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
