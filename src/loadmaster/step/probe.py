"""Finding the fastest exact route by trying it on the loaded model, with a few tokens.

No list of architectures is kept: a shortcut is taken only where it reproduces the plain pass.
"""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loadmaster.data.collation import MicroBatch, pack, pad
from loadmaster.data.encoding import IGNORED, Ids
from loadmaster.errors import InputError
from loadmaster.models.precision import Precision
from loadmaster.step.attention import attend_per_document, documents_of
from loadmaster.step.causal import AttentionKernel
from loadmaster.step.checks import sample
from loadmaster.step.compat import attention_name, set_attention
from loadmaster.step.head import run_without_logits
from loadmaster.step.objective import Route

_LENGTHS = (7, 5)
_MOST_TOLERANCE = 0.2
_log = logging.getLogger(__name__)


def choose_route(
    model: Any,
    pad_id: int,
    precision: Precision,
    device: torch.device,
    media: MicroBatch | None = None,
    kernel: AttentionKernel = "stock",
) -> Route:
    """Leaves the model's attention set for the route it returns. With `media`, a real example, rows are not packed."""
    probe = _Probe(model, pad_id, precision, device)
    if media and model.config.is_encoder_decoder:
        probe.padded = media.cast(precision.compute).to(device)
    stock_attention = attention_name(model.config)
    model.eval()
    with precision.autocast(device):
        with torch.no_grad():
            plain = probe.logits(probe.padded)
        marked = media and "token_type_ids" in media.inputs  # The processor says which tokens are read both ways.
        if not (model.config.is_encoder_decoder or marked) and _holds(probe.sees_the_future):
            raise InputError(
                f"{model.name_or_path} lets each token see those after it, so it would read its labels.",
                "give a causal or an encoder-decoder model.",
            )
        chunked = _holds(lambda: probe.deferring_is_exact(plain))
        packable = not (media or model.config.is_encoder_decoder)
        packed = packable and _holds(lambda: probe.packing_is_exact(plain, kernel))
    model.train()
    if not packed:
        set_attention(model.config, stock_attention)
    return Route(packed=packed, chunked=chunked)


def _holds(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except torch.OutOfMemoryError:
        raise
    except Exception:  # A model that cannot take the shortcut may fail in any way; the plain route is left.
        _log.warning("a shortcut does not apply to this model", exc_info=True)
        return False


class _Probe:
    def __init__(self, model: Any, pad_id: int, precision: Precision, device: torch.device) -> None:
        self._model, self._compute = model, precision.compute
        self._tolerance = 1e-4 if precision.compute == torch.float32 else 5e-2
        encoder_decoder = model.config.is_encoder_decoder
        # Ids from the middle of the vocabulary, since special tokens lie at its ends.
        vocabulary = model.config.get_text_config(decoder=True).vocab_size
        random = np.random.default_rng(0)
        examples: list[tuple[Ids, Ids]] = []
        for length in _LENGTHS:
            ids = random.integers(vocabulary // 4, vocabulary // 2, length, dtype=np.int32)
            examples.append((ids, ids if encoder_decoder else np.insert(ids[1:], 0, IGNORED)))
        self.padded = pad(examples, pad_id, encoder_decoder).to(device)
        self.alone = pad(examples[:1], pad_id, encoder_decoder).to(device)
        self.packed = pack(examples).to(device)

    def logits(self, batch: MicroBatch) -> Tensor:
        """[labelled, vocabulary], from the model's own head."""
        logits = self._model(**batch.inputs, use_cache=False).logits
        return logits.flatten(0, 1)[batch.positions].float()

    @torch.no_grad()
    def deferring_is_exact(self, plain: Tensor) -> bool:
        deferred = run_without_logits(self._model, self.padded.inputs | {"use_cache": False})
        logits = deferred.logits(deferred.hidden[self.padded.positions])
        return bool(deferred.auxiliary_loss.isfinite()) and self._agree(logits, plain)

    def packing_is_exact(self, plain: Tensor, kernel: AttentionKernel) -> bool:
        """The logits must agree, and the second example's must not depend on the first at all.

        The second test is a gradient that is exactly zero, so low precision cannot hide a faint leak
        through a convolution or a recurrent state.
        """
        if self._compute != torch.float32:  # Through many blocks, two kernels' roundings alone differ by hundredths.
            self._tolerance = min(max(self._tolerance, self._rounding_noise(plain)), _MOST_TOLERANCE)
        attend_per_document(self._model.config, kernel)
        first = _LENGTHS[0]
        with documents_of(_LENGTHS):
            logits, influences = self._influences(self.packed, slice(first - 1, None))
        isolated = not influences[:first].any() and influences[first:].any()
        return bool(isolated) and self._agree(logits, plain)

    @torch.no_grad()
    def _rounding_noise(self, plain: Tensor) -> float:
        """How far the logits move when each embedding is off by about its last bit."""

        def nudge(module: Any, arguments: Any, output: Tensor) -> Tensor:
            noise = sample(*output.shape, device=output.device) * torch.finfo(self._compute).eps
            return (output * (1 + noise)).to(output.dtype)

        with self._model.get_input_embeddings().register_forward_hook(nudge):
            return _distance(self.logits(self.padded), plain)

    def sees_the_future(self) -> bool:
        _, influences = self._influences(self.alone, slice(0, 2))
        return bool(influences[2:].any())

    def _influences(self, batch: MicroBatch, predictions: slice) -> tuple[Tensor, Tensor]:
        """The logits of a single row, and for each of its tokens whether some predictions depend on it."""
        embedded: list[Tensor] = []

        def watch(module: Any, arguments: Any, output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()

        with self._model.get_input_embeddings().register_forward_hook(watch):
            logits = self.logits(batch)
        (gradient,) = torch.autograd.grad(logits[predictions].amax(dim=-1).sum(), embedded[0])
        return logits.detach(), gradient.flatten(0, 1).nan_to_num(0, 0, 0).any(dim=-1)[
            -batch.inputs["input_ids"].numel() :
        ]

    def _agree(self, logits: Tensor, plain: Tensor) -> bool:
        return _distance(logits, plain) <= self._tolerance


def _distance(logits: Tensor, plain: Tensor) -> float:
    """Relative to the logits' spread, since a shift of all of them changes nothing."""
    difference, spread = ((each - each.mean(dim=-1, keepdim=True)).norm() for each in (logits.float() - plain, plain))
    return (difference / spread.clamp(min=torch.finfo().tiny)).item()
