"""Transcripts: the language and task that open them, and their score."""

import re
import unicodedata
from typing import Any

from loadmaster.config.errors import InputError, Log, suggestion
from loadmaster.config.job import Job


def set_spoken_language(tokenizer: Any, job: Job, multilingual: bool, log: Log) -> None:
    """Set the language and task that open a transcript, for tokenizers such as Whisper's."""
    if not (hasattr(tokenizer, "set_prefix_tokens") and multilingual):
        return
    spoken, written = (
        _spoken_code(tokenizer, *each)
        for each in (("--source-lang", job.source_lang), ("--target-lang", job.target_lang))
    )
    language = spoken or written or tokenizer.language
    if language is None:
        log("no language is given, so transcripts are not marked with one. --target-lang en would mark them.")
        return
    if spoken and written not in {None, spoken, "en"}:
        raise InputError(
            f"this model translates speech into English only, but --target-lang is {job.target_lang}.",
            "give only --target-lang, with the language that it should write.",
        )
    task = "translate" if spoken and written not in {None, spoken} else "transcribe"
    task = task if spoken or written else tokenizer.task or task
    tokenizer.set_prefix_tokens(language=language, task=task)
    tokenizer.init_kwargs.update(language=language, task=task)


def generate_as_transcribed(generation_config: Any, tokenizer: Any) -> None:
    """Make generation open with the tokens that the transcripts opened with."""
    if not hasattr(tokenizer, "set_prefix_tokens"):
        return
    if tokenizer.language and getattr(generation_config, "lang_to_id", None):
        generation_config.language, generation_config.task = tokenizer.language, tokenizer.task or "transcribe"
        generation_config.forced_decoder_ids = None
    else:
        generation_config.forced_decoder_ids = [list(each) for each in enumerate(tokenizer.prefix_tokens)][1:]


def _spoken_code(tokenizer: Any, flag: str, given: str | None) -> str | None:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    if given is None:
        return None
    name = given.strip().lower()
    code = TO_LANGUAGE_CODE.get(name) or re.split("[-_]", name)[0]
    if code not in LANGUAGES or f"<|{code}|>" not in tokenizer.get_vocab():
        raise InputError(
            f"{flag} {given!r} is not a language of this model.{suggestion(name, TO_LANGUAGE_CODE)}",
            "give a name or a code, such as french or fr.",
        )
    return code


def word_error_rate(outputs: list[str], references: list[str]) -> float:
    """Compute the word error rate in percent, with case and punctuation left out."""
    import jiwer

    def words(text: str) -> str:
        return " ".join("".join(each for each in text.casefold() if unicodedata.category(each)[0] != "P").split())

    return 100 * jiwer.wer(list(map(words, references)), list(map(words, outputs)))
