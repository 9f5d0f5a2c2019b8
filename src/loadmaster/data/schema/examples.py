"""An example before it is tokenized: a document, or a conversation. A source with its target is a conversation too."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from loadmaster.config.errors import InputError
from loadmaster.data.media.attachments import MARK, Attachment

THINK_OPEN, THINK_CLOSE = "<think>\n", "\n</think>\n\n"


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str = ""
    written: str = ""  # The arguments as the record spelt them, if it held JSON text.


class Turn(NamedTuple):
    role: str
    text: str
    trained: bool = False
    reasoning: str = ""
    inline: str = ""  # The reasoning with its tags, if the record wrote it at the start of the text.
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # Of the call whose result this is.
    name: str = ""  # Of the tool whose result this is.
    extra: Mapping[str, Any] | None = None  # The turn's other keys, which a template may read.
    parts: tuple[Any, ...] = ()  # Its images and clips as the record gave them, one for each mark in the text.

    @property
    def text_with_reasoning(self) -> str:
        return (self.inline or (self.reasoning and THINK_OPEN + self.reasoning + THINK_CLOSE)) + self.text


@dataclass(slots=True)
class Text:
    where: str
    text: str
    unused: tuple[str, ...] = ()  # Names what the record holds beside it.
    attachments = ()

    @property
    def characters(self) -> int:
        return len(self.text)


@dataclass(slots=True)
class Chat:
    """A conversation. Its last turn is a trained response, unless it has none."""

    where: str
    turns: list[Turn]
    separator: str | None = None  # Set for a source with its target: it joins them where there is no chat template.
    tools: list[dict[str, Any]] | None = None
    options: Mapping[str, Any] | None = None  # Variables for the chat template.
    attachments: tuple[Attachment, ...] = ()  # One for each mark in the turns.
    unused: tuple[str, ...] = ()  # Names what the record holds beside it.

    @property
    def characters(self) -> int:
        return sum([len(turn.text) + len(turn.reasoning) for turn in self.turns])

    @property
    def responses(self) -> list[int]:
        """The turns to train on."""
        return [number for number, turn in enumerate(self.turns) if turn.trained]

    @property
    def source(self) -> str:
        """All that precedes the last response, for a model that has no chat template."""
        return "\n\n".join([turn.inline + turn.text for turn in self.turns[:-1] if turn.text or turn.inline])

    @property
    def target(self) -> str:
        return self.turns[-1].text_with_reasoning

    def left_out_as_pair(self) -> tuple[str, ...]:
        """Name what `source` and `target` do not train, and refuse what they cannot hold."""
        if self.tools or any(turn.calls for turn in self.turns):
            raise InputError(
                f"{self.where}: this conversation has tools or tool_calls, but this model reads no chat template.",
                "write them into the turns' text, or train a causal model that has one or takes --chat-template.",
            )
        earlier = self.turns[:-1]
        found = {
            "responses before the last, which are only read": any(turn.trained for turn in earlier),
            "the reasoning of earlier turns": any(turn.reasoning and not turn.inline for turn in earlier),
            "'chat_template_kwargs'": self.options,
        }
        keys = {f"the key {key!r} of a turn": True for turn in self.turns for key in turn.extra or ()}
        return tuple(name for name, present in (found | keys).items() if present)

    def attachments_before(self, turn: int) -> int:
        return sum(len(MARK.findall(each.text)) for each in self.turns[:turn])


Example = Text | Chat
