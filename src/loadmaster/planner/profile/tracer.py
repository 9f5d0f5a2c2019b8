"""Running a training step with no weights and no data, under the ledger."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from loadmaster.config.errors import LoadmasterError, first_line
from loadmaster.config.fallback import raise_unless_refusal
from loadmaster.config.precision import PRECISIONS, Precision
from loadmaster.data.batching.collation import MicroBatch
from loadmaster.integration.chunked_loss import use_chunked_loss
from loadmaster.kernels.attention import attention_kernel
from loadmaster.kernels.checkpointing import apply_checkpointing
from loadmaster.kernels.cross_entropy import chunk_rows
from loadmaster.kernels.deferred_logits import run_without_logits
from loadmaster.kernels.packed_attention import attend_per_document
from loadmaster.kernels.registry import batching_of, speed_up
from loadmaster.models.tiny import isolated
from loadmaster.parallel.device_map.outputs import Later, raw_logits
from loadmaster.parallel.mixed_precision import widen_outside_products
from loadmaster.planner.cost.profile import Pass, Structure
from loadmaster.planner.profile.batches import Media, as_on_device, find_media, load_samples, make_batch
from loadmaster.planner.profile.config import Lengths, TraceConfig
from loadmaster.planner.profile.recorder import Recorder
from loadmaster.planner.profile.shape_only import build_shape_only
from loadmaster.planner.profile.structure import describe, trace_update
from loadmaster.tasks.objective import Objective, Route
from loadmaster.tracing.cuda import LikeCuda
from loadmaster.tracing.ledger import CUDA_BLOCK_BYTES, Ledger
from loadmaster.tracing.shape_only import ShapeOnly

_CPU = torch.device("cpu")
_LOGITS_COPIES = 2  # Logits and log-probabilities, in fp32.


class TraceError(LoadmasterError):
    """The model runs only with real data."""


class Tracer:
    """With `cast`, trainable weights are in the compute dtype, as sharding gathers them."""

    def __init__(self, trace_config: TraceConfig, cast: bool, execute: ShapeOnly) -> None:
        self._trace_config, self._execute = trace_config, execute
        precision = PRECISIONS[trace_config.precision]
        self._precision = Precision(precision.compute, precision.compute) if cast else precision
        self._widens = cast and not trace_config.stock  # A stock loop then computes everything in that dtype.
        if script := trace_config.script:  # peft keeps adapters in fp32.
            weights = getattr(torch, script.weights)
            self._precision = Precision(weights if trace_config.job.method == "full" else torch.float32, weights)
        self._block_bytes = 1 if trace_config.capability is None else CUDA_BLOCK_BYTES
        self._attempts = self._ways()
        self._next_way()

    def structure(self, examples: Sequence[Lengths]) -> tuple[Structure, Pass]:
        """The model's units and weights, and the pass that showed them."""
        recorder = self._record(examples, "train")
        trace_config, model = self._trace_config, self._shape_only_model.model
        blocks = [slot.stands_in for slot in self._shape_only_model.slots]
        batching = batching_of(model, blocks, self._route.packed, trace_config.device_kind)
        with isolated():
            update = trace_update(self._trainable, trace_config.job, self._precision, self._execute, self._block_bytes)
        rows = chunk_rows(trace_config.source.vocabulary or 1, trace_config.device_kind)
        return describe(self._shape_only_model, recorder, update, batching, rows, self._media), recorder.result()

    def trace(self, examples: Sequence[Lengths], kind: str) -> Pass:
        """`kind` is train, recompute or evaluate."""
        return self._record(examples, kind).result()

    def _record(self, examples: Sequence[Lengths], kind: str) -> Recorder:
        while True:
            try:
                with isolated():
                    return self._run(examples, kind)
            except LoadmasterError:
                raise
            except Exception as error:  # A model may refuse a shortcut in any way.
                raise_unless_refusal(error)
                self._next_way(error)

    def _ways(self) -> Iterator[tuple[bool, Route, bool]]:
        """Whether all blocks run, the route, and whether a guessed image comes along. The fastest first."""
        routes = [Route(packed, chunked) for chunked in (True, False) for packed in (True, False)]
        for keep_all in (False, True):
            for route in routes[-1:] if self._trace_config.stock else routes:
                yield keep_all, route, True
        if self._trace_config.script:  # It has to be placed somehow, and its text still says much.
            yield False, routes[-1], False

    def _next_way(self, error: Exception | None = None) -> None:
        for keep_all, route, with_media in self._attempts:
            with isolated():
                self._shape_only_model = build_shape_only(self._trace_config, self._precision, keep_all)
                model = self._shape_only_model.model
                guessed = self._trace_config.media and not self._trace_config.processed
                with Ledger(self._execute), self._precision.autocast(_CPU):
                    base = model if self._trace_config.job.method == "full" else model.get_base_model()
                    self._media = find_media(base, self._precision.compute) if guessed else Media()
            self._trainable = [each for each in model.parameters() if each.requires_grad]
            self._route = next(self._attempts)[1] if route.packed and not self._could_pack(model) else route
            if not with_media:
                self._media = Media("no image or clip, since the model refused a made-up one")
            if not self._trace_config.stock:
                speed_up(model, self._precision, self._trace_config.device_kind)
                if self._widens:
                    widen_outside_products(model)
            elif self._trace_config.script and self._trace_config.script.chunked_loss:
                use_chunked_loss(model, log=lambda _: None)
            return
        raise TraceError(
            f"{self._trace_config.source.name} cannot be run without weights: {first_line(error) if error else ''}",
            "try --precision fp32. `loadmaster train` runs such a model without a prediction.",
        ) from error

    def _could_pack(self, model: Any) -> bool:
        """With no data a leak cannot be seen, so go by the convolution that state-space blocks have too."""
        leaks = any(isinstance(module, torch.nn.Conv1d) for module in model.modules())
        return not (leaks or model.config.is_encoder_decoder or self._media.description or self._trace_config.processed)

    def _run(self, examples: Sequence[Lengths], kind: str) -> Recorder:
        model = self._shape_only_model.model
        apply_checkpointing(model, "all" if kind == "recompute" else "none")
        model.train(kind != "evaluate")
        if self._route.packed:
            attend_per_document(model.config, attention_kernel(self._trace_config.capability, self._precision.compute))
        if self._trace_config.text_is_given:
            examples = [each._replace(inputs=each.inputs + self._media.tokens) for each in examples]
        load_samples(examples)
        with Ledger(self._execute):  # Inputs wait on the host, so they are not booked.
            batch = make_batch(examples, self._route.packed, model.config.is_encoder_decoder, self._media)
        recorder = Recorder(self._execute, self._block_bytes)
        capability = self._trace_config.capability
        like_cuda = contextlib.nullcontext() if capability is None else LikeCuda(capability)
        with recorder.following(self._shape_only_model.slots, self._trainable), like_cuda:
            batch = as_on_device(batch, self._precision.compute)
            if kind == "evaluate":
                with torch.no_grad():
                    self._evaluate(batch)
            else:
                weight = torch.ones(())
                loss = self._loss(batch, weight, recorder, use_cache=False if kind == "recompute" else None)
                recorder.turn()
                loss.backward(weight)
        return recorder

    def _loss(
        self, batch: MicroBatch, weight: torch.Tensor | None, recorder: Recorder | None, use_cache: bool | None
    ) -> Any:
        model = self._shape_only_model.model
        if not self._trace_config.stock:
            precision = PRECISIONS[self._trace_config.precision]
            return Objective(model, self._route, precision, _CPU, self._trace_config.device_kind)(batch, weight)
        # Upcast 4-bit models are run under autocast, as Trainer does, whatever the adapter's dtype.
        precision = (
            replace(self._precision, trainable=torch.float32) if self._shape_only_model.quantized else self._precision
        )
        if script := self._trace_config.script:
            precision = Precision(torch.float32, getattr(torch, script.autocast or "float32"))
        with precision.autocast(_CPU):
            outputs = model(**batch.inputs, use_cache=use_cache)
        if recorder and not isinstance(raw_logits(outputs), Later):
            recorder.units[-1].output = outputs.logits.nbytes
        return outputs.loss

    def _evaluate(self, batch: MicroBatch) -> None:
        """For an encoder-decoder, the last step of generation: every beam's cache at full length."""
        model = self._shape_only_model.model
        if not (model.config.is_encoder_decoder and self._route.chunked):
            self._loss(batch, None, None, use_cache=model.config.is_encoder_decoder)
            return
        with self._precision.autocast(_CPU):
            deferred = run_without_logits(model, batch.inputs | {"use_cache": True})
        rows = max(
            len(batch.inputs["labels"]),
            min(len(batch.targets), chunk_rows(deferred.vocabulary, self._trace_config.device_kind)),
        )
        torch.empty(_LOGITS_COPIES, rows, deferred.vocabulary)  # For a token of each beam, or a chunk of the loss.
