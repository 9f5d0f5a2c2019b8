"""Trying packing and the chunked loss on a model with a few tokens, and making sure that it cannot read its labels.

No list of architectures is kept: an optimization holds only where it reproduces the plain pass.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from loadmaster.config.errors import InputError, first_line
from loadmaster.config.fallback import ShortcutError, raise_unless_refusal
from loadmaster.config.precision import PRECISIONS, Precision
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.data.batching.collation import DUMMY_LENGTHS, MicroBatch, dummy_batch
from loadmaster.kernels.attention import AttentionKernel, attend_per_document, documents_of
from loadmaster.kernels.checks import Checks, MismatchError, sample
from loadmaster.kernels.compat import attention_name, set_attention
from loadmaster.kernels.cross_entropy import run_without_logits
from loadmaster.kernels.registry import CHUNKED_LOSS, PACKING
from loadmaster.models.skeleton import TinyModelError, build_tiny_model, isolated

_EARLY = 2  # The predictions that no later token may reach.
_MAX_TOLERANCE = 0.2


def check_packing_and_loss(
    model: Any,
    names: Collection[str],
    precision: Precision,
    checks: Checks,
    media: MicroBatch | None = None,
    kernel: AttentionKernel = "stock",
) -> None:
    """Try packing and the chunked loss, if among `names`. `media` is a real example with an image or a clip."""
    probe, stock_attention = _Probe(model, precision, checks.device), attention_name(model.config)
    if media and model.config.is_encoder_decoder:
        probe.padded = media.cast(precision.compute).to(checks.device)
    model.eval()
    with precision.autocast(checks.device):
        with torch.no_grad():
            plain = probe.logits(probe.padded)
        if CHUNKED_LOSS in names:
            checks.passes(CHUNKED_LOSS, lambda: probe.check_deferring(plain))
        if PACKING in names:
            checks.passes(PACKING, lambda: probe.check_packing(plain, kernel))
    model.train()
    set_attention(model.config, stock_attention)


def require_causal(model: Any, precision: Precision, device: torch.device, media: MicroBatch | None = None) -> None:
    """Refuse a model that reads its labels."""
    probe = _Probe(model, precision, device)
    with precision.autocast(device):
        _require_causal(
            model, media, probe.gradient_reaches_ahead, probe.logits_follow_later_tokens, probe.tiny_copy_reads_ahead
        )


def require_causal_in_parts(
    model: Any, precision: Precision, media: MicroBatch | None, run: Callable[[MicroBatch], object]
) -> None:
    """Refuse a model that reads its labels, where only `run` can make a forward pass, as under sharding."""
    probe = _Probe(model, precision, torch.device("cpu"))

    def logits(batch: MicroBatch) -> Tensor:
        seen: list[Tensor] = []
        with model.register_forward_hook(lambda _, arguments, outputs: seen.append(outputs.logits)):
            run(batch)
        return seen[0][0].float()

    _require_causal(model, media, lambda: probe.logits_follow_later_tokens(logits))


def _require_causal(model: Any, media: MicroBatch | None, *tests: Callable[[], bool]) -> None:
    """Refuse the model if the first test that can run says that it reads ahead, or if none can run."""
    marked = media and "token_type_ids" in media.inputs  # The processor says which tokens are read both ways.
    if model.config.is_encoder_decoder or marked:
        return
    failures = []
    model.eval()
    for reads_ahead in tests:
        try:
            if not reads_ahead():
                model.train()
                return
        except Exception as error:  # A model may refuse a test in any way.
            raise_unless_refusal(error)
            failures.append(first_line(error))
        else:
            raise InputError(
                f"{model.name_or_path} lets each token see those after it, so it would read its labels.",
                "give a causal or an encoder-decoder model.",
            )
    raise InputError(
        f"{model.name_or_path} cannot be shown not to read its labels: {'; '.join(failures)}.",
        "try --precision fp32, or give another model.",
    )


class _Probe:
    def __init__(self, model: Any, precision: Precision, device: torch.device) -> None:
        self._model, self._compute = model, precision.compute
        self._tolerance = 1e-4 if precision.compute == torch.float32 else 5e-2
        self.padded = dummy_batch(model.config, packed=False).to(device)
        self.alone = dummy_batch(model.config, packed=False, lengths=DUMMY_LENGTHS[:1]).to(device)
        self.packed = dummy_batch(model.config, packed=True).to(device)

    def logits(self, batch: MicroBatch) -> Tensor:
        """Compute the [labelled, vocabulary] logits with the model's own head."""
        logits = self._model(**batch.inputs, use_cache=False).logits
        return logits.flatten(0, 1)[batch.positions].float()

    @torch.no_grad()
    def check_deferring(self, plain: Tensor) -> None:
        deferred = run_without_logits(self._model, self.padded.inputs | {"use_cache": False})
        logits = deferred.logits(deferred.hidden[self.padded.positions])
        if not (deferred.auxiliary_loss.isfinite() and self._agree(logits, plain)):
            raise MismatchError("its logits or its loss differ from the model's own")

    def check_packing(self, plain: Tensor, kernel: AttentionKernel) -> None:
        """Raise unless the logits agree, and the second example's do not depend on the first at all.

        The second test is a gradient that is exactly zero, so low precision cannot hide a faint leak
        through a convolution or a recurrent state.
        """
        if self._compute != torch.float32:  # Through many blocks, two kernels' roundings alone differ by hundredths.
            self._tolerance = min(max(self._tolerance, self._rounding_noise(plain)), _MAX_TOLERANCE)
        if self._model.config.is_encoder_decoder:
            raise ShortcutError("an encoder-decoder has two sequences an example")
        attend_per_document(self._model.config, kernel)
        first = DUMMY_LENGTHS[0]
        with documents_of(DUMMY_LENGTHS):
            logits, influences = self._influences(self.packed, slice(first - 1, None))
        if influences[:first].any() or not influences[first:].any() or not self._agree(logits, plain):
            raise MismatchError("examples in one row do not stay apart")

    @torch.no_grad()
    def _rounding_noise(self, plain: Tensor) -> float:
        """Measure how far the logits move when each embedding is off by about its last bit."""

        def nudge(module: Any, arguments: Any, output: Tensor) -> Tensor:
            noise = sample(*output.shape, device=output.device) * torch.finfo(self._compute).eps
            return (output * (1 + noise)).to(output.dtype)

        with self._model.get_input_embeddings().register_forward_hook(nudge):
            return _distance(self.logits(self.padded), plain)

    def gradient_reaches_ahead(self) -> bool:
        """Say whether the first predictions have a gradient with respect to later tokens."""
        _, influences = self._influences(self.alone, slice(0, _EARLY))
        if not influences.any():
            raise ShortcutError("no gradient reaches its embeddings")
        return bool(influences[_EARLY:].any())

    @torch.no_grad()
    def logits_follow_later_tokens(self, logits: Callable[[MicroBatch], Tensor] | None = None) -> bool:
        """Say whether the first predictions change with later tokens. Experts then get other rows, and round apart."""
        ids = self.alone.inputs["input_ids"].clone()
        ids[:, _EARLY:] += 1
        changed = replace(self.alone, inputs=self.alone.inputs | {"input_ids": ids})
        before, after = ((logits or self.logits)(batch)[:_EARLY] for batch in (self.alone, changed))
        if not (before.isfinite().all() and after.isfinite().all()):
            raise ShortcutError("its logits are not finite")
        return not self._agree(after, before)

    def tiny_copy_reads_ahead(self) -> bool:
        """Run the gradient test on a small copy in fp32, for a model that overflows."""
        model, cpu = self._model, torch.device("cpu")
        source = ModelSource(model.name_or_path, model.config, model.is_remote_code())
        with isolated(), torch.autocast("cpu", enabled=False):
            try:
                tiny_model = build_tiny_model(source, source.auto_class(not source.takes_text_alone), cpu)
            except TinyModelError as error:
                raise ShortcutError(error.problem) from None
            return _Probe(tiny_model, PRECISIONS["fp32"], cpu).gradient_reaches_ahead()

    def _influences(self, batch: MicroBatch, predictions: slice) -> tuple[Tensor, Tensor]:
        """Return a single row's logits, and for each of its tokens whether some predictions depend on it."""
        embedded: list[Tensor] = []

        def watch(module: Any, arguments: Any, output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()

        with self._model.get_input_embeddings().register_forward_hook(watch):
            logits = self.logits(batch)
        if not embedded:
            raise ShortcutError("it does not call its input embeddings")
        (gradient,) = torch.autograd.grad(logits[predictions].amax(dim=-1).sum(), embedded[0])
        influences = gradient.flatten(0, 1).nan_to_num(0, 0, 0).any(dim=-1)
        return logits.detach(), influences[-batch.inputs["input_ids"].numel() :]

    def _agree(self, logits: Tensor, plain: Tensor) -> bool:
        return _distance(logits, plain) <= self._tolerance


def _distance(logits: Tensor, plain: Tensor) -> float:
    """Measure the difference relative to the logits' spread, since a shift of all of them changes nothing."""
    difference, spread = ((each - each.mean(dim=-1, keepdim=True)).norm() for each in (logits.float() - plain, plain))
    return (difference / spread.clamp(min=torch.finfo().tiny)).item()
