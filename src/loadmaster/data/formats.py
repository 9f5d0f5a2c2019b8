"""From a record to an example, given which columns hold what."""

from dataclasses import dataclass, replace

from loadmaster.data.attachments import MARK, MediaReader, kind_of_part, place, refusal
from loadmaster.data.examples import Chat, Example, Message, Pair, Text, read_history, read_messages, structured
from loadmaster.data.records import Record, column_key
from loadmaster.errors import InputError, listing

_OPTIONAL = ("system", "system_prompt", "tools", "history", "translation")


@dataclass(frozen=True, kw_only=True)
class Format:
    """With no source, the target is a whole conversation or text."""

    source: str | None = None
    target: str
    context: tuple[str, ...] = ()  # Optional columns that follow the source.
    chat: bool = False
    separator: str = "\n"
    media: MediaReader | None = None  # For a model that takes images or clips.
    captions: bool = False  # The target is about an attachment, and there is no other source.

    def describe(self, first: Record) -> str:
        record = flattened(first)
        context = [column for column in self.context if record.has(column)]
        attached = list(self.media.columns(record)) if self.media else []
        sources = " + ".join(filter(None, (*attached, self.source, *context)))
        used = {column_key(name) for name in (self.source or "", self.target, *context, *attached, *_OPTIONAL)}
        unused = [name for name in record.fields if column_key(name) not in used]
        return (f"{sources} -> " if sources else "") + self.target + (f" (unused: {listing(unused)})" if unused else "")

    def suits(self, record: Record) -> bool:
        return all(map(flattened(record).has, filter(None, (self.source, self.target))))

    def example(self, record: Record, source_prefix: str = "") -> Example | None:
        """None if a cell that the example needs is empty."""
        example = self._text(record := flattened(record), source_prefix)
        if isinstance(example, Chat):
            return self._attach_to_chat(record, example)
        if example is None or self.media is None or isinstance(example, Text):
            return example
        (source,), attachments = place(record, [example.source], 0, *self.media.read(record, []))
        if self.captions and not attachments:
            return None
        return replace(example, source=source, attachments=attachments)

    def _attach_to_chat(self, record: Record, chat: Chat) -> Chat:
        turns = chat.messages
        if self.media is None:
            for kind in filter(None, (kind_of_part(part) for turn in turns for part in turn.get("parts", ()))):
                raise refusal(record, kind)
            return chat
        request = next((number for number, turn in enumerate(turns) if turn["role"] == "user"), 0)
        texts = [turn["content"] for turn in turns]
        texts, attachments = place(record, texts, request, *self.media.read(record, turns))
        turns = [
            {key: value for key, value in turn.items() if key != "parts"} | {"content": text}
            for turn, text in zip(turns, texts, strict=True)
        ]
        if any(turn["role"] == "assistant" and MARK.search(turn["content"]) for turn in turns):
            raise InputError(
                f"{record.where}: a response has an image or a clip, but the model writes only text.",
                "move it to a user's turn.",
            )
        return replace(chat, messages=turns, attachments=attachments)

    def _text(self, record: Record, source_prefix: str) -> Example | None:
        if not self.suits(record) and record.has("translation") and record.get("translation") is None:
            return None
        target = record.value(self.target)
        if self.source is None and not self.chat:
            text = record.as_text(target, repr(self.target))
            if self.captions or (self.media and self.media.read(record, [])[0]):
                return Pair(record.where, source_prefix, text) if text else None
            return Text(record.where, text) if text else None
        system = record.as_text(record.get("system") or record.get("system_prompt"), "'system'")
        if self.source is None or isinstance(record.value(self.source), list):
            return self._chat(record, system, source_prefix)
        parts = [record.as_text(record.value(self.source), repr(self.source))]
        parts += [record.as_text(record.get(column), repr(column)) for column in self.context]
        source, target = "\n\n".join(filter(None, parts)), record.as_text(target, repr(self.target))
        if not source or not target:
            return None
        return Pair(record.where, source_prefix + source, target, system, self.separator, read_history(record))

    def _chat(self, record: Record, system: str, source_prefix: str) -> Chat | None:
        prompt = read_messages(record, self.source) if self.source else []
        turns: list[Message]
        if self.source and not isinstance(target := record.value(self.target), list):
            turns = [{"role": "assistant", "content": record.as_text(target, repr(self.target))}]
        else:
            turns = read_messages(record, self.target)
        if not turns:
            return None
        if system and (prompt + turns)[0]["role"] != "system":
            prompt.insert(0, {"role": "system", "content": system})
        if request := next((turn for turn in prompt + turns if turn["role"] == "user"), None):
            request["content"] = source_prefix + request["content"]
        tools = structured(record, "tools", record.get("tools")) or None
        return Chat(record.where, prompt + turns, tools, first_trained=len(prompt))


def flattened(record: Record) -> Record:
    """The languages of a `translation` object count as columns."""
    translation = record.get("translation")
    return Record(record.where, record.fields | translation) if isinstance(translation, dict) else record
