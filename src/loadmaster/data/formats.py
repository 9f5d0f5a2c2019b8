"""Which columns hold what, recognised from the first record or named by the user."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from loadmaster.data.examples import Chat, Example, Pair, Text, read_messages, structured
from loadmaster.data.records import Record, column_key
from loadmaster.errors import InputError, listing, suggestion
from loadmaster.job import Job


@dataclass(frozen=True, kw_only=True)
class Format:
    """The columns of one data format. With no source, the target is a whole conversation or text."""

    source: str | None = None
    target: str
    context: tuple[str, ...] = ()  # Optional columns that follow the source.
    chat: bool = False
    separator: str = "\n"

    def describe(self, first: Record) -> str:
        context = [column for column in self.context if first.get(column) is not None]
        sources = " + ".join(filter(None, (self.source, *context)))
        return f"{sources} -> {self.target}" if sources else self.target

    def example(self, record: Record, source_prefix: str = "") -> Example | None:
        """None if a cell that the example needs is empty."""
        record = _flattened(record)
        target = record.value(self.target)
        if self.source is None and not self.chat:
            text = record.as_text(target, repr(self.target))
            return Text(record.where, text) if text else None
        system = record.as_text(record.get("system") or record.get("system_prompt"), "'system'")
        if self.source is None or isinstance(record.value(self.source), list):
            return self._chat(record, system)
        parts = [record.as_text(record.value(self.source), repr(self.source))]
        parts += [record.as_text(record.get(column), repr(column)) for column in self.context]
        source, target = "\n\n".join(filter(None, parts)), record.as_text(target, repr(self.target))
        if not source or not target:
            return None
        return Pair(record.where, source_prefix + source, target, system, self.separator)

    def _chat(self, record: Record, system: str) -> Chat | None:
        prompt = read_messages(record, self.source) if self.source else []
        if self.source and not isinstance(target := record.value(self.target), list):
            turns = [{"role": "assistant", "content": record.as_text(target, repr(self.target))}]
        else:
            turns = read_messages(record, self.target)
        if not turns:
            return None
        if system and (prompt + turns)[0]["role"] != "system":
            prompt.insert(0, {"role": "system", "content": system})
        tools = structured(record, "tools", record.get("tools")) or None
        return Chat(record.where, prompt + turns, tools, first_trained=len(prompt))


# In order of precedence.
FORMATS = (
    Format(target="messages", chat=True),
    Format(target="conversations", chat=True),
    Format(target="conversation", chat=True),
    Format(source="instruction", context=("input", "context"), target="output"),
    Format(source="instruction", context=("input", "context"), target="response"),
    Format(source="prompt", target="completion", separator=""),
    Format(source="prompt", target="response"),
    Format(source="question", context=("context",), target="answer"),
    Format(source="question", context=("context",), target="response"),
    Format(source="input", target="output"),
    Format(source="source", target="target"),
    Format(source="text", target="summary"),
    Format(target="text"),
)

_ROW_NUMBERS = re.compile(r"id|idx|index|#|unnamed:_\d+|_index_level_\d+_")
_LANGUAGE_COLUMN = re.compile(r"[a-z]{3}_[a-z]{4}|[a-z]{2}(_[a-z]{2})?")
_NAME_THEM = "name the columns with --source-column and --target-column."


def names_known_columns(names: list[str], job: Job) -> bool:
    """Whether a table's row is surely its header."""
    keys = {column_key(name) for name in names}
    given = {column_key(name) for name in (job.source_column, job.target_column) if name}
    languages = len(keys) > 1 and all(map(_LANGUAGE_COLUMN.fullmatch, keys))
    return bool(given and given <= keys) or languages or any(_fits(known, keys) for known in FORMATS)


def recognise(first: Record, job: Job, encoder_decoder: bool) -> Format:
    """The format of the records that start with `first`."""
    record = _flattened(first)
    columns = {column_key(name): name for name in record.fields}
    translation = first.get("translation")
    candidates = list(translation) if isinstance(translation, dict) else _content_columns(columns)
    if job.source_column or job.target_column:
        found = _named(record, job, columns, candidates)
    else:
        known = (known for known in FORMATS if _fits(known, columns))
        usable = [each for each in known if each.source or each.chat or not encoder_decoder]
        if usable and not isinstance(translation, dict):
            found = _as_spelt(usable[0], columns)
        else:
            found = _by_position(record, job, candidates)
    if found.source is None and isinstance(record.value(found.target), list):
        found = replace(found, chat=True)
    if encoder_decoder and found.source is None and not found.chat:
        raise InputError(
            f"{record.where}: an encoder-decoder model needs a source and a target; found only {found.target!r}.",
            f"give data with two columns, and if need be {_NAME_THEM}",
        )
    return found


def _flattened(record: Record) -> Record:
    """The languages of a `translation` object count as columns."""
    translation = record.get("translation")
    return Record(record.where, record.fields | translation) if isinstance(translation, dict) else record


def _content_columns(columns: dict[str, str]) -> list[str]:
    # Beside one language, `id` is Indonesian.
    if len(columns) == 2 and all(map(_LANGUAGE_COLUMN.fullmatch, columns)):
        return list(columns.values())
    return [name for key, name in columns.items() if not _ROW_NUMBERS.fullmatch(key)]


def _fits(known: Format, keys: Iterable[str]) -> bool:
    return {known.source or known.target, known.target} <= set(keys)


def _as_spelt(known: Format, columns: dict[str, str]) -> Format:
    """A known format with the file's own spelling of its columns."""
    return replace(known, source=columns.get(known.source or ""), target=columns[known.target])


def _named(record: Record, job: Job, columns: dict[str, str], candidates: list[str]) -> Format:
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
    if source is None and len(others) == 1 and not isinstance(record.value(target or ""), list):
        source = others[0]
    if target is None and len(others) == 1:
        target = others[0]
    if target is None or source == target:
        raise InputError(
            f"{record.where}: the source is {source!r}, but which of {listing(others)} is the target?",
            "name it with --target-column.",
        )
    same = (each for each in FORMATS if _as_keys(source, target) == (each.source, each.target))
    return Format(source=source, target=target, separator=next((each.separator for each in same), "\n"))


def _as_keys(source: str | None, target: str) -> tuple[str | None, str]:
    return source and column_key(source), column_key(target)


def _by_position(record: Record, job: Job, columns: list[str]) -> Format:
    """One column is text. Of several, the language flags choose, and else there must be just two."""
    if len(columns) == 1:
        key = column_key(columns[0])
        halves = (known for known in FORMATS if known.source and key in {known.source, known.target} - {"text"})
        if half := next(halves, None):
            raise InputError(
                f"{record.where}: found only {columns[0]!r}, which is half of {half.source} and {half.target}.",
                f"add the other column, or train on it as plain text with --target-column {key}.",
            )
        return Format(target=columns[0])
    languages = [name for name in columns if _LANGUAGE_COLUMN.fullmatch(column_key(name))]
    if len(languages) == 2 and all("_" in column_key(name) for name in languages):
        columns = languages
    source, target = (_language_column(columns, code) for code in (job.source_lang, job.target_lang))
    others = [name for name in columns if name not in {source, target}]
    if (source and target) or len(columns) == 2:
        source = source or others.pop(0)
        return Format(source=source, target=target or others[0])
    raise InputError(
        f"{record.where}: cannot tell the source and the target among the columns {listing(columns)}.",
        _NAME_THEM,
    )


def _language_column(columns: list[str], code: str | None) -> str | None:
    """The column named by a code, or by its start: `en` for en_XX or eng_Latn."""
    if code is None:
        return None
    key = column_key(code)
    exact = [name for name in columns if column_key(name) == key]
    matches = exact or [name for name in columns if len(name) > 1 and key.startswith(column_key(name))]
    return matches[0] if len(matches) == 1 else None
