"""A conversation as text, through the model's chat template, with the spans that are responses."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import jinja2

from loadmaster.data.attachments import MARK, MARKS
from loadmaster.data.examples import Chat, Message
from loadmaster.errors import InputError, first_line

Span = tuple[int, int]
_REFUSALS = (jinja2.TemplateError, TypeError, ValueError)

# For a model that has no template. It is saved with the result, so that inference matches training.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token or '' if message.role == 'assistant' }}{{ '\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
# For guessing lengths where the model's tokenizer is not at hand. Real templates write tools and calls as JSON.
ROUGH_TEMPLATE = "{{ tools | tojson if tools }}" + PLAIN_TEMPLATE.replace(
    "{{ message.content }}", "{{ message.content }}{{ message.tool_calls | tojson if message.tool_calls }}"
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

    def render_all(self, chats: list[Chat]) -> list[tuple[str, Iterable[Span]]]:
        """Each text with its spans. A span costs a rendering of all before it, so they come as they are asked for."""
        firsts = [next(filter(None, chat.responses), 1) for chat in chats]
        texts = self._apply_all(chats, [len(chat.messages) for chat in chats])
        prompts = self._apply_all(chats, firsts, add_generation_prompt=True)
        for chat, text in zip(chats, texts, strict=True):
            self._check_tool_calls(chat, text)
        return list(zip(texts, map(self._spans, chats, prompts, texts), strict=True))

    def _spans(self, chat: Chat, first_prompt: str, text: str) -> Iterator[Span]:
        end = 0
        for number, turn in enumerate(filter(None, chat.responses)):  # An opening response answers nothing.
            before = self._apply(chat, turn, add_generation_prompt=True) if number else first_prompt
            start, end = self._span(chat, turn, text, before, end)
            yield start, end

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

    def _span(self, chat: Chat, turn: int, text: str, before: str, earliest: int) -> Span:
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

    def _apply_all(self, chats: list[Chat], turns: list[int], add_generation_prompt: bool = False) -> list[str]:
        """In one call, which is faster, unless their tools differ or one of them must be named in an error."""
        if not any(chat.tools for chat in chats):
            with contextlib.suppress(*_REFUSALS):
                openings = [chat.messages[:count] for chat, count in zip(chats, turns, strict=True)]
                return self._through_template(openings, None, add_generation_prompt)
        return [self._apply(chat, count, add_generation_prompt) for chat, count in zip(chats, turns, strict=True)]

    def _through_template(self, openings: list[list[Message]], tools: Any, add_generation_prompt: bool) -> list[str]:
        return self._tokenizer.apply_chat_template(
            [list(map(_typed, each)) for each in openings] if self._typed_template else openings,
            tools=tools,
            chat_template=self._typed_template or (None if self._tokenizer.chat_template else PLAIN_TEMPLATE),
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
        )

    def _apply(self, chat: Chat, turns: int, add_generation_prompt: bool = False) -> str:
        try:
            return self._through_template([chat.messages[:turns]], chat.tools, add_generation_prompt)[0]
        except _REFUSALS as error:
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
