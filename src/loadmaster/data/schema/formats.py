"""From a record to an example, given which columns hold what."""

import functools
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from loadmaster.config.errors import InputError, excerpt, listing
from loadmaster.data.media.attachments import MARK, MediaReader, kind_of_part, place, refusal
from loadmaster.data.readers.records import Record, column_key, is_turn
from loadmaster.data.schema.examples import Chat, Example, Text, Turn
from loadmaster.data.schema.messages import (
    REASONING_COLUMNS,
    MessageReader,
    is_structured,
    link_tool_results,
    text_turn,
)

_OPTIONS = "chat_template_kwargs"
_CHAT_COLUMNS = ("system", "system_prompt", "history", "tools", "functions", _OPTIONS)
_SETTING = re.compile(r"\s*[\w.-]*\s*", re.ASCII)  # A column named `reasoning` may only say "on" or "high".


@dataclass(frozen=True, kw_only=True)
class Format:
    """The columns that hold an example. With no source, the target is a whole conversation or text."""

    source: str | None = None
    target: str
    context: tuple[str, ...] = ()  # Optional columns that follow the source.
    chat: bool = False
    separator: str = "\n"
    media: MediaReader | None = None  # For a model that takes images or clips.
    captions: bool = False  # The target is about an attachment, and there is no other source.
    reasons: bool = True  # A column of reasoning beside a pair belongs to the response.
    find_response: Callable[[tuple[str, ...]], str | None] | None = None  # Among the columns beside a conversation.

    def describe(self, first: Record) -> str:
        record = flattened(first)
        if answered := self._as_prompt_and_response(record):
            return answered.describe(record)
        context = [column for column in self.context if record.has(column)]
        attached = list(self.media.columns(record)) if self.media else []
        sources = " + ".join(filter(None, (*attached, self.source, *context)))
        beside, others = self._other_columns(record)
        unused = others if self.source or self.chat or attached else beside + others
        reasoning = self._reasoning_column(record, others)
        targets = " + ".join(filter(None, (reasoning, self.target)))
        unused = tuple(name for name in unused if name != reasoning)
        return (f"{sources} -> " if sources else "") + targets + (f" (unused: {listing(unused)})" if unused else "")

    def matches(self, record: Record) -> bool:
        return all(map(flattened(record).has, filter(None, (self.source, self.target))))

    def example(self, record: Record, source_prefix: str = "") -> Example | None:
        """Read a record as an example. Return None if a cell that the example needs is empty."""
        record = flattened(record)
        if record.get("translation") is None and record.has("translation") and not self.matches(record):
            return None
        if self.chat and (answered := self._as_prompt_and_response(record)):
            return answered.example(record, source_prefix)
        beside, others = self._other_columns(record)
        target = record.value(self.target)
        if self.source is None and not self.chat:
            text = record.as_text(target, repr(self.target))
            if not (self.captions or (self.media and self.media.read(record, [])[0])):
                return Text(record.where, text, _filled(record, beside + others)) if text else None
            chat = self._pair(record, source_prefix, text) if text else None
        elif self.chat or isinstance(target, list) or (self.source and isinstance(record.value(self.source), list)):
            chat = self._conversation(record, source_prefix)
        else:
            request, text = self._request(record), record.as_text(target, repr(self.target))
            chat = self._pair(record, source_prefix + request, text) if request and text else None
        if chat is None:
            return None
        if beside:
            _read_chat_columns(record, chat, beside)
        if others:
            if (column := self._reasoning_column(record, others)) and _add_reasoning(record, chat, column):
                others = tuple(name for name in others if name != column)
            chat.unused += _filled(record, others)
        if self.media or chat.separator is None:
            self._attach(record, chat)
            _order_results(chat)
            _trim_to_responses(chat)
        return None if self.captions and not chat.attachments else chat

    def _other_columns(self, record: Record) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Return the columns that a conversation takes in, and those that nothing does."""
        attached = self.media.columns(record) if self.media else ()
        return _other_columns(tuple(record.fields), (self.source or "", self.target, *self.context, *attached))

    def _as_prompt_and_response(self, record: Record) -> "Format | None":
        """Return the format of a prompt and its target, if the turns end on a request and a response is beside them."""
        if self.source or not (self.chat and self.find_response):
            return None
        column = self.find_response(self._other_columns(record)[1])
        if column is None or record.get(column) is None:
            return None
        turns = MessageReader(record).turns(self.target, trained=False)
        return replace(self, source=self.target, target=column) if turns and turns[-1].role != "assistant" else None

    def _reasoning_column(self, record: Record, others: tuple[str, ...]) -> str | None:
        for name in _reasoning_columns(others) if self.reasons and self.source else ():
            if isinstance(value := record.get(name), str) and not _SETTING.fullmatch(value):
                return name
        return None

    def _request(self, record: Record) -> str:
        assert self.source is not None
        request = record.as_text(record.value(self.source), repr(self.source))
        for column in self.context:
            if (value := record.get(column)) is not None and (text := record.as_text(value, repr(column))):
                request = f"{request}\n\n{text}" if request else text
        return request

    def _pair(self, record: Record, request: str, response: str) -> Chat:
        return Chat(record.where, [Turn("user", request), text_turn("assistant", response, True)], self.separator)

    def _conversation(self, record: Record, source_prefix: str) -> Chat | None:
        reader, prompt = MessageReader(record), []
        if self.source and (self.chat or isinstance(record.value(self.source), list)):
            prompt = reader.turns(self.source, trained=False)
            reader.unused += _filled(record, self.context)
        elif self.source and (request := self._request(record)):
            prompt = [Turn("user", request)]
        if self.source and not (isinstance(target := record.value(self.target), list) or is_turn(target)):
            text = record.as_text(target, repr(self.target))
            turns = [text_turn("assistant", text, True)] if text else []
        else:
            turns = reader.turns(self.target, trained=True)
        if not turns:
            return None
        if len(prompt) == 1 and any((turn.role, turn.text) == prompt[0][:2] for turn in turns):
            prompt = []  # The target repeats it.
        elif [turn[:2] for turn in turns[: len(prompt)]] == [turn[:2] for turn in prompt]:
            turns = turns[len(prompt) :]
        turns = link_tool_results(prompt + turns)
        if source_prefix and (first := _first_request(turns)) is not None:
            turns[first] = turns[first]._replace(text=source_prefix + turns[first].text)
        return Chat(record.where, turns, unused=tuple(reader.unused))

    def _attach(self, record: Record, chat: Chat) -> None:
        parts = [part for turn in chat.turns for part in turn.parts]
        if self.media is None:
            for kind in filter(None, map(kind_of_part, parts)):
                raise refusal(record, kind)
            return
        first = len(chat.turns) - 2 if chat.separator is not None else _first_request(chat.turns) or 0
        texts, chat.attachments = place(
            record, [turn.text for turn in chat.turns], first, *self.media.read(record, parts)
        )
        chat.turns = [turn._replace(text=text, parts=()) for turn, text in zip(chat.turns, texts, strict=True)]
        if any(turn.role == "assistant" and MARK.search(turn.text) for turn in chat.turns):
            raise InputError(
                f"{record.where}: a response has an image or a clip, but the model writes only text.",
                "move it to a user's turn.",
            )


def flattened(record: Record) -> Record:
    """Return the record with the languages of its `translation` object as columns."""
    translation = record.get("translation")
    if not isinstance(translation, dict):
        return record
    others = {name: value for name, value in record.fields.items() if value is not translation}
    return Record(record.where, others | translation)


@functools.lru_cache(maxsize=1024)
def _other_columns(names: tuple[str, ...], used: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    others = [name for name in names if column_key(name) not in map(column_key, used)]
    beside = tuple(name for name in others if column_key(name) in _CHAT_COLUMNS)
    return beside, tuple(name for name in others if name not in beside)


@functools.lru_cache(maxsize=1024)
def _reasoning_columns(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for key in REASONING_COLUMNS for name in names if column_key(name) == key)


def _add_reasoning(record: Record, chat: Chat, column: str) -> bool:
    """Give a lone response the reasoning in a column, unless it has another. Say whether it now has this one."""
    text, response = record.as_text(record.get(column), repr(column)).strip(), chat.turns[-1]
    reasoning = text.removeprefix("<think>").removesuffix("</think>").strip()
    if chat.responses == [len(chat.turns) - 1] and not response.reasoning and reasoning not in ("", response.text):
        chat.turns[-1] = response._replace(reasoning=reasoning, inline="")
    return chat.turns[-1].reasoning == reasoning


def _filled(record: Record, columns: tuple[str, ...]) -> tuple[str, ...]:
    """Name those of the columns that hold something in this record."""
    cells = ((name, record.get(name)) for name in columns)
    return tuple([_column_name(name) for name, cell in cells if cell not in (None, "", [], {}) and cell == cell])


@functools.lru_cache(maxsize=1024)
def _column_name(name: str) -> str:
    return f"the column {excerpt(name, 40)}"


def _read_chat_columns(record: Record, chat: Chat, columns: tuple[str, ...]) -> None:
    """Add the system prompt, the history, the tools and the template's variables that stand in other columns."""
    reader, named = MessageReader(record), {column_key(name): name for name in columns}
    for key in ("history", "tools", "functions"):  # As plain text, they are about something else.
        if key in named and not is_structured(record.get(named[key])):
            reader.unused += _filled(record, (named.pop(key),))
    if "history" in named and (history := reader.history()):
        opening = 1 if chat.turns[0].role == "system" else 0
        chat.turns = link_tool_results(chat.turns[:opening] + history + chat.turns[opening:])
        if any(turn.calls or turn.parts for turn in history):
            chat.separator = None
    for column in filter(None, map(named.get, ("system", "system_prompt"))):
        if not (system := reader.system(column)):
            continue
        if chat.turns[0].role != "system":
            chat.turns.insert(0, Turn("system", system))
        elif chat.turns[0].text != system:
            reader.unused.append(f"{_column_name(column)}, beside another system prompt")
    for column in filter(None, map(named.get, ("tools", "functions"))):
        if tools := reader.tools(column):
            chat.tools, chat.separator = (chat.tools or []) + tools, None
    if _OPTIONS in named:
        chat.options = reader.options(named[_OPTIONS])
    chat.unused += tuple(reader.unused)


def _order_results(chat: Chat) -> None:
    """Put each run of results in the order of their calls, since many templates pair the two by position."""
    if not any(turn.call_id for turn in chat.turns):
        return
    places: dict[str, tuple[int, int]] = {}
    keyed, start, attachments = [], 0, iter(chat.attachments)
    for number, turn in enumerate(chat.turns):
        places |= {call.id: (number, at) for at, call in enumerate(turn.calls)}
        start = start if turn.role == "tool" else number
        key = (start, *places.get(turn.call_id, (number, 0))) if turn.role == "tool" else (start,)
        keyed.append((key, turn, tuple(itertools.islice(attachments, len(MARK.findall(turn.text))))))
    keyed.sort(key=lambda each: each[0])
    chat.turns = [turn for _, turn, _ in keyed]
    chat.attachments = tuple(each for _, _, own in keyed for each in own)


def _trim_to_responses(chat: Chat) -> None:
    """End the conversation on its last trained response, and name what that leaves out."""
    turns = chat.turns
    if turns[0].trained:
        turns[0] = turns[0]._replace(trained=False)
        chat.unused += ("an opening response, which answers nothing and is only read",)
    if (responses := chat.responses) and responses[-1] < len(turns) - 1:
        chat.turns = turns[: responses[-1] + 1]
        chat.attachments = chat.attachments[: chat.attachments_before(len(turns))]
        chat.unused += ("turns after the last trained response",)


def _first_request(turns: list[Turn]) -> int | None:
    return next((number for number, turn in enumerate(turns) if turn.role == "user"), None)
