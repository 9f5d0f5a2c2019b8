"""An example before it is tokenized: plain text, a source with its target, or a conversation."""

import itertools
import json
from dataclasses import dataclass
from typing import Any

from loadmaster.data.records import Record, column_key
from loadmaster.errors import InputError, excerpt

Message = dict[str, Any]

_ROLES = dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant") | {
    "human": "user",
    "observation": "tool",
}


@dataclass(frozen=True)
class Text:
    where: str
    text: str


@dataclass(frozen=True)
class Pair:
    where: str
    source: str
    target: str
    system: str = ""
    separator: str = "\n"  # Between source and target, for a causal model with no chat template.
    history: tuple[tuple[str, str], ...] = ()  # Earlier exchanges, which are context only.

    def as_chat(self) -> "Chat":
        exchanges = (*self.history, (self.source, self.target))
        turns = [
            ("system", self.system),
            *(turn for each in exchanges for turn in zip(("user", "assistant"), each, strict=True)),
        ]
        messages = [{"role": role, "content": text} for role, text in turns if text]
        return Chat(self.where, messages, first_trained=len(messages) - 1)

    @property
    def prompt(self) -> str:
        return "\n\n".join(filter(None, (self.system, *itertools.chain(*self.history), self.source)))


@dataclass(frozen=True)
class Chat:
    where: str
    messages: list[Message]
    tools: Any = None
    first_trained: int = 0  # Assistant turns before this one are part of the prompt.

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
        return Pair(self.where, source, self.messages[last]["content"])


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
    except ValueError:
        raise _not_messages(record, column, value) from None


def read_messages(record: Record, column: str) -> list[Message]:
    """Turns with `role` and `content`, from that form or from ShareGPT's `from` and `value`."""
    turns = structured(record, column, record.value(column)) or []
    if not isinstance(turns, list):
        raise _not_messages(record, column, turns)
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
    if not isinstance(role, str) or not {"content", "value", "tool_calls"} & set(map(column_key, turn)):
        raise _not_messages(record, column, turn)
    content = message.pop("value", None) or message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("text") for part in content):
        content = "".join(part["text"] for part in content)
    role = role.strip().lower()
    return message | {"role": _ROLES.get(role, role), "content": record.as_text(content, "a turn's content")}


def _not_messages(record: Record, column: str, found: Any) -> InputError:
    return InputError(
        f"{record.where}: {column!r} should be a JSON list of turns; found {excerpt(found)}.",
        'write each turn like {"role": "user", "content": "..."}.',
    )
