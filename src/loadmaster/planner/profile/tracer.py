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
from loadmaster.kernels.attention import attend_per_document
from loadmaster.kernels.checks import KernelTarget
from loadmaster.kernels.cross_entropy import chunk_rows, run_without_logits
from loadmaster.kernels.registry import (
    CHUNKED_LOSS,
    COMPILE,
    OPTIMIZATIONS,
    PACKED_ATTENTION,
    PACKING,
    apply_checkpointing,
    apply_kernels,
    packed_kernel,
)
from loadmaster.models.skeleton import find_blocks, isolated
from loadmaster.parallel.device_map.chunked_loss import Later, raw_logits, use_chunked_loss
from loadmaster.parallel.device_map.extension import base_of
from loadmaster.parallel.mixed_precision import widen_outside_products
from loadmaster.planner.cost.profile import Pass, Structure
from loadmaster.planner.profile.batches import Media, as_on_device, find_media, load_samples, make_batch
from loadmaster.planner.profile.config import Lengths, TraceConfig
from loadmaster.planner.profile.recorder import Recorder
from loadmaster.planner.profile.shape_only import build_shape_only
from loadmaster.planner.profile.structure import describe, trace_update
from loadmaster.tasks import find_task
from loadmaster.tasks.objective import Objective
from loadmaster.tracing.cuda import LikeCuda
from loadmaster.tracing.ledger import CUDA_BLOCK_BYTES, Ledger
from loadmaster.tracing.shape_only import ShapeOnly

_CPU = torch.device("cpu")
_LOGITS_COPIES = 2  # Logits and log-probabilities, in fp32.


class TraceError(LoadmasterError):
    """The error for a model that runs only with real data."""


class Tracer:
    """A shape-only model to trace. With `cast`, trainable weights are in the compute dtype, as under sharding."""

    def __init__(self, config: TraceConfig, cast: bool, execute: ShapeOnly) -> None:
        self._config, self._execute = config, execute
        precision = PRECISIONS[config.precision]
        self._precision = Precision(precision.compute, precision.compute) if cast else precision
        self._widens = cast and not config.stock  # A stock loop then computes everything in that dtype.
        if script := config.script:  # peft keeps adapters in fp32.
            weights = getattr(torch, script.weights)
            self._precision = Precision(weights if config.job.method == "full" else torch.float32, weights)
        self._block_bytes = 1 if config.capability is None else CUDA_BLOCK_BYTES
        self._attempts = self._ways()
        self._next_way()

    def structure(self, examples: Sequence[Lengths]) -> tuple[Structure, Pass]:
        """Trace the model's units and weights, and the pass that showed them."""
        recorder, config = self._record(examples, "train"), self._config
        blocks = [slot.stands_in for slot in self._built.slots]
        batching = self._objective.batching(blocks, pad_id=0, max_tokens=1)
        with isolated():
            state_bytes, update = trace_update(
                self._trainable, config.job, self._precision, self._execute, self._block_bytes
            )
        rows = chunk_rows(config.source.vocabulary or 1, config.device_kind)
        found = describe(self._built, recorder, state_bytes, update, batching, self._optimizations, rows, self._media)
        return found, recorder.result()

    def trace(self, examples: Sequence[Lengths], kind: str) -> Pass:
        """Trace one micro-batch. `kind` is train, recompute or evaluate."""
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

    def _ways(self) -> Iterator[tuple[bool, set[str], bool]]:
        """Yield whether all blocks run, the optimizations, and whether a guessed image comes along, fastest first."""
        config = self._config
        allowed = set() if config.stock else set(config.optimizations) - {COMPILE, *(config.refused or ())}
        left_out = ((), (PACKING,), (CHUNKED_LOSS,), (PACKING, CHUNKED_LOSS))
        for keep_all in (False, True):
            yield from ((keep_all, allowed - set(names), True) for names in left_out if allowed >= set(names))
        if config.script:  # It has to be placed somehow, and its text still says much.
            yield False, allowed, False

    def _next_way(self, error: Exception | None = None) -> None:
        config = self._config
        for keep_all, names, with_media in self._attempts:
            with isolated():
                self._built = build_shape_only(config, self._precision, keep_all)
                model = self._built.model
                with Ledger(self._execute), self._precision.autocast(_CPU):
                    guessed = config.media and not config.processed
                    self._media = find_media(base_of(model), self._precision.compute) if guessed else Media()
            self._trainable = [each for each in model.parameters() if each.requires_grad]
            if PACKING in names and not self._could_pack(model):
                names = next(self._attempts)[1]
            if not with_media:
                self._media = Media("no image or clip, since the model refused a made-up one")
            target = KernelTarget(find_blocks(model), self._precision, config.capability)
            self._kernel = packed_kernel(model, names, target)
            used = {*apply_kernels(model, names, target), *names & {PACKING, CHUNKED_LOSS}}
            used |= set() if self._kernel == "stock" else {PACKED_ATTENTION}
            self._optimizations = tuple(name for name in OPTIMIZATIONS if name in used)
            self._objective = Objective(
                model, find_task(config.job), used, PRECISIONS[config.precision], _CPU, config.device_kind
            )
            if self._widens:
                widen_outside_products(model)
            if config.script and config.script.chunked_loss:
                use_chunked_loss(model, log=lambda _: None)
            return
        raise TraceError(
            f"{config.source.name} cannot be run without weights: {first_line(error) if error else ''}",
            "try --precision fp32. `loadmaster train` runs such a model without a prediction.",
        ) from error

    def _could_pack(self, model: Any) -> bool:
        """Say whether rows can be packed. With no tiny copy to show a leak, a state-space block's convolution does."""
        config = self._config
        leaks = config.refused is None and any(isinstance(module, torch.nn.Conv1d) for module in model.modules())
        return not (leaks or model.config.is_encoder_decoder or self._media.description or config.processed)

    def _run(self, examples: Sequence[Lengths], kind: str) -> Recorder:
        model = self._built.model
        apply_checkpointing(find_blocks(model), "all" if kind == "recompute" else "none")
        model.train(kind != "evaluate")
        if PACKING in self._optimizations:
            attend_per_document(model.config, self._kernel)
        if self._config.text_is_given:
            examples = [each._replace(inputs=each.inputs + self._media.tokens) for each in examples]
        load_samples(examples)
        with Ledger(self._execute):  # Inputs wait on the host, so they are not booked.
            batch = make_batch(examples, PACKING in self._optimizations, model.config.is_encoder_decoder, self._media)
        recorder = Recorder(self._execute, self._block_bytes)
        capability = self._config.capability
        like_cuda = contextlib.nullcontext() if capability is None else LikeCuda(capability)
        with recorder.following(self._built.slots, self._trainable), like_cuda:
            batch = as_on_device(batch, self._precision.compute)
            if kind == "evaluate":
                with torch.no_grad():
                    self._evaluate(batch)
            else:
                loss_scale = torch.ones(())
                loss = self._loss(batch, loss_scale, recorder, use_cache=False if kind == "recompute" else None)
                recorder.turn()
                loss.backward(loss_scale)
        return recorder

    def _loss(
        self, batch: MicroBatch, loss_scale: torch.Tensor | None, recorder: Recorder | None, use_cache: bool | None
    ) -> Any:
        model = self._built.model
        if not self._config.stock:
            return self._objective.metrics(batch) if loss_scale is None else self._objective(batch, loss_scale)
        # Upcast 4-bit models are run under autocast, as Trainer does, whatever the adapter's dtype.
        precision = replace(self._precision, trainable=torch.float32) if self._built.quantized else self._precision
        if script := self._config.script:
            precision = script.precision
        with precision.autocast(_CPU):
            outputs = model(**batch.inputs, use_cache=use_cache)
        if recorder and not isinstance(raw_logits(outputs), Later):
            recorder.units[-1].output = outputs.logits.nbytes
        return outputs.loss

    def _evaluate(self, batch: MicroBatch) -> None:
        """Evaluate a batch. For an encoder-decoder, run generation's last step: every beam's cache at full length."""
        model = self._built.model
        if not (model.config.is_encoder_decoder and CHUNKED_LOSS in self._optimizations):
            self._loss(batch, None, None, use_cache=model.config.is_encoder_decoder)
            return
        with self._precision.autocast(_CPU):
            deferred = run_without_logits(model, batch.inputs | {"use_cache": True})
        chunk = chunk_rows(deferred.vocabulary, self._config.device_kind)
        rows = max(len(batch.inputs["labels"]), min(len(batch.targets), chunk))
        torch.empty(_LOGITS_COPIES, rows, deferred.vocabulary)  # For a token of each beam, or a chunk of the loss.
