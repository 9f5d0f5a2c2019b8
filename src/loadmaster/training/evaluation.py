"""Held-out loss, and BLEU and chrF for encoder-decoders. Ranks exchange sums and text, never logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from loadmaster.data.batching.collation import MicroBatch
from loadmaster.data.batching.feed import Feed
from loadmaster.data.media.transcripts import word_error_rate
from loadmaster.parallel.collectives import gather
from loadmaster.parallel.engine import Engine
from loadmaster.training.events import Evaluation

_EXAMPLES_DIVIDED_AT_ONCE = 512
_PASSES_AT_ONCE = 16  # Enough to keep a pipeline busy.
# BLEU's usual tokenizer needs spaces between words.
_BLEU_TOKENIZERS = dict.fromkeys(("zh", "zho", "cmn", "yue"), "zh") | dict.fromkeys(
    ("ja", "jpn", "th", "tha", "km", "khm", "lo", "lao", "my", "mya"), "char"
)


@dataclass(frozen=True)
class Evaluator:
    engine: Engine
    feed: Feed
    translator: "Translator | None"
    after_pass: Callable[[], None]

    @torch.no_grad()
    def evaluate(self, step: int, between: Callable[[], None]) -> Evaluation:
        """Before training, at step 0, only the loss is taken. All ranks call `between` together, now and then."""
        translator = self.translator if step else None
        examples, objective = self.feed.examples, self.engine.objective
        summed = torch.zeros((), device=objective.device, dtype=torch.float64)
        outputs: dict[int, str] = {}
        objective.eval()
        for start in range(0, len(examples), _EXAMPLES_DIVIDED_AT_ONCE):
            between()
            groups, counted = self.feed.turns(np.arange(start, min(start + _EXAMPLES_DIVIDED_AT_ONCE, len(examples))))
            for first in range(0, len(groups), _PASSES_AT_ONCE):
                batches = [self.feed.collate(group) for group in groups[first : first + _PASSES_AT_ONCE]]
                for place, (batch, loss) in enumerate(zip(batches, self.engine.score(batches), strict=True), first):
                    texts = translator.generate(batch) if translator else []
                    if place < counted:
                        summed += loss
                        outputs |= zip(groups[place].tolist(), texts, strict=False)
                    self.after_pass()
        objective.train()
        sums, by_rank = zip(*gather((summed.item(), outputs)), strict=True)
        mean = sum(sums) / int(examples.labelled.sum())
        if not translator or self.engine.context.rank != 0:
            return Evaluation(step=step, loss=mean)
        outputs = {index: text for texts in by_rank for index, text in texts.items()}
        texts, references = list(outputs.values()), [examples.reference(index) for index in outputs]
        bleu, chrf = translator.score(texts, references)
        wer = word_error_rate(texts, references) if examples.has_clips else None
        return Evaluation(step=step, loss=mean, bleu=bleu, chrf=chrf, wer=wer)


class Translator:
    """Generates with the model's own settings, without sampling."""

    def __init__(self, engine: Engine, tokenizer: Any, max_tokens: int, target_lang: str | None) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._language = (target_lang or "").lower().partition("_")[0]

    def generate(self, batch: MicroBatch) -> list[str]:
        objective = self._engine.objective
        inputs = batch.cast(objective.precision.compute).to(objective.device).inputs
        inputs = {name: tensor for name, tensor in inputs.items() if name != "labels"}
        generated = self._engine.generate(
            **inputs, max_new_tokens=self._max_tokens, do_sample=False, num_return_sequences=1
        )
        return self._tokenizer.batch_decode(generated, skip_special_tokens=True)

    def score(self, outputs: list[str], references: list[str]) -> tuple[float, float]:
        from sacrebleu.metrics import BLEU, CHRF

        bleu = BLEU(tokenize=_BLEU_TOKENIZERS.get(self._language), force=True)
        return bleu.corpus_score(outputs, [references]).score, CHRF().corpus_score(outputs, [references]).score


def generate_target_language(model: Any, tokenizer: Any) -> None:
    """Make generation open with the target's language code, wherever training puts it."""
    first, *_, last = tokenizer(text_target="")["input_ids"]
    if first != tokenizer.eos_token_id:  # NLLB, M2M100 and mBART-50 start their labels with the code.
        model.generation_config.forced_bos_token_id = first
    elif last != tokenizer.eos_token_id:  # mBART ends them with it, and moves it to the decoder's start.
        model.generation_config.decoder_start_token_id = last
