"""Language codes, for tokenizers such as NLLB's, M2M100's and mBART's that mark each side with one."""

import re
from collections.abc import Sequence
from typing import Any

from loadmaster.config.errors import InputError, suggestion
from loadmaster.config.job import Job
from loadmaster.data.readers.records import column_key
from loadmaster.data.schema.formats import Format

_CODE_TOKEN = re.compile(r"__(\w{2,8})__|([a-z]{2,3}_[A-Za-z]{2,4})")


def set_languages(tokenizer: Any, job: Job, columns: Format) -> tuple[str, str] | None:
    """Set the tokenizer's two codes from the flags or the column names. None if it uses no codes."""
    codes = _codes(tokenizer)
    if not codes:
        return None
    source = _choose(codes, "--source-lang", job.source_lang, columns.source)
    target = _choose(codes, "--target-lang", job.target_lang, columns.target)
    use_languages(tokenizer, (source, target))
    return source, target


def use_languages(tokenizer: Any, languages: Sequence[str]) -> None:
    tokenizer.src_lang, tokenizer.tgt_lang = languages
    tokenizer.init_kwargs.update(src_lang=languages[0], tgt_lang=languages[1])  # What save_pretrained writes.


def _codes(tokenizer: Any) -> dict[str, str]:
    if not hasattr(tokenizer, "src_lang"):
        return {}
    matches = map(_CODE_TOKEN.fullmatch, tokenizer.get_added_vocab())
    codes = getattr(tokenizer, "lang_code_to_id", None) or [match[1] or match[2] for match in matches if match]
    return {column_key(code): code for code in codes}


def _choose(codes: dict[str, str], flag: str, given: str | None, column: str | None) -> str:
    name = given or column or ""
    if column_key(name) in codes:
        return codes[column_key(name)]
    starting = [code for key, code in codes.items() if key.startswith(column_key(name)[:3])]
    found = f"{flag} {given!r}" if given else f"the column name {column!r}"
    raise InputError(
        f"this model marks each text with a language code, and {found} is not one of its {len(codes)} codes."
        + suggestion(name, starting or codes.values()),
        f"give {flag} with a code such as {(starting or list(codes.values()))[0]}.",
    )
