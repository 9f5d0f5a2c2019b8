"""Reading a record's turns and tools, in the spellings of OpenAI, Anthropic, ShareGPT, Alpaca and other trainers."""

import ast
import contextlib
import functools
import itertools
import json
import re
import unicodedata
from typing import Any

from loadmaster.config.errors import InputError, excerpt
from loadmaster.data.media.attachments import MARK, MARKS, kind_of_part
from loadmaster.data.readers.records import Record, column_key, is_turn
from loadmaster.data.schema.examples import ToolCall, Turn

MAX_TURNS = 100_000
MAX_NESTING = 64
USUAL_ROLES = frozenset({"system", "developer", "user", "assistant", "tool"})

_CALL = "tool_call"  # The role of a turn whose text is a call, as JSON.
_ROLES = {
    **dict.fromkeys(("gpt", "chatgpt", "bot", "chatbot", "ai", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_calls"), _CALL),
    **dict.fromkeys(("observation", "function", "ipython", "tool_response", "tool_result"), "tool"),
    **dict.fromkeys(("function_response", "function_call_output"), "tool"),
    "human": "user",
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
REASONING_COLUMNS = (*_REASONING, "cot", "complex_cot", "chain_of_thought")
_CONTENT = ("content", "value", "text", "parts")
_CONTENT_KEYS = {*_CONTENT, *_REASONING, "tool_calls", "function_call"}  # A turn has one of these keys at least.
# Whether a true value of the key means that the turn is trained. They are OpenAI's, axolotl's, ms-swift's,
# LLaMA-Factory's and torchtune's, and their near spellings.
_FLAGS = {
    **dict.fromkeys(("weight", "train", "training", "trainable", "loss", "loss_scale", "loss_weight"), True),
    **dict.fromkeys(("loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("masked", "mask"), False),
}
_SPAN_FLAGS = ("train_detail", "training_detail")
_SPELT_FLAGS = {"true": 1, "yes": 1, "false": 0, "no": 0}
# These keys are flags only on a response, and only with such values: a label may also be a class.
_VERDICTS = {
    **dict.fromkeys(("label", "kto_tag", "feedback", "thumbs", "thumbs_up", "good", "correct", "desirable"), True),
    **dict.fromkeys(("chosen", "accepted", "approved", "include", "learn", "do_train", "compute_loss"), True),
    **dict.fromkeys(("bad", "incorrect", "rejected", "thumbs_down", "exclude", "excluded", "ignore", "skip"), False),
}
_SPELT_VERDICTS = {
    **dict.fromkeys(("true", "yes", "1", "1.0", "good", "correct", "chosen", "up", "thumbs_up"), True),
    **dict.fromkeys(("false", "no", "0", "0.0", "_1", "_1.0"), False),  # `column_key` writes -1 so.
    **dict.fromkeys(("bad", "incorrect", "wrong", "rejected", "down", "thumbs_down"), False),
}
_CALL_PARTS = {"tool_use", "tool_call", "function_call"}
_RESULT_PARTS = {"tool_result", "tool_response"}
_TEXT_PARTS = {None, "text", "input_text", "output_text", "refusal"}
_STRUCTURED = re.compile(r"""\s*"?(\{|\[\s*([\[\](]|["']?\{))""")
_PRINTED = re.compile(r"[\s\[({]+'")
# A generation prompt may have opened it. But a closing tag alone that follows a space or a quotation mark is quoted.
_INLINE_REASONING = re.compile(r"""(?:\s*<think>|(?!.*<think>|.*[ `'"]</think>))(.*?)</think>\s*""", re.DOTALL)


def text_turn(role: str, text: str, trained: bool = False) -> Turn:
    """Make a turn of text alone. A response may open with its reasoning, between <think> tags."""
    if role == "assistant" and "</think>" in text and (found := _INLINE_REASONING.match(text)):
        return Turn(role, text[found.end() :], trained, found[1].strip(), found[0])
    return Turn(role, text, trained)


def is_structured(value: Any) -> bool:
    """Say whether a cell holds an object, or a list of objects or of lists, also as text. An empty list counts."""
    if isinstance(value, list):
        return all(isinstance(each, list) or is_structured(each) for each in value)
    return isinstance(value, dict) or (isinstance(value, str) and bool(_STRUCTURED.match(value)))


class MessageReader:
    """Reads one record, and gathers in `unused` the names of what it has to leave out."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self.unused: list[str] = []

    def turns(self, column: str, trained: bool) -> list[Turn]:
        """Read a column of turns. `trained` says whether its responses are, where they carry no flag against it."""
        messages = self._structured(column) or []
        messages = [messages] if is_turn(messages) else messages
        if not isinstance(messages, list):
            raise self._not_messages(column, messages)
        if len(messages) > MAX_TURNS:
            raise self._error(
                f"{column!r} has {len(messages):,} turns; the limit is {MAX_TURNS:,}.",
                "divide it into several conversations.",
            )
        turns: list[Turn] = []
        for message in messages:
            role, read = self._message(column, message, trained)
            if role == _CALL and turns and turns[-1].role == "assistant" and turns[-1].trained == read[0].trained:
                earlier, call = turns.pop(), read[0]  # Some formats give each call of a response a turn of its own.
                reasoning = "\n\n".join(filter(None, (earlier.reasoning, call.reasoning)))
                inline = "" if call.reasoning else earlier.inline
                read = [earlier._replace(calls=earlier.calls + call.calls, reasoning=reasoning, inline=inline)]
            turns += read
        return turns

    def history(self) -> list[Turn]:
        """Read Alpaca's earlier requests with their responses, which are context only."""
        history = self._structured("history")
        if not isinstance(history, list) or not all(isinstance(each, list) and len(each) == 2 for each in history):
            return self.turns("history", trained=False)
        turns = (turn for exchange in history for turn in zip(("user", "assistant"), exchange, strict=True))
        return [text_turn(role, text) for role, value in turns if (text := self._record.as_text(value, "'history'"))]

    def tools(self, column: str) -> list[dict[str, Any]] | None:
        """Read tools in the form that chat templates take: {"type": "function", "function": schema}."""
        given = self._structured(column) or []
        tools = [self._json(each, repr(column)) for each in (given if isinstance(given, list) else [given])]
        if not all(isinstance(tool, dict) for tool in tools):
            raise self._error(
                f"{column!r} should be a JSON list of tools; found {excerpt(given)}.",
                'write each tool like {"name": "...", "description": "...", "parameters": {...}}.',
            )
        nulls: list[str] = []
        bare = self._without_nulls(tools, nulls)
        tools = bare if set(nulls) - {"default", "const"} else tools  # Those two may mean null.
        self._record.as_text(json.dumps(tools, ensure_ascii=False, default=str), repr(column))
        return list(map(_as_function, tools)) or None

    def system(self, column: str) -> str:
        """Read a system prompt in a column of its own, as text or as parts of text."""
        value = self._record.get(column)
        if isinstance(value, list) and not (turn := self._content("system", value)[1]).parts:
            return turn.text
        return self._record.as_text(value, repr(column))

    def options(self, column: str) -> dict[str, Any] | None:
        """Read the variables that the record sets for the chat template."""
        options = self._structured(column) or {}
        if not isinstance(options, dict):
            raise self._error(
                f"{column!r} should be a JSON object; found {excerpt(options)}.", 'write it like {"name": "value"}.'
            )
        return self._without_nulls(options, []) or None

    def _structured(self, column: str) -> Any:
        """Read a list or object, which a table holds as JSON text, or as pandas prints it."""
        value = self._record.get(column)
        if isinstance(value, str) and _PRINTED.match(value):
            with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
                value = json.dumps(ast.literal_eval(value.strip()))
        return self._json(value, repr(column)) if value == value else None

    def _json(self, value: Any, what: str) -> Any:
        try:
            while isinstance(value, str):  # Some exports encode it twice.
                value = json.loads(value) if value.strip() else None
        except (ValueError, RecursionError):
            raise self._error(
                f"{what} should be a JSON list or object; found {excerpt(value)}.",
                "write it as JSON, with double quotation marks.",
            ) from None
        return value

    def _message(self, column: str, message: Any, trained: bool) -> tuple[str, list[Turn]]:
        """Return a message's role as written, and its turns: a user's message may also hold the results of calls."""
        message = self._json(message, "a turn") if isinstance(message, str) and message.startswith("{") else message
        if not isinstance(message, dict):
            raise self._not_messages(column, message)
        # Parquet fills absent keys with null, which templates would take for present.
        keys = {column_key(name): value for name, value in message.items() if value is not None}
        role = keys.pop("from", None) or keys.get("role")
        keys.pop("role", None)
        if not (isinstance(role, str) and (role := _role(role))) or _CONTENT_KEYS.isdisjoint(map(column_key, message)):
            raise self._not_messages(column, message)
        content = next((keys.pop(name) for name in _CONTENT if keys.get(name, "") != ""), None)
        if not keys and role != _CALL and isinstance(content, str):
            text = self._record.as_text(content, "a turn's content")
            return role, [text_turn(role, text, trained and role == "assistant" and bool(text))]
        results, turn = self._content(role, content)
        turn = self._with_keys(turn, keys | dict(turn.extra or {}), trained)
        return role, [*results, turn] if turn.text or turn.calls or not results else results

    def _with_keys(self, turn: Turn, keys: dict[str, Any], trained: bool) -> Turn:
        if turn.role == "assistant":
            given = [self._record.as_text(keys.pop(name), repr(name)) for name in _REASONING if name in keys]
            reasoning = "\n\n".join(dict.fromkeys(each.strip() for each in (*given, turn.reasoning) if each))
            calls = turn.calls
            for name in ("tool_calls", "function_call"):
                calls += self._calls(keys.pop(name, None))
            inline = turn.inline if reasoning == turn.reasoning else ""
            turn = turn._replace(reasoning=reasoning, calls=calls, inline=inline)
            trained = self._passes_verdicts(keys) and trained
        elif turn.role == "tool":
            call_id, name = (self._record.as_text(keys.pop(key, None), repr(key)) for key in ("tool_call_id", "name"))
            turn = turn._replace(call_id=call_id, name=name)
        flag = self._flag(keys)
        if flag and turn.role != "assistant":
            self.unused.append("the flag to train a turn that is not the assistant's")
        filled = bool(turn.text or turn.calls or turn.reasoning)
        extra = {key: value for key, value in keys.items() if value not in ("", [], {})}
        if extra:
            extra = self._without_nulls(extra, [])
            self._record.as_text(json.dumps(extra, ensure_ascii=False), "a turn")
        return turn._replace(
            trained=trained and filled and turn.role == "assistant" and flag is not False, extra=extra or None
        )

    def _flag(self, keys: dict[str, Any]) -> bool | None:
        """Pop the keys that say whether to train a turn, and return their verdict, or None if there are none."""
        flags = [self._is_set(name, keys.pop(name)) == _FLAGS[name] for name in _FLAGS if name in keys]
        for spans in (keys.pop(name) for name in _SPAN_FLAGS if name in keys):
            listed = spans if isinstance(spans, list) else [spans]
            flags.append(self._whole_turn_flag([self._flag(dict(each)) for each in listed if isinstance(each, dict)]))
        return all(flag is not False for flag in flags) if flags else None

    def _passes_verdicts(self, keys: dict[str, Any]) -> bool:
        """Pop the keys that judge a response, and say whether none is against it."""
        passes = True
        for name in [name for name in keys if name.removeprefix("is_") in _VERDICTS]:
            if (verdict := _SPELT_VERDICTS.get(column_key(str(keys[name])[:20]))) is not None:
                del keys[name]
                if verdict != _VERDICTS[name.removeprefix("is_")]:
                    self.unused.append(f"responses that their {name!r} excludes, which are only read")
                    passes = False
        return passes

    def _whole_turn_flag(self, flags: list[bool | None]) -> bool:
        if False in flags and len(set(flags)) > 1:
            raise self._error(
                "a turn marks only a part of its text for training, but a response is trained whole.",
                'flag the whole turn, as with "train": false, or divide it.',
            )
        return False not in flags

    def _is_set(self, name: str, value: Any) -> bool:
        try:
            number = float(_SPELT_FLAGS.get(value.strip().lower(), value) if isinstance(value, str) else value)
        except (TypeError, ValueError, OverflowError):
            number = -1
        if not number >= 0:
            raise self._error(
                f"a turn's {name!r} should be true, false or a weight of 0 or more; found {excerpt(value)}.",
                "write true or false.",
            )
        if number not in {0, 1}:
            self.unused.append(f"a {name!r} other than 0 or 1, which counts as 1")
        return number > 0

    def _content(self, role: str, content: Any) -> tuple[list[Turn], Turn]:
        """Return the tool results that a turn's content holds, and the rest of it."""
        if role == _CALL:
            turn = text_turn("assistant", content) if isinstance(content, str) else Turn("assistant", "")
            return [], turn._replace(text="", calls=self._calls(turn.text or (None if turn.inline else content)))
        if role == "tool" and isinstance(content, list | dict) and not _is_parts(content):
            self._without_nulls(content, [])
            content = json.dumps(content, ensure_ascii=False, default=str)
        if not isinstance(content, list) and not (isinstance(content, dict) and "type" in content):
            return [], text_turn(role, self._record.as_text(content, "a turn's content"))
        texts, thoughts, attached, results, flags = [], [], [], [], []
        calls: tuple[ToolCall, ...] = ()
        for part in content if isinstance(content, list) else [content]:
            keys = {key: value for key, value in part.items() if value is not None} if isinstance(part, dict) else {}
            kind = str(keys["type"]) if "type" in keys else None
            flags.append(self._flag(keys))
            if media := kind_of_part(part):
                texts.append(MARKS[media])
                attached.append(part)
            elif kind in _CALL_PARTS and role == "assistant":
                calls += self._calls(keys.get("value") or keys.get(kind) or keys)
            elif kind in _RESULT_PARTS:
                result = self._content("tool", keys.get("content", keys.get("value")))[1]
                call_id = keys.get("tool_use_id") or keys.get("tool_call_id")
                results.append(result._replace(call_id=self._record.as_text(call_id, "a result's id")))
            elif kind in _REASONING and role == "assistant":
                thought = next((keys[name] for name in (*_REASONING, *_CONTENT) if name in keys), None)
                thoughts.append(self._content("reasoning", thought)[1].text.strip())
            elif kind == "redacted_thinking":
                self.unused.append("redacted thinking")
            else:
                texts.append(self._text_part(part, kind, keys))
        text = "".join(texts)
        turn = text_turn(role, text if text.strip() else "")._replace(calls=calls, parts=tuple(attached))
        if any(thoughts):
            turn = turn._replace(reasoning="\n\n".join(filter(None, (*thoughts, turn.reasoning))), inline="")
        excluded = role == "assistant" and not self._whole_turn_flag(flags)
        return results, turn._replace(extra={"train": False} if excluded else None)

    def _text_part(self, part: Any, kind: str | None, keys: dict[str, Any]) -> str:
        if isinstance(part, dict):
            names = [name for name in (*_CONTENT, "refusal") if name in keys]
            if kind not in _TEXT_PARTS or not (names or kind):
                raise self._error(
                    f"a turn has a part that is not text, reasoning, a call, a result, an image or a clip: "
                    f"{excerpt(keys)}.",
                    'remove it, or write it like {"type": "text", "text": "..."}.',
                )
            part = keys[names[0]] if names else ""
        return part if isinstance(part, str) and part.isspace() else self._record.as_text(part, "a turn's content")

    def _calls(self, given: Any) -> tuple[ToolCall, ...]:
        calls = self._json(given, "a tool call") or []
        return tuple(
            self._call(each, isinstance(given, str)) for each in (calls if isinstance(calls, list) else [calls])
        )

    def _call(self, given: Any, from_text: bool) -> ToolCall:
        call = self._json(given, "a tool call")
        function = self._json(call.get("function") or call, "a tool call") if isinstance(call, dict) else None
        if not isinstance(function, dict) or not (name := self._record.as_text(function.get("name"), "a call's name")):
            raise self._error(
                f"a tool call should name its function; found {excerpt(call)}.",
                'write it like {"function": {"name": "...", "arguments": {...}}}.',
            )
        spellings = (function.get(key) for key in ("arguments", "input", "parameters", "args"))
        written = next((each for each in spellings if each is not None), None)
        arguments = self._json(written, f"the arguments of {excerpt(name)}")
        if arguments is not None and not isinstance(arguments, dict):
            raise self._error(
                f"the arguments of {excerpt(name)} should be a JSON object; found {excerpt(arguments)}.",
                'write them like {"name": "value"}.',
            )
        nulls: list[str] = []
        bare = self._without_nulls(arguments or {}, nulls)
        if nulls and (from_text or isinstance(given, str) or isinstance(written, str)):
            bare = arguments  # No table has filled these in.
        elif nulls:
            self.unused.append("null arguments of a tool call")
        self._record.as_text(json.dumps(bare, ensure_ascii=False), "a tool call")
        spelt = written if isinstance(written, str) and written.lstrip().startswith("{") else ""
        return ToolCall(name, bare, self._record.as_text(call.get("id") or call.get("call_id"), "a call's id"), spelt)

    def _without_nulls(self, value: Any, removed: list[str], depth: int = 0) -> Any:
        """Drop null keys, since Arrow gives each object in a column the keys of all the others."""
        if depth > MAX_NESTING:
            raise self._error(f"a turn or a tool is nested more than {MAX_NESTING} levels deep.", "flatten it.")
        if isinstance(value, list):
            return [self._without_nulls(each, removed, depth + 1) for each in value]
        if isinstance(value, dict):
            removed += [key for key, each in value.items() if each is None]
            return {
                key: self._without_nulls(each, removed, depth + 1) for key, each in value.items() if each is not None
            }
        return value if value is None or isinstance(value, str | int | float) else str(value)

    def _not_messages(self, column: str, found: Any) -> InputError:
        return self._error(
            f"{column!r} should be a JSON list of turns; found {excerpt(found)}.",
            'write each turn like {"role": "user", "content": "..."}.',
        )

    def _error(self, problem: str, fix: str) -> InputError:
        return InputError(f"{self._record.where}: {problem}", fix)


def link_tool_results(turns: list[Turn]) -> list[Turn]:
    """Give each call an id, and each result its call's id and name. A result with no id answers the next call."""
    linked: list[Turn] = []
    waiting: list[ToolCall] = []
    count = 0
    for are_results, group in itertools.groupby(turns, lambda turn: turn.role == "tool"):
        run = list(group)
        named = {turn.call_id for turn in run} if are_results else set()
        for turn in run:
            if turn.calls:
                calls = [call._replace(id=call.id or numbered_id(count + at)) for at, call in enumerate(turn.calls)]
                count += len(calls)
                if not (linked and linked[-1].calls):
                    waiting = []
                waiting += calls
                linked.append(turn._replace(calls=tuple(calls)))
            elif are_results and waiting:
                by_id = [call for call in waiting if call.id == turn.call_id]
                free = by_id or [call for call in waiting if call.id not in named] or waiting
                call = next((call for call in free if call.name == turn.name), free[0])
                waiting.remove(call)
                linked.append(turn._replace(call_id=call.id, name=turn.name or call.name))
            else:
                linked.append(turn)
    return linked


def numbered_id(number: int) -> str:
    """Make a call id of nine letters and digits, which the strictest templates ask for."""
    return f"call{number:05}"


@functools.lru_cache(maxsize=256)
def _role(written: str) -> str:
    role = unicodedata.normalize("NFKC", written).strip().rstrip(".:").lower()
    return _ROLES.get(role, role) if not MARK.search(role) and role.isprintable() else ""


def _is_parts(content: list[Any] | dict[str, Any]) -> bool:
    """Say whether a result is a list of typed parts, and not the tool's own JSON."""
    if not (isinstance(content, list) and content and all(isinstance(part, dict) for part in content)):
        return False
    kinds = ("text", "input_text", "tool_result")
    return all("type" in part and (part["type"] in kinds or kind_of_part(part)) for part in content)


def _as_function(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool or "name" not in tool:
        return tool if "type" in tool else {"type": "function"} | tool
    schema = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": schema}
