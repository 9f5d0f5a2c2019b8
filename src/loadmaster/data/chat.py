"""A conversation as text, through the model's chat template, with the spans that are responses."""

import os
import re
from typing import Any

import jinja2

from loadmaster.data.attachments import MARK, MARKS
from loadmaster.data.examples import Chat, Message
from loadmaster.errors import InputError, first_line

Span = tuple[int, int]

# For a model that has no template. It is saved with the result, so that inference matches training.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token or '' if message.role == 'assistant' }}{{ '\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)


class ChatRenderer:
    """A response runs from where generation would start to the end of its turn, end marker included.

    Both ends come from rendering the conversation so far, so a template needs no `generation` tags.
    """

    def __init__(self, tokenizer: Any, typed_template: str | None = None) -> None:
        """`typed_template` is a processor's, which takes each turn's content as a list of typed parts."""
        self._tokenizer = tokenizer
        self._typed_template = typed_template
        self._markers = tuple(filter(str.strip, tokenizer.get_added_vocab()))

    def render(self, chat: Chat) -> tuple[str, list[Span]]:
        text = self._apply(chat, len(chat.messages))
        self._check_tool_calls(chat, text)
        spans: list[Span] = []
        for turn in chat.responses:
            if turn > 0:  # An opening response answers nothing.
                spans.append(self._span(chat, turn, text, spans[-1][1] if spans else 0))
        return text, spans

    def _check_tool_calls(self, chat: Chat, text: str) -> None:
        """A template that ignores them would teach the model to answer with nothing."""
        if not any(message.get("tool_calls") for message in chat.messages):
            return
        bare = [{key: value for key, value in message.items() if key != "tool_calls"} for message in chat.messages]
        try:
            ignored = self._apply(Chat(chat.where, bare, chat.tools), len(bare)) == text
        except InputError:
            return
        if ignored:
            raise InputError(
                f"{chat.where}: this conversation has tool_calls, which the model's chat template leaves out.",
                "use a model whose template writes tool calls, or write them into the turn's content.",
            )

    def _span(self, chat: Chat, turn: int, text: str, earliest: int) -> Span:
        before = self._apply(chat, turn, add_generation_prompt=True)
        through = text if turn == len(chat.messages) - 1 else self._apply(chat, turn + 1)
        if text.startswith(before) and text.startswith(through):
            return len(before), len(through)
        # The template treats the end of a conversation specially: it drops earlier reasoning, moves the
        # system prompt or closes the text. A stand-in for the response shows where it falls in the whole.
        messages = list(chat.messages)
        messages[turn] = {"role": "assistant", "content": "\0"}
        head, found, tail = self._apply(Chat(chat.where, messages, chat.tools), len(messages)).partition("\0")
        if not found:
            raise InputError(
                f"{chat.where}: the model's chat template leaves out the response in turn {turn + 1}.",
                "use a tokenizer whose template renders assistant turns.",
            )
        start = len(before) if text.startswith(before) else max(earliest, _shared(head, text))
        end = len(text) - _shared(tail[::-1], text[start:][::-1])
        if through is text:
            return start, len(text)
        rest = re.sub(r"^\s+", "", text[end : end + 200])
        marker = max((marker for marker in self._markers if rest.startswith(marker)), key=len, default=None)
        return start, text.index(marker, end) + len(marker) if marker else end

    def _apply(self, chat: Chat, turns: int, add_generation_prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(map(_typed, chat.messages[:turns])) if self._typed_template else chat.messages[:turns],
                tools=chat.tools,
                chat_template=self._typed_template or (None if self._tokenizer.chat_template else PLAIN_TEMPLATE),
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            roles = ", ".join(message["role"] for message in chat.messages[:12])
            raise InputError(
                f"{chat.where}: the model's chat template refuses this conversation ({first_line(error)}); "
                f"found the roles {roles}.",
                "change the turns to what the template asks for.",
            ) from None


def _typed(message: Message) -> Message:
    kinds = {mark: {"type": kind} for kind, mark in MARKS.items()}
    pieces = list(filter(None, MARK.split(message["content"]))) or [""]
    return message | {"content": [kinds.get(piece) or {"type": "text", "text": piece} for piece in pieces]}


def _shared(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (characters are meant, not paths)
