"""Which columns hold what, recognised from the first record or named by the user."""

import re
from collections.abc import Iterable
from dataclasses import replace

from loadmaster.data.attachments import MediaReader, is_media_column, kind_of_file, refusal
from loadmaster.data.formats import Format, flattened
from loadmaster.data.records import Record, column_key
from loadmaster.errors import InputError, listing, suggestion
from loadmaster.job import Job

# Column names, in order of precedence. A new spelling is added here.
_CHATS = ("messages", "conversations", "conversation")
_REQUESTS = ("instruction", "prompt", "question", "query", "problem")
_SOURCES = (*_REQUESTS, "user", "human", "input", "source", "src", "article", "document", "dialogue", "text")
_TARGETS = (
    *("output", "completion", "response", "answer", "assistant", "reply", "solution"),
    *("target", "tgt", "summary", "highlights", "translation"),
)
_CONTEXTS = ("input", "context")  # They follow a request.
_CAPTIONS = ("caption", "sentence", "transcription", "transcript", "text", "normalized_text", "description")

_ROW_NUMBERS = re.compile(r"id|idx|index|#|unnamed:_\d+|_index_level_\d+_")
_FULL_CODE = re.compile(r"[a-z]{3}_[a-z]{4}|[a-z]{2}_[a-z]{2}")
_NAME_THEM = "name the columns with --source-column and --target-column."


def header_rank(names: list[str], job: Job) -> int:
    """How sure it is that a table's row is its header: 2 if the user named it, 1 if we know it, else 0."""
    columns = {column_key(name): name for name in names}
    given = {column_key(name) for name in (job.source_column, job.target_column) if name}
    if given and given <= columns.keys():
        return 2
    languages = sum(bool(_FULL_CODE.fullmatch(key)) for key in columns) > 1
    text = _content(columns) == [columns.get("text")]
    text |= bool(_first(_CAPTIONS, columns)) and any(map(is_media_column, columns))
    return int(languages or text or bool(_first(_CHATS, columns)) or all(_known_pair(columns)))


def recognise(first: Record, job: Job, encoder_decoder: bool, media: MediaReader | None = None) -> Format:
    """The format of the records that start with `first`. `media` is for a model that takes images or clips."""
    if media is None:
        found = _of_text(first, job, encoder_decoder)
        guessed = found.source if found.source and not job.source_column and is_media_column(found.source) else ""
        if kind := kind_of_file(first.get(guessed)):  # It would learn to write captions from files' names.
            raise refusal(first, kind)
        return found
    media = replace(media, column=media.odd_column(first, job.source_column, _is_of_text))
    attached = media.columns(first)
    if not attached:
        return replace(_of_text(first, job, encoder_decoder), media=media)
    if column_key(job.source_column or "") in map(column_key, attached):
        job = replace(job, source_column=None)
    fields = {name: value for name, value in first.fields.items() if not (name in attached or is_media_column(name))}
    rest, columns = Record(first.where, fields), {column_key(name): name for name in fields}
    if not fields:
        raise InputError(f"{first.where}: found only {listing(first.fields)}.", "add a column with the text to learn.")
    if not (job.source_column or _first(_CHATS, columns)):
        prompt = None if encoder_decoder and media.kinds == ("audio",) else _first((*_REQUESTS, "input"), columns)
        target = _named(rest, job, columns, [])[1] if job.target_column else None
        if not (prompt or (all(_known_pair(columns)) and not encoder_decoder)):
            only = _content(columns) if len(_content(columns)) == 1 else [None]
            target = target or _first((*_CAPTIONS, *_TARGETS), columns) or only[0]
            if target and not isinstance(rest.value(target), list):
                return Format(target=target, media=media, captions=target != columns.get("text") or encoder_decoder)
        elif prompt and not target and not _known_pair(columns)[1] and (caption := _first(_CAPTIONS, columns)):
            job = replace(job, source_column=prompt, target_column=caption)
    return replace(_of_text(rest, job, encoder_decoder), media=media)


def _is_of_text(column: str) -> bool:
    key = column_key(column)
    return key in {*_SOURCES, *_TARGETS, *_CONTEXTS, *_CAPTIONS} or bool(_ROW_NUMBERS.fullmatch(key))


def _of_text(first: Record, job: Job, encoder_decoder: bool) -> Format:
    record = flattened(first)
    columns = {column_key(name): name for name in record.fields}
    translation = first.get("translation")
    candidates = list(translation) if isinstance(translation, dict) else _content(columns)
    source: str | None
    if job.source_column or job.target_column:
        source, target = _named(record, job, columns, candidates)
    elif isinstance(translation, dict):
        source, target = _by_position(record, job, candidates)
    elif chat := _first(_CHATS, columns):
        return Format(target=chat, chat=True)
    else:
        source, target = _unnamed(record, job, columns, candidates, encoder_decoder)
    found = Format(source=source, target=target, chat=source is None and isinstance(record.value(target), list))
    if source is None:
        if encoder_decoder and not found.chat:
            raise InputError(
                f"{record.where}: an encoder-decoder model needs a source and a target; found only {target!r}.",
                f"give data with two columns, and if need be {_NAME_THEM}",
            )
        return found
    keys = column_key(source), column_key(target)
    context = tuple(name for name in _CONTEXTS if name not in keys and keys[0] in _REQUESTS)
    return replace(found, context=context, separator="" if keys == ("prompt", "completion") else "\n")


def _first(keys: Iterable[str], columns: dict[str, str], but: str | None = None) -> str | None:
    return next((columns[key] for key in keys if key in columns and columns[key] != but), None)


def _content(columns: dict[str, str]) -> list[str]:
    if len(columns) == 2 and all(len(key) == 2 for key in columns):  # Beside one language, `id` is Indonesian.
        return list(columns.values())
    return [name for key, name in columns.items() if not _ROW_NUMBERS.fullmatch(key)]


def _known_pair(columns: dict[str, str]) -> tuple[str | None, str | None]:
    target = _first(_TARGETS, columns)
    if target is None and _first(_REQUESTS, columns):
        target = columns.get("text")
    # Elsewhere, `source` says where a text came from.
    provenance = () if target and column_key(target) in {"target", "tgt"} or len(columns) == 2 else ("source", "src")  # noqa: RUF021
    return _first((key for key in _SOURCES if key not in provenance), columns, but=target), target


def _unnamed(
    record: Record, job: Job, columns: dict[str, str], candidates: list[str], encoder_decoder: bool
) -> tuple[str | None, str]:
    source, target = _known_pair(columns)
    if source and target:
        return source, target
    if "text" in columns and not (encoder_decoder and len(candidates) == 2):
        return None, columns["text"]
    if len(candidates) == 2 and (source or target):
        other = next(name for name in candidates if name not in {source, target})
        return source or other, target or other
    if len(candidates) == 1 and (source or target) and not isinstance(record.value(candidates[0]), list):
        raise InputError(
            f"{record.where}: found only {candidates[0]!r}, which is half of a source and a target.",
            f"add the other column, or train on it as plain text with --target-column {column_key(candidates[0])}.",
        )
    return _by_position(record, job, candidates)


def _named(record: Record, job: Job, columns: dict[str, str], candidates: list[str]) -> tuple[str | None, str]:
    def find(flag: str, name: str | None) -> str | None:
        if name is not None and column_key(name) not in columns:
            raise InputError(
                f"{record.where}: {flag} is {name!r}, but the columns found are {listing(columns.values())}."
                + suggestion(name, columns.values()),
                f"give one of those as {flag}.",
            )
        return columns[column_key(name)] if name else None

    source, target = find("--source-column", job.source_column), find("--target-column", job.target_column)
    others = [name for name in candidates if name not in {source, target}]
    only_other = others[0] if len(others) == 1 else None
    if target is None:
        target = only_other or _first(_TARGETS, columns, but=source)
    elif source is None and column_key(target) != "text" and not isinstance(record.value(target), list):
        source = _first((*_REQUESTS, "input"), columns, but=target) or only_other
    if target is None or source == target:
        raise InputError(
            f"{record.where}: the source is {source!r}, but which of {listing(others)} is the target?",
            "name it with --target-column.",
        )
    return source, target


def _by_position(record: Record, job: Job, columns: list[str]) -> tuple[str | None, str]:
    """One column is text. Of several, the language flags choose, and else there must be just two."""
    if len(columns) == 1:
        return None, columns[0]
    coded = [name for name in columns if _FULL_CODE.fullmatch(column_key(name))]
    columns = coded if len(coded) == 2 else columns
    source, target = (_language_column(columns, code) for code in (job.source_lang, job.target_lang))
    others = [name for name in columns if name not in {source, target}]
    if (source and target) or len(columns) == 2:
        source = source or others.pop(0)
        return source, target or others[0]
    raise InputError(
        f"{record.where}: cannot tell the source and the target among the columns {listing(columns)}.", _NAME_THEM
    )


def _language_column(columns: list[str], code: str | None) -> str | None:
    """The column named by a code, or by its start: `en` for en_XX or eng_Latn."""
    if code is None:
        return None
    key = column_key(code)
    exact = [name for name in columns if column_key(name) == key]
    matches = exact or [name for name in columns if len(name) > 1 and key.startswith(column_key(name))]
    return matches[0] if len(matches) == 1 else None
