"""Which columns hold what, recognised from the first record or named by the user."""

import functools
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

from loadmaster.config.errors import InputError, listing, suggestion
from loadmaster.config.job import Job
from loadmaster.data.media.attachments import MediaReader, is_media_column, kind_of_file, refusal
from loadmaster.data.readers.records import Record, column_key, is_turn, leaf_name, words_of
from loadmaster.data.schema.formats import Format, flattened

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

# Columns that judge a text. `labels.py` decides by their values what to do with them.
_ANSWER = r"(response|answer|output|completion|reply|summary|text|message|conversation|solution|code|translation)s?"
_NO_METADATA = r"(?!(at|by|on|date|time|reasons?|count|model|source|ids?|(\w+_)?(scores?|ratings?|rewards?))$)\w+"
_CHOSEN = re.compile(
    rf"chosen_{_NO_METADATA}|"
    rf"({_ANSWER}_)?(chosen|preferred|accepted|winner|winning|good|better|positive|pos)(_{_ANSWER})?"
    rf"|(correct|right|best)_{_ANSWER}|{_ANSWER}_[jw]"
)
_REJECTED = re.compile(
    rf"rejected_{_NO_METADATA}|"
    rf"({_ANSWER}_)?(reject(ed)?|(non|not|un|dis|less)_?preferred|loser|losing|bad|worse|(hard_)?negatives?|neg)"
    rf"(_{_ANSWER})?(_?\d+)?|(incorrect|wrong|worst|hallucinated)_{_ANSWER}|{_ANSWER}_[kl]"
)
_LABELS = re.compile(
    r"(\w+_)?labels?(_?\d+|_text|_names?|_ids?)?|class(es|_id|_name|_index)?|sentiment|polarity|intent|emotion|stars"
    r"|is_(duplicate|spam|toxic|paraphrase|sarcastic)|spam|toxic"
)
_SCORES = re.compile(r"(\w+_)?(score|rating|reward)s?|rank|grade|quality|helpfulness|similarity|relevance")
_CATEGORIES = ("category", "topic", "genre", "tag", "tags")

# Words that mark a table's first row as its header, beside those above.
_HEADER_WORDS = """
    system history tools id index name title body content word phrase term definition meaning original simplified
    simple complex correct corrected incorrect wrong formal informal before after left right front back first second
    column col field expected ideal gold reference request message customer agent bot model comment review tweet email
    subject headline abstract passage paragraph story code sql command premise hypothesis anchor lang language
    frage antwort pregunta respuesta pergunta resposta domanda risposta réponse vraag antwoord вопрос ответ
    问题 答案 回答 输入 输出 質問 질문 답변
    afrikaans amharic arabic bengali bulgarian catalan chinese croatian czech danish dutch english estonian filipino
    finnish french german greek gujarati hausa hebrew hindi hungarian icelandic indonesian irish italian japanese
    kannada kazakh korean latin latvian lithuanian malay malayalam marathi nepali norwegian persian polish portuguese
    punjabi romanian russian serbian slovak slovenian somali spanish swahili swedish tagalog tamil telugu thai turkish
    ukrainian urdu vietnamese welsh yoruba zulu deutsch englisch français anglais español inglés
    af am ar bg bn ca cs cy da de el en es et fa fi fr ga gu ha he hi hr hu is it ja kk kn ko lt lv ml mr ms nb ne nl
    no pa pl pt ro ru sk sl so sr sv sw ta te th tl tr uk ur vi yo zh zu
    ara ces deu eng fra hin ita jpn kor nld pol por rus spa swa tur ukr vie zho
"""
_COLUMN_WORDS = frozenset((*_HEADER_WORDS.split(), *_CHATS, *_SOURCES, *_TARGETS, *_CONTEXTS, *_CAPTIONS))

_ROW_NUMBERS = re.compile(r"id|idx|index|#|unnamed:_\d+|_index_level_\d+_")
_SPLIT = re.compile(r"((data|dataset)_)?(split|set|subset|partition)(_name)?")
_METADATA = re.compile(
    r"(source|page|doc|document|article|file)_?(url|uri|link|path|name|id)|url|uri|(perma)?link|href|path|file|[ug]uid"
    r"|((pub|publish|publication|crawl)_?)?(date|datetime|timestamp)|(created|updated|published|modified)(_?(at|on))?"
)
_FULL_CODE = re.compile(r"[a-z]{3}_[a-z]{4}|[a-z]{2}_[a-z]{2}")
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_NAME_THEM = "name the columns with --source-column and --target-column."


def header_score(names: list[str], job: Job) -> int:
    """Score how sure it is that a table's row is its header: 2 if the user named it, 1 if we know it, else 0."""
    columns = {column_key(name): name for name in names}
    given = {column_key(name) for name in (job.source_column, job.target_column) if name}
    if given and given <= columns.keys():
        return 2
    languages = sum(bool(_FULL_CODE.fullmatch(key)) for key in columns) > 1
    text = content_columns(names) == [columns.get("text")]
    text |= bool(_first(_CAPTIONS, columns)) and any(map(is_media_column, columns))
    judged = any(map(is_rejected, names)) and any(map(is_chosen, names))
    labelled = any(map(is_label, names)) and bool(_first((*_SOURCES, *_CAPTIONS), columns))
    return int(languages or text or judged or labelled or response_column(names) is not None)


def is_usual_name(name: str) -> bool:
    """Say whether people call columns so, as with `English word`, `sentence2` or `Q`."""
    key = column_key(name)
    if is_annotation(name) or is_media_column(name) or _ROW_NUMBERS.fullmatch(key) or _FULL_CODE.fullmatch(key):
        return not re.search(r"\s.*\s", name)
    words = [word for word in words_of(name) if not word.isdecimal()]
    return bool(words) and all(
        {word, word.removesuffix("s")} & _COLUMN_WORDS or (len(word) == 1 and word.isascii()) for word in words
    )


def is_chosen(name: str) -> bool:
    return bool(_CHOSEN.fullmatch("_".join(words_of(name))))


def is_rejected(name: str) -> bool:
    return bool(_REJECTED.fullmatch("_".join(words_of(name))))


def is_label(name: str) -> bool:
    return bool(_LABELS.fullmatch(column_key(name)))


def is_score(name: str) -> bool:
    return bool(_SCORES.fullmatch(column_key(name)))


def is_category(name: str) -> bool:
    return column_key(name) in _CATEGORIES


@functools.lru_cache(maxsize=4096)
def is_split(name: str) -> bool:
    return bool(_SPLIT.fullmatch(leaf_name(name)))


def is_annotation(name: str) -> bool:
    """Say whether a column is about a text, or is one of two rival texts."""
    return is_label(name) or is_score(name) or is_chosen(name) or is_rejected(name) or is_category(name)


def opens_conversation(turns: list[Any]) -> bool:
    """Distinguish a whole conversation from the turns that answer a prompt."""
    first = turns[0] if turns and isinstance(turns[0], dict) else {}
    return str(first.get("role") or first.get("from")).casefold() in {"system", "developer", "user", "human"}


def content_columns(names: Iterable[str]) -> list[str]:
    columns = {column_key(name): name for name in names}
    if len(columns) == 2 and all(len(key) == 2 for key in columns):  # Beside one language, `id` is Indonesian.
        return list(columns.values())
    return [name for key, name in columns.items() if not _ROW_NUMBERS.fullmatch(key)]


def response_column(names: Iterable[str]) -> str | None:
    """Find the conversation, or the target of a source and a target, by the names that we know."""
    columns = {column_key(name): name for name in names}
    source, target = _known_pair(columns)
    return _first(_CHATS, columns) or (target if source else None)


def prompt_column(names: Collection[str], target: str) -> str | None:
    """Find what a given target answers: a column of a known name, or the only other one."""
    columns = {column_key(name): name for name in names}
    source, usual_target = _known_pair(columns)
    if source and usual_target == target:
        return source
    others = [name for name in content_columns(names) if name != target and not is_annotation(name)]
    known = [*_REQUESTS, "input"]
    if is_annotation(target) or column_key(target) in _TARGETS:
        known += [key for key in (*_SOURCES, *_CHATS, "sentence") if key not in {"source", "src"}]
    others = [name for name in others if column_key(name) not in {"system", "system_prompt", "tools"}]
    if _document_column([*others, target]) == target and not is_annotation(target):
        others = []
    if len(content := content_columns(names)) == 2 and is_category(content[0]) and content[0] != target:
        others = content[:1]  # As `topic` before `essay`.
    return _first(known, columns, but=target) or (others[0] if len(others) == 1 else None)


def recognise(first: Record, job: Job, encoder_decoder: bool, media: MediaReader | None = None) -> Format:
    """Find the format of the records that start with `first`. `media` is for a model that takes images or clips."""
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
            content = content_columns(fields)
            target = target or _first((*_CAPTIONS, *_TARGETS), columns) or (content[0] if len(content) == 1 else None)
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
    candidates = list(translation) if isinstance(translation, dict) else content_columns(record.fields)
    source: str | None
    if job.source_column or job.target_column:
        source, target = _named(record, job, columns, candidates)
        if not job.source_column and column_key(target) in _CHATS and _LIST_OF_OBJECTS.match(str(record.value(target))):
            return Format(target=target, chat=True)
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


def _document_column(names: list[str]) -> str | None:
    """Find the one column beside metadata such as a URL or a date, unless its name makes it half of a task."""
    rest = [name for name in names if not _METADATA.fullmatch(column_key(name))]
    halves = {*_SOURCES, *_TARGETS} - {"article", "document", "dialogue", "text", "summary", "highlights"}
    return rest[0] if len(rest) == 1 and len(names) > 1 and column_key(rest[0]) not in halves else None


def _known_pair(columns: dict[str, str]) -> tuple[str | None, str | None]:
    target = _first(_TARGETS, columns)
    if target is None and _first(_REQUESTS, columns):
        target = columns.get("text")
    # Elsewhere, `source` says where a text came from.
    provenance = () if column_key(target or "") in {"target", "tgt"} or len(columns) == 2 else ("source", "src")
    return _first((key for key in _SOURCES if key not in provenance), columns, but=target), target


def _unnamed(
    record: Record, job: Job, columns: dict[str, str], candidates: list[str], encoder_decoder: bool
) -> tuple[str | None, str]:
    source, target = _known_pair(columns)
    if source and target:
        return source, target
    if "text" in columns and not (encoder_decoder and len(candidates) == 2):
        return None, columns["text"]
    if document := _document_column(candidates):
        return None, document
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
    elif source is None and column_key(target) != "text":
        source = _source_of(record, target, candidates)
    if target is None or source == target:
        raise InputError(
            f"{record.where}: the source is {source!r}, but which of {listing(others)} is the target?",
            "name it with --target-column.",
        )
    return source, target


def _source_of(record: Record, target: str, candidates: list[str]) -> str | None:
    source, value = prompt_column(candidates, target), record.value(target)
    if isinstance(value, list):  # A whole conversation, unless another column leads up to it.
        prompt = record.get(source) if source and column_key(target) not in _CHATS else None
        continues = isinstance(prompt, list) and any(map(is_turn, prompt)) and value[: len(prompt)] != prompt
        return source if continues or (prompt and not opens_conversation(value)) else None
    if source is None and len(candidates) > 1 and (is_label(target) or is_score(target)):
        raise InputError(
            f"{record.where}: the target is {target!r}, but which of "
            f"{listing(name for name in candidates if name != target)} is the source?",
            "name it with --source-column.",
        )
    return source


def _by_position(record: Record, job: Job, columns: list[str]) -> tuple[str | None, str]:
    """Choose columns by position. One is text. Of several, the language flags choose, or there must be just two."""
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
    """Return the column named by a code, or by its start: `en` for en_XX or eng_Latn."""
    if code is None:
        return None
    key = column_key(code)
    exact = [name for name in columns if column_key(name) == key]
    matches = exact or [name for name in columns if len(name) > 1 and key.startswith(column_key(name))]
    return matches[0] if len(matches) == 1 else None


Recognise = Callable[[Record, Job, bool, MediaReader | None], Format]  # A task's choice of columns, as `recognise`.
