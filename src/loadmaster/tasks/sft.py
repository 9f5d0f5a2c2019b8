"""Supervised fine-tuning: the cross-entropy of the responses, and BLEU, chrF and WER for encoder-decoders."""

import functools
from typing import Any

from torch import Tensor
from transformers import AutoTokenizer

from loadmaster.config.job import Job
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.data.columns import recognise
from loadmaster.data.languages import use_languages
from loadmaster.data.media.attachments import MediaReader
from loadmaster.data.media.transcripts import generate_as_transcribed, word_error_rate
from loadmaster.data.readers.records import Record
from loadmaster.data.schema.formats import Format
from loadmaster.data.store import Examples, Indices
from loadmaster.data.summary import DataSummary
from loadmaster.tasks.task import ForwardPass, Task, TextMetrics

# BLEU's usual tokenizer needs spaces between words.
_BLEU_TOKENIZERS = dict.fromkeys(("zh", "zho", "cmn", "yue"), "zh") | dict.fromkeys(
    ("ja", "jpn", "th", "tha", "km", "khm", "lo", "lao", "my", "mya"), "char"
)


class SupervisedFineTuning(Task):
    def columns(self, first: Record, job: Job, encoder_decoder: bool, media: MediaReader | None) -> Format:
        return recognise(first, job, encoder_decoder, media)

    def model_class(self, source: ModelSource, media: bool) -> Any:
        return source.auto_class(media)

    def loss(self, forward: ForwardPass) -> Tensor:
        return forward.cross_entropy()

    def count(self, examples: Examples) -> Indices:
        return examples.labelled

    def text_metrics(self, model: Any, job: Job, tokenizer: str, summary: DataSummary) -> TextMetrics | None:
        if not model.config.is_encoder_decoder:
            return None
        loaded = AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=job.trust_remote_code)
        generate_as_transcribed(model.generation_config, loaded)
        if summary.languages:
            use_languages(loaded, summary.languages)
            _generate_target_language(model, loaded)
        language = summary.languages[1] if summary.languages else job.target_lang or summary.target_column or ""
        return functools.partial(_score, loaded, language.lower().partition("_")[0])


TASK = SupervisedFineTuning()


def _score(tokenizer: Any, language: str, generated: dict[int, list[int]], examples: Examples) -> dict[str, float]:
    from sacrebleu.metrics import BLEU, CHRF

    texts = tokenizer.batch_decode(list(generated.values()), skip_special_tokens=True)
    references = list(map(examples.reference, generated))
    scorers = {"bleu": BLEU(tokenize=_BLEU_TOKENIZERS.get(language), force=True), "chrf": CHRF()}
    scores = {name: scorer.corpus_score(texts, [references]).score for name, scorer in scorers.items()}
    return scores | ({"wer": word_error_rate(texts, references)} if examples.has_clips else {})


def _generate_target_language(model: Any, tokenizer: Any) -> None:
    """Make generation open with the target's language code, wherever training puts it."""
    first, *_, last = tokenizer(text_target="")["input_ids"]
    if first != tokenizer.eos_token_id:  # NLLB, M2M100 and mBART-50 start their labels with the code.
        model.generation_config.forced_bos_token_id = first
    elif last != tokenizer.eos_token_id:  # mBART ends them with it, and moves it to the decoder's start.
        model.generation_config.decoder_start_token_id = last
