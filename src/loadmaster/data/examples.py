"""An example before it is tokenized: plain text, a source with its target, or a conversation."""

import functools
import itertools
import json
import unicodedata
from dataclasses import dataclass
from typing import Any

from loadmaster.data.attachments import MARK, MARKS, kind_of_part
from loadmaster.data.decoding import Attachment
from loadmaster.data.records import Record, column_key
from loadmaster.errors import InputError, excerpt

Message = dict[str, Any]

MAX_TURNS = 100_000
USUAL_ROLES = frozenset({"system", "developer", "user", "assistant", "tool", "function", "ipython"})

_ROLES = dict.fromkeys(("gpt", "chatgpt", "bot", "chatbot", "ai", "model", "function_call"), "assistant") | {
    "human": "user",
    "observation": "tool",
}


@dataclass(frozen=True)
class Text:
    where: str
    text: str
    attachments = ()

    @property
    def characters(self) -> int:
        return len(self.text)


@dataclass(frozen=True)
class Pair:
    where: str
    source: str
    target: str
    system: str = ""
    separator: str = "\n"  # Between source and target, for a causal model with no chat template.
    history: tuple[tuple[str, str], ...] = ()  # Earlier exchanges, which are context only.
    attachments: tuple[Attachment, ...] = ()  # One for each mark in the source.

    def as_chat(self) -> "Chat":
        exchanges = (*self.history, (self.source, self.target))
        turns = [
            ("system", self.system),
            *(turn for each in exchanges for turn in zip(("user", "assistant"), each, strict=True)),
        ]
        messages = [{"role": role, "content": text} for role, text in turns if text]
        return Chat(self.where, messages, first_trained=len(messages) - 1, attachments=self.attachments)

    @property
    def characters(self) -> int:
        return len(self.source) + len(self.target)

    @property
    def prompt(self) -> str:
        return "\n\n".join(filter(None, (self.system, *itertools.chain(*self.history), self.source)))


@dataclass(frozen=True)
class Chat:
    where: str
    messages: list[Message]
    tools: Any = None
    first_trained: int = 0  # Assistant turns before this one are part of the prompt.
    attachments: tuple[Attachment, ...] = ()  # One for each mark in the turns.

    @property
    def characters(self) -> int:
        return sum(len(message["content"]) for message in self.messages)

    @property
    def responses(self) -> list[int]:
        """The turns to train on."""
        return [
            turn for turn, message in enumerate(self.messages) if turn >= self.first_trained and _is_response(message)
        ]

    def as_pair(self) -> Pair:
        """The last response, with everything before it as the source."""
        last = self.responses[-1]
        source = "\n\n".join(message["content"] for message in self.messages[:last])
        attachments = self.attachments[: self.attachments_before(last)]
        return Pair(self.where, source, self.messages[last]["content"], attachments=attachments)

    def attachments_before(self, turn: int) -> int:
        return sum(len(MARK.findall(message["content"])) for message in self.messages[:turn])


Example = Text | Pair | Chat


def _is_response(message: Message) -> bool:
    filled = message["content"] or message.get("tool_calls")
    return message["role"] == "assistant" and bool(filled) and message.get("weight") != 0


def structured(record: Record, column: str, value: Any) -> Any:
    """A list or object, which a table holds as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise _not_messages(record, column, value) from None


def read_messages(record: Record, column: str) -> list[Message]:
    """Turns with `role` and `content`, from that form or from ShareGPT's `from` and `value`.

    A turn with an image or a clip among its typed parts has a mark for each, and keeps them as `parts`.
    """
    turns = structured(record, column, record.value(column)) or []
    if not isinstance(turns, list):
        raise _not_messages(record, column, turns)
    if len(turns) > MAX_TURNS:
        raise InputError(
            f"{record.where}: {column!r} has {len(turns):,} turns; the limit is {MAX_TURNS:,}.",
            "divide it into several conversations.",
        )
    return [_message(record, column, turn) for turn in turns]


def read_history(record: Record) -> tuple[tuple[str, str], ...]:
    """Alpaca's list of earlier requests with their responses."""
    history = record.get("history")
    if not isinstance(history, list) or not all(isinstance(each, list) and len(each) == 2 for each in history):
        return ()
    return tuple((record.as_text(asked, "'history'"), record.as_text(said, "'history'")) for asked, said in history)


def _message(record: Record, column: str, turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise _not_messages(record, column, turn)
    # Parquet fills absent keys with null, which templates would take for present.
    message = {column_key(name): value for name, value in turn.items() if value is not None}
    role = message.pop("from", None) or message.get("role")
    if not (isinstance(role, str) and _role(role)) or not {"content", "value", "tool_calls"} & set(
        map(column_key, turn)
    ):
        raise _not_messages(record, column, turn)
    content = message.pop("value", None) or message.get("content")
    message["role"] = _role(role)
    message.pop("parts", None)
    if not isinstance(content, list):
        return message | {"content": record.as_text(content, "a turn's content")}
    text = "".join(_part(record, part) for part in content)
    return message | {"content": text if text.strip() else ""} | ({"parts": content} if MARK.search(text) else {})


@functools.lru_cache(maxsize=256)
def _role(written: str) -> str:
    role = unicodedata.normalize("NFKC", written).strip().rstrip(".:").lower()
    return _ROLES.get(role, role)


def _part(record: Record, part: Any) -> str:
    if kind := kind_of_part(part):
        return MARKS[kind]
    text = part["text"] if isinstance(part, dict) and part.get("text") is not None else part
    return text if isinstance(text, str) and text.isspace() else record.as_text(text, "a turn's content")


def _not_messages(record: Record, column: str, found: Any) -> InputError:
    return InputError(
        f"{record.where}: {column!r} should be a JSON list of turns; found {excerpt(found)}.",
        'write each turn like {"role": "user", "content": "..."}.',
    )
