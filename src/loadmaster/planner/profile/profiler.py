"""Traces on demand, kept on disk so that the same job is never traced twice."""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from loadmaster.config.files import cache_folder, from_json
from loadmaster.config.precision import PRECISIONS
from loadmaster.parallel.pipeline.verification import why_not_staged
from loadmaster.planner.cost.profile import Pass, Structure
from loadmaster.planner.profile.config import Lengths, TraceConfig
from loadmaster.planner.profile.tracer import Tracer
from loadmaster.tracing.shape_only import ShapeOnly


class Profiler:
    def __init__(self, trace_config: TraceConfig) -> None:
        self._trace_config = trace_config
        self._fingerprint = trace_config.fingerprint()
        self._execute = ShapeOnly()
        self._tracers: dict[bool, Tracer] = {}
        self._passes: dict[Any, Pass] = {}

    def structure(self, examples: Sequence[Lengths]) -> Structure:
        """Examples of any length show it, but their images or clips decide which towers run.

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
        cast = cast and self._trace_config.job.method == "full" and PRECISIONS[self._trace_config.precision].mixed
        key = (tuple(examples), kind, cast)
        if key not in self._passes:
            columns = self._cached(key, lambda: self._tracer(cast).trace(examples, kind))
            self._passes[key] = Pass(*map(np.array, columns))
        return self._passes[key]

    def why_not_staged(self, stages: Mapping[str, int], count: int) -> str | None:
        """Say why a pipeline with these cuts would change the gradients, if it would."""
        spec = self._trace_config.spec(PRECISIONS["fp32"])
        return self._cached(("stages", stages, count), lambda: why_not_staged(spec, stages, count))

    def _tracer(self, cast: bool) -> Tracer:
        if cast not in self._tracers:
            self._tracers[cast] = Tracer(self._trace_config, cast, self._execute)
        return self._tracers[cast]

    def _cached(self, key: Any, compute: Callable[[], Any]) -> Any:
        """The value as JSON gives it back, whether it was found or computed."""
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
