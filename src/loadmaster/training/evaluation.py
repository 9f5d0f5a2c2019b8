"""Held-out loss, and BLEU and chrF for encoder-decoders. Ranks exchange sums and text, never logits."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from loadmaster.data.collation import MicroBatch
from loadmaster.data.feed import Feed
from loadmaster.data.store import Indices
from loadmaster.data.transcripts import word_error_rate
from loadmaster.step.objective import Objective
from loadmaster.training.events import Evaluation
from loadmaster.training.group import gather

_EXAMPLES_DIVIDED_AT_ONCE = 2048
# BLEU's usual tokenizer needs spaces between words.
_BLEU_TOKENIZERS = dict.fromkeys(("zh", "zho", "cmn", "yue"), "zh") | dict.fromkeys(
    ("ja", "jpn", "th", "tha", "km", "khm", "lo", "lao", "my", "mya"), "char"
)


class Evaluator:
    def __init__(
        self,
        objective: Objective,
        feed: Feed,
        translator: "Translator | None",
        after_pass: Callable[[], None],
    ) -> None:
        self._objective = objective
        self._feed = feed
        self._translator = translator
        self._after_pass = after_pass

    @torch.no_grad()
    def evaluate(self, step: int) -> Evaluation:
        """Before training, at step 0, only the loss is taken."""
        translator = self._translator if step else None
        examples = self._feed.examples
        summed = torch.zeros((), device=self._objective.device, dtype=torch.float64)
        outputs: dict[int, str] = {}
        self._objective.eval()
        for group in self._groups():
            batch = self._feed.collate(group)
            summed += self._objective(batch)
            if translator:
                outputs |= zip(group.tolist(), translator.generate(batch), strict=True)
            self._after_pass()
        self._objective.train()
        sums, by_rank = zip(*gather((summed.item(), outputs)), strict=True)
        loss = sum(sums) / int(examples.labelled.sum())
        if not translator or self._feed.rank != 0:
            return Evaluation(step=step, loss=loss)
        outputs = {index: text for texts in by_rank for index, text in texts.items()}
        texts, references = list(outputs.values()), [examples.reference(index) for index in outputs]
        bleu, chrf = translator.score(texts, references)
        wer = word_error_rate(texts, references) if examples.has_clips else None
        return Evaluation(step=step, loss=loss, bleu=bleu, chrf=chrf, wer=wer)

    def _groups(self) -> Iterator[Indices]:
        count = len(self._feed.examples)
        for start in range(0, count, _EXAMPLES_DIVIDED_AT_ONCE):
            yield from self._feed.groups(np.arange(start, min(start + _EXAMPLES_DIVIDED_AT_ONCE, count)))


class Translator:
    """Generates with the model's own settings, without sampling."""

    def __init__(self, objective: Objective, tokenizer: Any, most_tokens: int, target_lang: str | None) -> None:
        self._objective = objective
        self._tokenizer = tokenizer
        self._most_tokens = most_tokens
        self._language = (target_lang or "").lower().partition("_")[0]

    def generate(self, batch: MicroBatch) -> list[str]:
        objective = self._objective
        inputs = batch.cast(objective.precision.compute).to(objective.device).inputs
        with objective.precision.autocast(objective.device):
            generated = objective.model.generate(
                **{name: each for name, each in inputs.items() if name != "labels"},
                max_new_tokens=self._most_tokens,
                do_sample=False,
                num_return_sequences=1,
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
