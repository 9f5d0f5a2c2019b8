"""A chat template: applying it, and probing how it spells calls, reasoning and a turn's end."""

import datetime
import functools
import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes
from transformers.utils.chat_template_utils import _compile_jinja_template  # No public call can fix the date.

from loadmaster.config.errors import InputError, first_line, listing
from loadmaster.data.media.attachments import MARK, MARKS
from loadmaster.data.readers.records import common_prefix_length
from loadmaster.data.schema.examples import THINK_CLOSE, THINK_OPEN, ToolCall, Turn
from loadmaster.data.schema.messages import numbered_id

Message = dict[str, Any]
ThinkingFlags = tuple[tuple[str, bool], ...]  # The values that a conversation gives to the variables in THINKING.

# For a model that has no template. It is saved with the result, so that inference matches training.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}</tool_call>"
    "{% endfor %}"
    "{{ eos_token or '' if message.role == 'assistant' }}{{ '\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
# The variables by which templates are asked to leave room for reasoning.
THINKING = {"enable_thinking": True, "thinking": True}

_TAG = r"(?:<[^<>\s]+>|\[/?[A-Z_]+\]|\[\|\w+\|\])"
_NO_MARKER = re.compile(r"[=,]|^<[a-z]+-[a-z-]+>")  # As <function=NAME>, and <function-name> in an instruction.
_TOOL_ROLES = ("tool", "ipython", "observation", "function")


def sentinel(name: object) -> str:
    """Return a word that no template holds or changes, to see where a piece of a conversation lands."""
    return f"zQ{name}Qz"


_ASKED, _ANSWER, _THOUGHT, _AGAIN, _VALUE, _RESULT = map(sentinel, "abcdef")
_REQUEST, _RESPONSE = Turn("user", _ASKED), Turn("assistant", _ANSWER)
_CALL = ToolCall("first", {"key": _VALUE}, numbered_id(0))
_CALLING = Turn("assistant", "", calls=(_CALL,))
_RETURNED = Turn("tool", _RESULT, call_id=_CALL.id, name=_CALL.name)
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
_TOOLS = [{"type": "function", "function": {"name": _CALL.name, "description": "A tool.", "parameters": _PARAMETERS}}]


class UnsupportedChatError(Exception):
    """A template's failure to express a conversation. Its text says what it does, as in "leaves out the tools"."""


@dataclass(frozen=True)
class Dialect:
    """The form in which a template wants its messages."""

    typed: bool = False  # Content is a list of parts.
    text_arguments: bool = False  # A call's arguments are JSON text.
    omits_empty: bool = False  # A call with no text has no content.
    short_ids: bool = False
    tool_role: str = "tool"
    reasoning_field: bool = False
    needs_tools: bool = False  # It fails, or drops calls, unless some tools are declared.


class Ending(NamedTuple):
    written: str  # What the template puts after a last response, from where the target departs from it.
    stop: str  # The token that takes its place.
    gap: str = ""  # White space before that token.


class ChatTemplate:
    """A Jinja chat template. Nothing here knows one by name, or depends on the conversations that it has seen."""

    def __init__(
        self, source: str, tokenizer: Any, today: datetime.datetime, placeholders: Mapping[str, str] | None = None
    ) -> None:
        """Wrap a template. For a processor's, `placeholders` has the text that stands for each kind of attachment."""
        self.source = source
        self.tokens = {token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()}
        self.variables = {**tokenizer.special_tokens_map, "documents": None, "strftime_now": today.strftime}
        self.eos: str | None = tokenizer.eos_token
        self._placeholders = placeholders
        self._leading_turns: list[Turn] = []
        self.trailer = functools.cache(self._find_trailer)

    @functools.cached_property
    def compiled(self) -> jinja2.Template:
        try:
            return _compile(self.source)
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            raise InputError(
                f"the chat template is not valid Jinja: {first_line(error)} (line {getattr(error, 'lineno', 1)}).",
                "mend it, or give another as --chat-template.",
            ) from None

    def apply(self, messages: list[Message], prompt: bool, variables: Mapping[str, Any]) -> str:
        """Render as `apply_chat_template` would on the run's date. `prompt` adds the generation prompt."""
        compiled = self.compiled
        try:
            return compiled.render(
                {"tools": None, **self.variables, **variables, "messages": messages, "add_generation_prompt": prompt}
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise UnsupportedChatError(f"refuses this conversation ({first_line(error)[:300]})") from None

    def messages(self, turns: Sequence[Turn], dialect: Dialect | None = None) -> list[Message]:
        dialect = dialect or self.dialect
        if dialect.short_ids:
            turns = _with_short_ids(turns)
        return [self._message(turn, dialect) for turn in turns]

    def _message(self, turn: Turn, dialect: Dialect) -> Message:
        text = turn.text if dialect.reasoning_field else turn.inline + turn.text
        role = dialect.tool_role if turn.role == "tool" else turn.role
        message = {**(turn.extra or {}), "role": role, "content": _typed(text) if dialect.typed else text}
        if self._placeholders and not dialect.typed:
            message["content"] = text.translate({ord(MARKS[kind]): each for kind, each in self._placeholders.items()})
        if turn.reasoning and (dialect.reasoning_field or not turn.inline):
            message |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), turn.reasoning)
        if turn.calls:
            message["tool_calls"] = [_call(each, dialect) for each in turn.calls]
            if dialect.omits_empty and not text:
                del message["content"]
        if turn.call_id:
            message["tool_call_id"] = turn.call_id
        if turn.name:
            message["name"] = turn.name
        return message

    def probe(
        self,
        *turns: Turn,
        prompt: bool = False,
        dialect: Dialect | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Render a made-up conversation. Return "" if the template refuses it."""
        dialect = dialect or self.dialect
        variables = {"tools": _TOOLS if dialect.needs_tools else None, **(variables or {})}
        try:
            return self.apply(self.messages([*self._leading_turns, *turns], dialect), prompt, variables)
        except UnsupportedChatError:
            return ""

    @functools.cached_property
    def dialect(self) -> Dialect:
        dialect = self._dialect_of_text()
        either = (False, True)
        for tools, text_arguments, omits_empty in itertools.product((dialect.needs_tools, True), either, either):
            tried = replace(dialect, needs_tools=tools, text_arguments=text_arguments, omits_empty=omits_empty)
            text = self.probe(_REQUEST, _CALLING, dialect=tried)
            if _VALUE in text and repr(_CALL.arguments) not in text and f'\\"{_VALUE}' not in text:
                dialect = self._dialect_of_calls(tried, text)
                break
        dialect = replace(dialect, reasoning_field=True)
        return replace(dialect, reasoning_field=bool(self._with_reasoning(dialect)))

    def _dialect_of_text(self) -> Dialect:
        order = (True, False) if self._placeholders is not None else (False, True)
        openings: tuple[list[Turn], ...] = [], [Turn("system", sentinel("g"))]
        for tools, self._leading_turns, typed in itertools.product((False, True), openings, order):
            text = self.probe(_REQUEST, _RESPONSE, dialect=(dialect := Dialect(typed, needs_tools=tools)))
            if _ASKED in text and _ANSWER in text and repr(_typed(_ASKED)) not in text:
                return dialect
        self._leading_turns = []
        self.apply(self.messages([_REQUEST, _RESPONSE], Dialect()), False, {})  # It may say why.
        raise UnsupportedChatError("leaves out the request or the response of a plain exchange")

    def _dialect_of_calls(self, dialect: Dialect, calling: str) -> Dialect:
        omitting = replace(dialect, omits_empty=True)
        text = self.probe(_REQUEST, _CALLING, dialect=omitting)
        if len(text) < len(calling) and text.partition(_VALUE)[1:] == calling.partition(_VALUE)[1:]:
            dialect = omitting  # It would write an empty block of text.
        long_id = _CALLING._replace(calls=(_CALL._replace(id="call_" + "a" * 24),))
        dialect = replace(dialect, short_ids=not self.probe(_REQUEST, long_id, dialect=dialect))
        roles = (replace(dialect, tool_role=role) for role in _TOOL_ROLES)
        returned = _REQUEST, _CALLING, _RETURNED
        return next((each for each in roles if _RESULT in self.probe(*returned, prompt=True, dialect=each)), dialect)

    def _with_reasoning(self, dialect: Dialect) -> str:
        """Return a rendering that holds reasoning which was given as a field, if any does."""
        for variables, response in itertools.product(({}, THINKING), (_RESPONSE, _CALLING)):
            text = self.probe(_REQUEST, response._replace(reasoning=_THOUGHT), dialect=dialect, variables=variables)
            if _THOUGHT in text:
                return text
        return ""

    @functools.cached_property
    def reasoning_tags(self) -> tuple[str, str]:
        """What opens and what closes reasoning: as the template writes it, or as its generation prompt does."""
        text = self._with_reasoning(self.dialect) if self.dialect.reasoning_field else ""
        if found := re.search(rf"({_TAG}\w*\s*){_THOUGHT}(\s*{_TAG}\s*)", text):
            return found[1], found[2]
        prompt, whole = self.probe(_REQUEST, prompt=True), self.probe(_REQUEST, _RESPONSE)
        added = (
            prompt[common_text_length(prompt, whole) :] if _ASKED in prompt[: common_text_length(prompt, whole)] else ""
        )
        if "<think>" not in added and (found := re.fullmatch(rf"({_TAG}\w*\s*)({_TAG}\s*)", added)):
            return found[1], "\n" + found[2]
        if "<think>" not in added and (found := re.fullmatch(r"<(\w[\w:]*)>\s*", added)):
            return added, f"\n</{found[1]}>\n\n"
        return THINK_OPEN, THINK_CLOSE

    def opens_reasoning(self, context: str) -> bool:
        return context[-200:].rstrip().endswith(self.reasoning_tags[0].strip())

    @functools.cached_property
    def closes_reasoning(self) -> bool:
        """Whether the generation prompt leaves no room for reasoning unless it is asked to."""
        return self.probe(_REQUEST, prompt=True).rstrip().endswith(self.reasoning_tags[1].strip())

    @functools.cached_property
    def ending(self) -> Ending:
        """How a plain answer ends."""
        last = self.probe(_REQUEST, _RESPONSE).rpartition(_ANSWER)[2].removesuffix(self.trailer(()))
        between = self._continued.partition(_ANSWER)[2].partition(_AGAIN)[0]
        if not (found := self._find_tokens(last)):
            if not last.strip() and (following := self._next_speaker(between.removeprefix(last))):
                return following
            if self.eos is None:
                raise UnsupportedChatError(
                    "ends a response on no token of the tokenizer, which has no eos_token either"
                )
            return Ending(last, self.eos)
        found = [each for each in found if between.startswith(last[: each.end()])] or found  # Others end the text.
        stop = next((each for each in found if each[0] == self.eos), found[-1])
        return Ending(last[stop.start() :], stop[0])

    def _find_trailer(self, thinking_flags: ThinkingFlags) -> str:
        """Return what some templates write after whichever turn is last, such as a generation prompt unasked."""
        probe = functools.partial(self.probe, variables=dict(thinking_flags))
        asked, last = probe(_REQUEST).rpartition(_ASKED)[2], probe(_REQUEST, _RESPONSE).rpartition(_ANSWER)[2]
        if probe(_REQUEST, _RESPONSE, Turn("user", _AGAIN), prompt=True).partition(_ANSWER)[2].startswith(last):
            return ""
        shared = last[len(last) - common_prefix_length(last[::-1], asked[::-1]) :]
        if not (tokens := self._find_tokens(shared)):
            return ""
        ends_both = len(tokens) > 1 and tokens[0][0] == self._find_tokens(asked)[0][0]
        trailer = shared[tokens[0].end() if ends_both else tokens[0].start() :]
        return "" if trailer.strip() == self.eos else trailer

    @functools.cached_property
    def call_ending(self) -> Ending:
        """How a response with tool calls ends."""
        twice = _CALLING._replace(calls=(_CALL, ToolCall("second", _CALL.arguments, numbered_id(1))))
        text = self.probe(_REQUEST, twice) or self.probe(_REQUEST, _CALLING)
        last = text.rpartition(_VALUE)[2].removesuffix(self.trailer(()))
        if not self._find_tokens(self.ending.written):
            once, answered = self.probe(_REQUEST, _CALLING), self.probe(_REQUEST, _CALLING, _RETURNED, prompt=True)
            once = once.removesuffix(self.trailer(()))
            between = answered.partition(_VALUE)[2].removeprefix(once.partition(_VALUE)[2])
            return (not self.ending.written and self._next_speaker(between)) or self.ending
        if self.ending.stop in last:
            return Ending(last[last.index(self.ending.stop) :], self.ending.stop)
        for stop in self._find_tokens(last)[-1:]:
            if not last[stop.end() :].strip() and text.partition(_ASKED)[2].count(stop[0]) == 1:
                return Ending(last[stop.start() :], stop[0])
        return self.ending

    @functools.cached_property
    def stops(self) -> tuple[str, ...]:
        """Every token at which the saved model may stop."""
        return tuple(filter(None, dict.fromkeys((self.ending.stop, self.call_ending.stop, self.eos))))

    def _next_speaker(self, between: str) -> Ending | None:
        """Find the token that opens the next turn, which ends a response where a template marks no end."""
        first = next(iter(self._find_tokens(between)), None)
        if first is None or between[: first.start()].strip():
            return None
        return Ending("", first[0], between[: first.start()])

    def _find_tokens(self, text: str) -> list[re.Match[str]]:
        present = sorted((token for token in self.tokens if token in text), key=len, reverse=True)
        return list(re.finditer("|".join(map(re.escape, present)), text)) if present else []

    @functools.cached_property
    def _continued(self) -> str:
        return self.probe(_REQUEST, _RESPONSE, Turn("user", _AGAIN), prompt=True)

    def markers(self, pieces: Collection[str]) -> list[str]:
        """List what looks like a control token but is none of the tokenizer's, in conversations with these pieces.

        A piece is a role, "tools", "calls" or "reasoning".
        """
        conversations = [[_REQUEST, _RESPONSE, Turn("user", _AGAIN), _RESPONSE]]
        conversations += [
            [Turn(role, _AGAIN), _REQUEST, _RESPONSE] for role in ("system", "developer") if role in pieces
        ]
        if "calls" in pieces or "tool" in pieces:
            results = [_RETURNED, _RESPONSE] if "tool" in pieces else []
            conversations.append([_REQUEST, _CALLING, *results])
        settings: list[dict[str, Any]] = [{"tools": _TOOLS} if "tools" in pieces else {}]
        texts: list[str] = []
        if "reasoning" in pieces:
            conversations.append([_REQUEST, _RESPONSE._replace(reasoning=_THOUGHT)])
            settings += [settings[0] | THINKING] if self.closes_reasoning else []
            texts += self.reasoning_tags
        for turns, variables in itertools.product(conversations, settings):
            for end, turn in enumerate(turns, 1):
                texts.append(self.probe(*turns[:end], prompt=turn.role != "assistant", variables=variables))
        text = " ".join(texts)
        for token in {found[0] for found in self._find_tokens(text)}:
            text = text.replace(token, " ")
        return [tag for tag in dict.fromkeys(re.findall(_TAG, text)) if not _NO_MARKER.search(tag)]

    @property
    def sample(self) -> str:
        """A rendering with the tokens that stand between turns."""
        try:
            return self._continued + self.probe(_REQUEST, _CALLING, _RETURNED, prompt=True)
        except UnsupportedChatError:
            return ""

    def allows_eos(self, token: str) -> bool:
        """Say whether the tokenizer's eos_token can become `token` with no change to any context."""
        conversations = (_REQUEST, _RESPONSE, Turn("user", _AGAIN)), (_REQUEST, _CALLING, _RETURNED)
        return all(
            self.probe(*turns, prompt=True) == self.probe(*turns, prompt=True, variables={"eos_token": token})
            for turns in conversations
        )


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    """Compile in transformers' own sandbox. Templates written without `break` search all turns for each turn, which
    makes a long conversation take minutes. So a loop ends once it can do nothing more.
    """
    environment = _compile_jinja_template("").environment
    tree = environment.parse(source)
    for loop in tree.find_all(nodes.For):
        if loop.else_ or loop.recursive or len(loop.body) != 1 or not isinstance(branch := loop.body[0], nodes.If):
            continue
        flag = branch.test.node if isinstance(branch.test, nodes.Not) else branch.test
        if not (isinstance(flag, nodes.Getattr) and isinstance(flag.node, nodes.Name)):
            continue
        if flag.node.name in {"loop", *assigned_names(loop.target)}:
            continue
        if not branch.body:
            branch.body = [nodes.Break(lineno=branch.lineno)]
        elif not (branch.elif_ or branch.else_):
            branch.else_ = [nodes.Break(lineno=branch.lineno)]
    return environment.from_string(tree)


def assigned_names(target: nodes.Node) -> list[str]:
    """Return the variables, or the attribute of a namespace, that a `set` or a `for` gives a value."""
    if isinstance(target, nodes.NSRef):
        return [target.attr]
    return [each.name for each in (target, *target.find_all(nodes.Name)) if isinstance(each, nodes.Name)]


def default_and_tool_templates(
    given: str | Mapping[str, str],
    tokenizer: Any,
    today: datetime.datetime,
    placeholders: Mapping[str, str] | None = None,
) -> tuple[ChatTemplate, ChatTemplate]:
    """Return the template for conversations without tools, and that for those with some. Most models use one."""
    named = {"default": given} if isinstance(given, str) else given
    if "default" not in named:
        raise InputError(
            f"the model has the chat templates {listing(named)}, and none is its default.",
            "give one as --chat-template FILE.",
        )
    default = ChatTemplate(named["default"], tokenizer, today, placeholders)
    return default, ChatTemplate(named["tool_use"], tokenizer, today, placeholders) if "tool_use" in named else default


def common_text_length(first: str, second: str) -> int:
    """Count the characters that the two begin with alike, short of a tag in which they part."""
    shared = first[: common_prefix_length(first, second)]
    parted = re.search(r"<[^<>\s]*\Z|\[/?[A-Z_]*\Z", shared[-80:])
    return len(shared) - (len(parted[0]) if parted else 0)


def _typed(text: str) -> list[dict[str, str]]:
    kinds = {mark: {"type": kind} for kind, mark in MARKS.items()}
    pieces = list(filter(None, MARK.split(text))) or [""]
    return [kinds.get(piece) or {"type": "text", "text": piece} for piece in pieces]


def _call(call: ToolCall, dialect: Dialect) -> dict[str, Any]:
    arguments: Any = call.arguments
    if dialect.text_arguments:
        arguments = call.written or json.dumps(arguments, ensure_ascii=False)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _with_short_ids(turns: Sequence[Turn]) -> list[Turn]:
    given = dict.fromkeys(call.id for turn in turns for call in turn.calls)
    ids = {each: each if re.fullmatch(r"[A-Za-z0-9]{9}", each) else numbered_id(at) for at, each in enumerate(given)}
    return [
        turn._replace(
            calls=tuple(call._replace(id=ids[call.id]) for call in turn.calls),
            call_id=ids.get(turn.call_id, turn.call_id),
        )
        for turn in turns
    ]
