"""Each response of a conversation as text: the context that it will have in use, and the target that follows it."""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from loadmaster.config.errors import InputError, excerpt
from loadmaster.data.media.attachments import MARK
from loadmaster.data.render.substitution import Substitution
from loadmaster.data.render.template import (
    THINKING,
    ChatTemplate,
    Message,
    ThinkingFlags,
    UnsupportedChatError,
    common_text_length,
    sentinel,
)
from loadmaster.data.schema.examples import Chat, ToolCall, Turn
from loadmaster.data.schema.messages import numbered_id

_SYSTEM_ROLES = ("system", "developer")
_HERE, _TEXT = sentinel("here"), sentinel("text")
_MAX_KEPT_SHAPES = 1024

FOLDED = "the chat template has no place for the system prompt, so it opens the next request"
THINKS = "the responses have reasoning, so they are trained as with enable_thinking=True; pass that in use too"
UNPROMPTED = "the system prompt before some responses, where the chat template drops it in use too"


class Exchange(NamedTuple):
    context: str
    target: str  # Up to the stop token.
    stop: str


class FittedChat(NamedTuple):
    """A conversation in the form that its template can express."""

    turns: list[Turn]
    variables: Mapping[str, Any]
    changes: tuple[str, ...]
    unused: tuple[str, ...]

    @property
    def thinking_flags(self) -> ThinkingFlags:
        return tuple((name, bool(self.variables[name])) for name in THINKING if name in self.variables)


class ChatRenderer:
    """A renderer of responses. A context is the template applied to the earlier turns, with the generation prompt.
    A target is what it writes for the response as the last turn, so a template needs no `generation` tags.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._substitution = Substitution(template, self._single_exchange)
        self._fit = functools.lru_cache(_MAX_KEPT_SHAPES)(self._fit_shape)
        self._kept = functools.lru_cache(_MAX_KEPT_SHAPES)(self._kept_of_response)

    def render(self, chat: Chat) -> tuple[Iterator[Exchange], tuple[str, ...], tuple[str, ...]]:
        """Return an exchange for each trained response, what was changed to suit the template, and what it leaves
        unused. An exchange costs two renderings of all before it, so they come as they are asked for.
        """
        try:
            if not (chat.tools or chat.options or chat.attachments) and (done := self._substitution.render(chat.turns)):
                return iter((Exchange(*done[0]),)), done[1], ()
            fitted = self._fit_chat(chat)
        except UnsupportedChatError as error:
            raise _refusal(chat, error) from None
        return self._exchanges(chat, fitted), fitted.changes, fitted.unused

    def _single_exchange(self, turns: list[Turn]) -> tuple[Exchange, tuple[str, ...]]:
        fitted = self._fit_chat(Chat("", turns))
        messages = self.template.messages(fitted.turns)
        return self._exchange(fitted, messages, len(messages) - 1), fitted.changes

    def _exchanges(self, chat: Chat, fitted: FittedChat) -> Iterator[Exchange]:
        messages = self.template.messages(fitted.turns)
        for number in [number for number, turn in enumerate(fitted.turns) if turn.trained]:
            try:
                yield self._exchange(fitted, messages, number)
            except UnsupportedChatError as error:
                raise _refusal(chat, error) from None

    def _fit_chat(self, chat: Chat) -> FittedChat:
        variables, changes = dict(chat.options or {}), []
        reasons = any(turn.reasoning and turn.trained for turn in chat.turns)
        if reasons and self.template.closes_reasoning and THINKING.keys().isdisjoint(variables):
            variables |= THINKING
            changes.append(THINKS)
        unused = [f"the template variable {name!r}" for name in chat.options or () if name not in self.template.source]
        if chat.tools:
            variables["tools"] = chat.tools
        shape = tuple(map(_shape, chat.turns))
        system_role, left_out = self._fit(shape, json.dumps(variables, default=str))
        turns = _with_system_as(chat.turns, system_role)
        if system_role == "user":
            changes.append(FOLDED)
        return FittedChat(turns, variables, tuple(changes), (*unused, *left_out))

    def _fit_shape(self, shape: tuple["_TurnShape", ...], variables: str) -> tuple[str | None, tuple[str, ...]]:
        """Return the role under which system prompts reach the model, and what the template leaves unused."""
        turns = _sentinel_turns(shape)
        given = {each.role for each in shape}.intersection(_SYSTEM_ROLES)
        refusals = []
        fallbacks = ["system", "user"] if "developer" in given else ["user"]
        for role in [None, *fallbacks] if given else [None]:
            try:
                return role, self._check_contexts(_with_system_as(turns, role), turns, json.loads(variables))
            except UnsupportedChatError as error:
                refusals.append(error)
        raise refusals[-1]

    def _check_contexts(self, turns: list[Turn], original: list[Turn], variables: dict[str, Any]) -> tuple[str, ...]:
        """Check that each untrained piece is read by the last response, or by the first that follows it."""
        messages = self.template.messages(turns)
        responses = [number for number, turn in enumerate(turns) if turn.trained]

        @functools.cache
        def seen(response: int, prompt: bool = True) -> set[str]:
            return set(re.findall(sentinel(r"\w+?"), self.template.apply(messages[:response], prompt, variables)))

        def reaches(piece: str, response: int) -> bool:
            return piece in seen(responses[-1]) or piece in seen(responses[response])

        if variables.get("tools") and not self._reads_tools(messages[: responses[0]], variables):
            raise UnsupportedChatError("leaves out the tools")
        unused, following = {}, 0
        samples = {turns[number - 1].role: number for number in responses}.values()  # The last after each role.
        for number, turn in enumerate(original):
            for key, value in (turn.extra or {}).items():
                if value:
                    read = value in seen(len(turns), False) or reaches(value, following)
                else:
                    read = key in self.template.source
                unused[f"the key {key!r} of a turn"] = not read
            if turn.trained:
                following += 1
                continue
            if any(not reaches(call.arguments["key"], following) for call in turn.calls):
                raise UnsupportedChatError(f"leaves out tool_calls of turn {number + 1}")
            if turn.reasoning and not reaches(turn.reasoning, following):
                unused["the reasoning of turns that are not trained, which the chat template drops"] = True
            if turn.text and not reaches(MARK.sub("", turn.text), following):
                if not turn.calls:
                    raise UnsupportedChatError(f"leaves out turn {number + 1}, of the role {excerpt(turn.role)}")
                unused["the text beside calls that are not trained, which the chat template drops"] = True
            if turn.text and turn.role in _SYSTEM_ROLES:
                later = (each for each in samples if each >= responses[following])
                if any(MARK.sub("", turn.text) not in seen(each) for each in later):
                    unused[UNPROMPTED] = True
        return tuple(name for name, left_out in unused.items() if left_out)

    def _reads_tools(self, messages: list[Message], variables: dict[str, Any]) -> bool:
        context = self.template.apply(messages, True, variables)
        try:
            return context != self.template.apply(messages, True, variables | {"tools": None})
        except UnsupportedChatError:
            return True

    def _exchange(self, fitted: FittedChat, messages: list[Message], number: int) -> Exchange:
        turn = fitted.turns[number]
        context = self.template.apply(messages[:number], True, fitted.variables)
        target, text = self._target(fitted, messages[:number], messages[number], context), turn.text.strip()
        if not _holds(target, text):  # The template edits this text, as by cutting it at a tag that it quotes.
            turns = [*fitted.turns[:number], turn._replace(text=turn.text.replace(text, _TEXT))]
            response = self.template.messages(turns)[-1]
            target = self._target(fitted._replace(turns=turns), messages[:number], response, context)
            target = target.replace(_TEXT, text)
        for piece in _pieces(turn):
            if not _holds(target, piece):
                raise UnsupportedChatError(f"leaves out {excerpt(piece)} of the response in turn {number + 1}")
        return Exchange(context, *self._split_stop(target, turn))

    def _target(self, fitted: FittedChat, earlier: list[Message], response: Message, context: str) -> str:
        """Return what the template writes for a response, with the reasoning and the text that it drops put back."""
        number = len(earlier)
        turn = fitted.turns[number]
        keeps_reasoning, keeps_text = self._kept(
            _shape(turn)._replace(keys=()), fitted.turns[number - 1].role == "tool", fitted.thinking_flags
        )
        target, follows = self._response(fitted, earlier, response, context)
        follows = follows and self._pairs_reasoning_tags(context, target, turn)
        if not (follows and keeps_text) or (turn.reasoning and not (keeps_reasoning and turn.reasoning in target)):
            if turn.reasoning or turn.inline:
                bare = [*fitted.turns[:number], turn._replace(reasoning="", inline="")]
                target, _ = self._response(fitted, earlier, self.template.messages(bare)[-1], context)
            if not keeps_text:
                target = self._with_text(target, turn)
            target = self._with_reasoning(context, target, turn)
        return target

    def _pairs_reasoning_tags(self, context: str, target: str, turn: Turn) -> bool:
        """Say whether reasoning is opened no more than once, and is closed if the generation prompt opened it."""
        opening, closing = (tag.strip() for tag in self.template.reasoning_tags)
        if closing != f"</{opening[1:]}":  # Other tags may frame the answer too.
            return True
        if self.template.opens_reasoning(context) and closing not in target:
            return False
        if not turn.inline:
            return True
        written = context[len(self._without_reasoning_tags(context)) :] + target
        return written.count(opening) <= 1 + (turn.reasoning + turn.text).count(opening)

    def _kept_of_response(
        self, shape: "_TurnShape", after_result: bool, thinking_flags: ThinkingFlags
    ) -> tuple[bool, bool]:
        """Say whether a response of this shape keeps its reasoning and its text. Refuse it if a call is dropped."""
        tool_use = [_TurnShape("assistant", text=False, calls=1), _TurnShape("tool")] if after_result else []
        *_, response = turns = _sentinel_turns((_TurnShape("user"), *tool_use, shape))
        if not (text := self.template.probe(*turns, variables=dict(thinking_flags))):
            return True, True  # The conversation itself will show why.
        kept = sum(call.arguments["key"] in text for call in response.calls)
        if kept < shape.calls:
            raise UnsupportedChatError(
                f"writes only {kept} of a response's {shape.calls} tool_calls" if kept else "leaves out tool_calls"
            )
        return response.reasoning in text, response.text in text

    def _response(
        self, fitted: FittedChat, earlier: list[Message], response: Message, context: str
    ) -> tuple[str, bool]:
        """Return what the template writes for a response, and whether that follows the whole generation prompt."""
        apply, variables = self.template.apply, fitted.variables
        whole = apply([*earlier, response], False, variables)
        if not whole.startswith(self._without_reasoning_tags(context)):
            # It writes the earlier turns differently when a response follows, so compare from where they end.
            marked = fitted.turns[: len(earlier)]
            earlier = self.template.messages([*marked[:-1], marked[-1]._replace(text=marked[-1].text + _HERE)])
            context = apply(earlier, True, variables).rpartition(_HERE)[2]
            whole = apply([*earlier, response], False, variables).rpartition(_HERE)[2]
            if not whole.startswith(self._without_reasoning_tags(context)):  # It closes the last of them differently.
                prompt = context[common_text_length(context, apply(earlier, False, variables).rpartition(_HERE)[2]) :]
                if (header := self._without_reasoning_tags(prompt)).strip() and header in whole:
                    context, whole = prompt, whole[whole.index(header) :]
        header = self._without_reasoning_tags(context)
        whole = whole.removesuffix(self.template.trailer(fitted.thinking_flags))
        if whole.startswith(context):
            return whole[len(context) :], True
        if whole.startswith(header):
            return whole[len(header) :], False
        start, text = common_text_length(context, whole), fitted.turns[len(earlier)].text.strip()
        overlap = whole.find(text, max(start - len(text) + 1, 0), start + len(text)) if text else -1
        return whole[start if overlap < 0 else overlap :], False

    def _with_text(self, calls: str, turn: Turn) -> str:
        """Put the text that the template drops before the calls, if a token tells a parser where those begin."""
        if not (turn.calls and calls.lstrip().startswith(tuple(self.template.tokens))):
            which = " that also has tool_calls" if turn.calls else ""
            raise UnsupportedChatError(f"leaves out the text of a response{which}")
        return turn.text.strip() + calls

    def _without_reasoning_tags(self, context: str) -> str:
        """Strip the tags of reasoning from a context's end. A generation prompt may open it, or open and close it."""
        for tag in reversed(self.template.reasoning_tags):
            if context[-200:].rstrip().endswith(tag.strip()):
                context = context[: context.rindex(tag.strip())]
        return context

    def _with_reasoning(self, context: str, bare: str, turn: Turn) -> str:
        """Join a response that was rendered with no reasoning to its generation prompt, and put the reasoning in."""
        opening, closing = self.template.reasoning_tags
        is_open, is_closed = self.template.opens_reasoning(context), context[-200:].rstrip().endswith(closing.strip())
        empty = re.match(rf"\s*(?:{re.escape(opening.strip())})?\s*({re.escape(closing.strip())}\s*)", bare)
        answer = bare[empty.end() :] if empty else bare
        if not turn.reasoning:
            if is_open:
                return (empty[1] if empty else closing) + answer
            return answer if is_closed else bare
        if is_closed:
            raise UnsupportedChatError(
                "closes the reasoning in its generation prompt, but this response has some "
                "(a column chat_template_kwargs can set the variable that opens it)"
            )
        if turn.inline and "</think>" in closing:  # Its white space stays as it was written.
            start = turn.inline.rindex(turn.reasoning, 0, turn.inline.rindex("</think>"))
            opening, closing = turn.inline[:start].lstrip() or opening, turn.inline[start + len(turn.reasoning) :]
        space = answer[: len(answer) - len(answer.lstrip())]
        return ("" if is_open else space + opening) + turn.reasoning + closing + answer.lstrip()

    def _split_stop(self, target: str, turn: Turn) -> tuple[str, str]:
        """Return the target without what the template writes from its stop token on, and that token."""
        template = self.template
        endings = (template.call_ending, template.ending) if turn.calls else (template.ending,)
        ending = next((each for each in endings if target.endswith(each.written)), None)
        if ending:
            target = target.removesuffix(ending.written)
        else:
            ending = endings[0]
            target = target.rstrip().removesuffix(ending.stop)
        for stop in filter(None, (template.eos, ending.stop)):
            if turn.text.rstrip().endswith(stop) and target.rstrip().endswith(stop):  # The record ends it by hand.
                target = target.rstrip().removesuffix(stop)
        for stop in {each.stop for each in endings}:
            if stop in target and stop not in repr(turn):
                raise UnsupportedChatError(f"writes {stop} inside a response, where the model would stop")
        return target + ending.gap, ending.stop


class _TurnShape(NamedTuple):
    """What a turn has, whatever it says."""

    role: str
    trained: bool = False
    text: bool = True
    marks: str = ""
    reasoning: bool = False
    inline: bool = False
    calls: int = 0
    keys: tuple[tuple[str, bool], ...] = ()  # With whether each holds text.


def _shape(turn: Turn) -> _TurnShape:
    keys = tuple((key, isinstance(value, str)) for key, value in turn.extra.items()) if turn.extra else ()
    marks = "" if turn.text.isascii() else "".join(MARK.findall(turn.text))
    filled = bool(turn.text), marks, bool(turn.reasoning), bool(turn.inline)
    return _TurnShape(turn.role, turn.trained, *filled, len(turn.calls), keys)


def _sentinel_turns(shape: tuple[_TurnShape, ...]) -> list[Turn]:
    """Make a conversation of this shape in which every piece is a word of its own."""
    turns, count = [], 0
    waiting: list[ToolCall] = []
    for number, each in enumerate(shape):
        reasoning = sentinel(f"r{number}") if each.reasoning else ""
        calls = [
            ToolCall("tool", {"key": sentinel(f"c{at}")}, numbered_id(at)) for at in range(count, count + each.calls)
        ]
        count, waiting = count + each.calls, list(calls) or waiting
        answered = waiting.pop(0) if each.role == "tool" and waiting else ToolCall("", {})
        turns.append(
            Turn(
                each.role,
                each.marks + (sentinel(number) if each.text else ""),
                each.trained,
                reasoning,
                f"<think>{reasoning}</think>" if each.inline else "",
                tuple(calls),
                answered.id,
                answered.name,
                {key: sentinel(f"k{number}x{at}") if text else [] for at, (key, text) in enumerate(each.keys)},
            )
        )
    return turns


def _with_system_as(turns: list[Turn], role: str | None) -> list[Turn]:
    """Give system prompts this role. As a user's, one opens the request that follows, or ends the one before."""
    if role is None:
        return turns
    if role == "system":
        return [turn._replace(role=role) if turn.role in _SYSTEM_ROLES else turn for turn in turns]
    folded: list[Turn] = []
    joins = False
    for turn in turns:
        is_system = turn.role in _SYSTEM_ROLES
        if is_system and not turn.text:
            continue
        if folded and folded[-1].role == "user" and (is_system or (joins and turn.role == "user")):
            earlier = folded.pop()
            extra = {**(earlier.extra or {}), **(turn.extra or {})}
            folded.append(Turn("user", f"{earlier.text}\n\n{turn.text}", extra=extra))
        else:
            folded.append(turn._replace(role="user") if is_system else turn)
        joins = is_system
    return folded


def _holds(target: str, piece: str) -> bool:
    return piece in target or json.dumps(piece, ensure_ascii=False)[1:-1] in target


def _pieces(turn: Turn) -> Iterator[str]:
    """Yield what a target must hold. Templates quote arguments in many ways, so of those it is each word."""

    def words(value: Any) -> Iterator[str]:
        if isinstance(value, dict | list):
            for each in [*value, *value.values()] if isinstance(value, dict) else value:
                yield from words(each)
        elif isinstance(value, str) or type(value) is int:
            yield from re.findall(r"[A-Za-z0-9]+", str(value))

    yield from (turn.reasoning, turn.text.strip())
    for call in turn.calls:
        yield call.name
        yield from words(call.arguments)


def _refusal(chat: Chat, error: UnsupportedChatError) -> InputError:
    roles = ", ".join(turn.role for turn in chat.turns[:12]) + (", ..." if len(chat.turns) > 12 else "")
    return InputError(
        f"{chat.where}: the chat template {error}; found the roles {roles}.",
        "give a template that can express it as --chat-template FILE or --chat-template MODEL, or change the record.",
    )
