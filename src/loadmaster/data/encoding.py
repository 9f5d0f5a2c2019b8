"""Examples as token ids and labels."""

import datetime
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from loadmaster.config.errors import InputError
from loadmaster.data.pieces import PieceTokenizer
from loadmaster.data.readers.records import MAX_TEXT_CHARACTERS
from loadmaster.data.render.chat import ChatRenderer, Exchange
from loadmaster.data.render.template import PLAIN_TEMPLATE, default_and_tool_templates
from loadmaster.data.schema.examples import Chat, Example, Text, Turn

IGNORED = -100  # The label of a position that has no loss, as in transformers.
MAX_RESPONSES = 2000  # Each costs two renderings of the turns before it.
Ids = NDArray[np.int32]
NO_IDS: Ids = np.zeros(0, dtype=np.int32)

_SETTLED_TOKENS = 256  # Where a text is broken off changes only its last few tokens.
_CHARACTERS_A_TOKEN = 6  # A first guess.


@dataclass(slots=True)
class Encoded:
    """One sequence. An example that has nothing to train on gives one with no ids."""

    where: str
    inputs: Ids
    labels: Ids  # For a causal model, the inputs with IGNORED outside responses; else the target.
    cut: bool = False  # Of an example's sequences, only the first says so.
    reference: str = ""  # The target as written, to score generations against.
    media: bytes = b""  # The processor's call, if the example has an image or a clip.
    media_size: int = 0  # The numbers that the processor makes of them.
    media_digest: bytes = b""
    continues: bool = False  # It is a further sequence of the same example as the one before it.
    window: bool = False  # It is a document, or part of one.
    # These four are of the whole example, and stand on its first sequence.
    lost: int = 0  # The labelled tokens of a conversation or a pair that the cut took.
    stop_ids: tuple[int, ...] = ()  # The one that ends a plain answer, then the others that its targets end on.
    changes: tuple[str, ...] = ()  # What was done to suit the chat template.
    unused: tuple[str, ...] = ()  # Names what the record holds and the model does not see.


class LengthLimits(NamedTuple):
    """How long sequences may be, in tokens."""

    max_length: int  # A conversation or a pair is cut here.
    window: int  # A document is divided into windows of this length.
    truncate: bool = False  # Only a document's first window is kept.


def tokenize_prefixes(
    tokenizer: Any, side: str, texts: list[str], tokens: int, **options: Any
) -> list[tuple[str, list[int]]]:
    """Return a prefix of each text and its ids, enough for `tokens`, so that a book costs only what is kept of it."""
    done: dict[int, tuple[str, list[int]]] = {}
    enough = tokens + _SETTLED_TOKENS
    characters = enough * _CHARACTERS_A_TOKEN
    while waiting := [number for number in range(len(texts)) if number not in done]:
        prefixes = [texts[number][:characters] for number in waiting]
        batch = tokenizer(**{side: prefixes}, return_attention_mask=False, verbose=False, **options)
        for number, opening, ids in zip(waiting, prefixes, batch["input_ids"], strict=True):
            if len(texts[number]) <= characters or len(ids) > enough:
                done[number] = opening, ids
        characters *= 4
    return [done[number] for number in range(len(texts))]


class _Sequence(NamedTuple):
    ids: list[int]
    targets: list[tuple[int, int]]  # Where each starts and ends.
    last_context: tuple[str, int]  # Its text, and the turn that follows it.


class ConversationEncoder:
    """An encoder of conversations. Each response follows the very ids that the model will be given in use.

    Responses share a sequence for as long as each context begins with the one before and its target.
    """

    def __init__(
        self,
        tokenizer: Any,
        template: str | Mapping[str, str],
        max_length: int,
        today: datetime.datetime,
        placeholders: Mapping[str, str] | None = None,
    ) -> None:
        self._max_length = max_length
        self.template, for_tools = default_and_tool_templates(template, tokenizer, today, placeholders)
        self._renderer, self._tool_renderer = ChatRenderer(self.template), ChatRenderer(for_tools)
        self.pieces = PieceTokenizer(tokenizer, self.template.sample + for_tools.sample)
        self._id_of = functools.cache(tokenizer.convert_tokens_to_ids)
        self._stop_ids = functools.cache(self._ids_of_stops)

    def encode(self, chats: Sequence[Chat]) -> list[Encoded]:
        """Encode conversations of text. Those with a single response are tokenized together."""
        split, pieces, continuations, singles = self.pieces.split, [], [], {}
        for number, chat in enumerate(chats):
            if chat.responses == [len(chat.turns) - 1]:
                exchanges, changes, unused = self._render(chat)
                (exchange,) = exchanges
                context = split(exchange.context)
                pieces += context
                continuations.append((context[-1], exchange.target))
                singles[number] = exchange, context, changes, unused
        self.pieces.precompute(pieces)
        self.pieces.precompute_continuations(continuations)
        encoded = []
        for number, chat in enumerate(chats):
            if number not in singles:
                encoded += [each for each, _ in self.sequences(chat)]
                continue
            exchange, context, changes, unused = singles[number]
            target = self._target(chat.turns[-1], exchange, context[-1])
            single = join(chat.where, self.pieces.ids(context), target, self._max_length)
            single.stop_ids, single.changes, single.unused = self._stop_ids(exchange.stop), changes, unused
            encoded.append(single)
        self.pieces.clear_cache()
        return encoded

    def _render(self, chat: Chat) -> tuple[Iterator[Exchange], tuple[str, ...], tuple[str, ...]]:
        return (self._tool_renderer if chat.tools else self._renderer).render(chat)

    def sequences(
        self, chat: Chat, context_ids: Callable[[str, int], list[int]] | None = None
    ) -> list[tuple[Encoded, tuple[str, int]]]:
        """Return each sequence with its last context and the turn after that. `context_ids` tokenizes such a pair."""
        if not (responses := chat.responses):
            return [(Encoded(chat.where, NO_IDS, NO_IDS), ("", 0))]
        self._check_size(chat, responses)
        exchanges, changes, unused = self._render(chat)
        sequences: list[_Sequence] = []
        stops, lost = [], 0
        shrinks = any(turn.reasoning for turn in chat.turns)  # A template may drop it when a request follows.
        for done, (number, exchange) in enumerate(zip(responses, exchanges, strict=True), 1):
            pieces = self.pieces.split(exchange.context)
            context = context_ids(exchange.context, number) if context_ids else self.pieces.ids(pieces)
            target = self._target(chat.turns[number], exchange, pieces[-1])
            room = max(self._max_length - len(context), 0)
            lost += max(len(target) - room, 0)
            if not room:
                if shrinks and chat.turns[number - 1].role != "user":
                    continue
                lost += sum(self._target_length(chat, later) for later in responses[done:])
                break
            targets = []
            if sequences and context[: len(sequences[-1].ids)] == sequences[-1].ids:
                targets = sequences.pop().targets
            ids = context + target[:room]
            sequences.append(_Sequence(ids, [*targets, (len(context), len(ids))], (exchange.context, number)))
            stops.append(exchange.stop)
        sequences = sequences or [_Sequence([], [], ("", 0))]
        encoded = [_labelled(chat.where, each.ids, each.targets) for each in sequences]
        first = encoded[0]
        first.cut, first.lost, first.changes, first.unused = lost > 0, lost, changes, unused
        first.stop_ids = self._stop_ids(*dict.fromkeys(stops))
        for later in encoded[1:]:
            later.continues = True
        return [(each, sequence.last_context) for each, sequence in zip(encoded, sequences, strict=True)]

    def _ids_of_stops(self, *stops: str) -> tuple[int, ...]:
        return tuple(map(self._id_of, dict.fromkeys([self.template.ending.stop, *stops])))

    def _target(self, turn: Turn, exchange: Exchange, last_piece: str) -> list[int]:
        _, target, stop = exchange
        quoted = [each for each in (stop, *self.template.stops) if each in target and each in repr(turn)]
        ids = (
            _with_stops_as_text(self.pieces, last_piece, target, quoted)
            if quoted
            else self.pieces.after(last_piece, target)
        )
        ids.append(self._id_of(stop))
        return ids

    def _target_length(self, chat: Chat, number: int) -> int:
        """Count the tokens of a response past the cut, after as little context as it can follow."""
        start = number
        while start > 1 and chat.turns[start - 1].role == "tool":
            start -= 1
        earlier = [turn._replace(trained=False) for turn in chat.turns[start - 1 : number]] if start < number else []
        system = [Turn("system", ".")] if chat.turns[0].role == "system" else []
        turns = [*system, Turn("user", "."), *earlier, chat.turns[number]]
        (exchange,) = self._render(replace(chat, turns=turns))[0]
        return len(self._target(turns[-1], exchange, self.pieces.split(exchange.context)[-1]))

    def _check_size(self, chat: Chat, responses: list[int]) -> None:
        if len(responses) <= MAX_RESPONSES:
            return
        last = responses[MAX_RESPONSES]
        turns = [turn._replace(trained=number == last) for number, turn in enumerate(chat.turns[: last + 1])]
        if sum(len(turn.text) for turn in turns) > self._max_length * 8 * _CHARACTERS_A_TOKEN:
            return
        (exchange,) = self._render(replace(chat, turns=turns))[0]
        if len(self.pieces.ids(self.pieces.split(exchange.context))) < self._max_length:
            raise InputError(
                f"{chat.where}: this conversation has {len(responses):,} responses to train; "
                f"the limit is {MAX_RESPONSES:,} within --max-length.",
                "divide it into several conversations.",
            )


def _with_stops_as_text(pieces: PieceTokenizer, last_piece: str, target: str, stops: list[str]) -> list[int]:
    """Tokenize a response that quotes a stop token in ordinary tokens, or the model would learn to stop there."""
    cuts = [found.start() + 1 for found in re.finditer("|".join(map(re.escape, stops)), target)]
    first, *rest = (target[start:end] for start, end in itertools.pairwise([0, *cuts, len(target)]))
    return pieces.after(last_piece, first) + [token for text in rest for token in pieces.after("\n", text)]


def join(where: str, context: list[int], target: list[int], max_length: int) -> Encoded:
    """Join a context and a single response into one sequence."""
    ids = context + target
    if len(ids) <= max_length:
        return _labelled(where, ids, [(len(context), len(ids))])
    encoded = _labelled(where, ids[:max_length] if len(context) < max_length else [], [(len(context), max_length)])
    encoded.cut, encoded.lost = True, min(len(ids) - max_length, len(target))
    return encoded


def _labelled(where: str, ids: list[int], targets: Iterable[tuple[int, int]]) -> Encoded:
    inputs = np.array(ids, dtype=np.int32)
    labels, end = inputs.copy(), 0
    for start, next_end in targets:
        labels[end : start or 1] = IGNORED  # Nothing predicts the first token.
        end = next_end
    return Encoded(where, inputs, labels)


class CausalEncoder:
    """An encoder for causal models. Its results depend on nothing but its arguments and each example itself."""

    def __init__(self, tokenizer: Any, limits: LengthLimits, today: datetime.datetime | None = None) -> None:
        """Take the template that the tokenizer has now. If it has none, only conversations get a plain one."""
        self._tokenizer, self._limits, self._max_length = tokenizer, limits, limits.max_length
        self._template = tokenizer.chat_template
        today = today or datetime.datetime.now()
        self.conversations = ConversationEncoder(tokenizer, self._template or PLAIN_TEMPLATE, limits.max_length, today)
        self._pieces = PieceTokenizer(tokenizer)
        self._eos: str | None = tokenizer.eos_token
        bare, wrapped = (tokenizer.encode("a", add_special_tokens=each) for each in (False, True))
        start = next((at for at in range(len(wrapped)) if wrapped[at : at + len(bare)] == bare), 0)
        # What opens and ends a text where no template writes the special tokens.
        self._bos_ids: list[int] = wrapped[:start]
        self._eos_ids: list[int] = wrapped[start + len(bare) :] if self._eos is None else [tokenizer.eos_token_id]

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        """Encode each example as one or more sequences, in their order."""
        encoded: list[Encoded] = []
        for encode, run in itertools.groupby(examples, self._encoder_for):
            encoded += encode(list(run))
        return encoded

    def _encoder_for(self, example: Example) -> Callable[[list[Any]], list[Encoded]]:
        if isinstance(example, Text):
            return self._encode_documents
        return self.conversations.encode if self._template or example.separator is None else self._encode_pairs

    def _encode_documents(self, documents: list[Text]) -> list[Encoded]:
        texts, length = [document.text for document in documents], self._limits.window
        if self._limits.truncate:
            prefixes = tokenize_prefixes(self._tokenizer, "text", texts, length, add_special_tokens=False)
            tokenized = [ids for _, ids in prefixes]
        else:
            self._pieces.precompute(texts)
            tokenized = [self._pieces.ids([text]) for text in texts]
            self._pieces.clear_cache()
        encoded = []
        for document, bare in zip(documents, tokenized, strict=True):
            ids = self._with_eos(self._with_bos(bare))
            first = _labelled(document.where, ids[:length], [(0, length)])
            first.stop_ids, first.cut = tuple(self._eos_ids[-1:]), self._limits.truncate and len(ids) > length
            encoded += [first] if self._limits.truncate else [first, *self._later_windows(document.where, ids)]
        for each in encoded:
            each.window = True
        return encoded

    def _later_windows(self, where: str, ids: list[int]) -> Iterator[Encoded]:
        """Divide the rest of a document so that each token is trained once, and only the last window ends it.

        Nothing predicts a sequence's first token, so a window opens with the token before it, unlabelled. The
        tokenizer's start token stands before that, since some models fail without it.
        """
        length = self._limits.window
        opening = self._bos_ids[: length - 2]
        stride = length - len(opening) - 1
        for start in range(length, len(ids), stride):
            yield _labelled(where, opening + ids[start - 1 : start + stride], [(len(opening) + 1, length)])

    def _encode_pairs(self, pairs: list[Chat]) -> list[Encoded]:
        """Encode pairs with no template: the target follows the source and its separator."""
        pieces, eos = self._pieces, self._eos
        texts = [(f"{pair.source}{pair.separator}", pair.target) for pair in pairs]
        pieces.precompute_continuations(texts)
        encoded = []
        for pair, (source, target) in zip(pairs, texts, strict=True):
            if eos and eos in target:
                target = target.rstrip().removesuffix(eos) if target.rstrip().endswith(eos) else target
                ids = _with_stops_as_text(pieces, source, target, [eos])
            else:
                ids = pieces.after(source, target)
            encoded.append(
                join(pair.where, self._with_bos(pieces.ids([source])), self._with_eos(ids), self._max_length)
            )
            encoded[-1].stop_ids = tuple(self._eos_ids[-1:])
            encoded[-1].unused = pair.left_out_as_pair() if len(pair.turns) > 2 or pair.options else ()
        pieces.clear_cache()
        return encoded

    def _with_bos(self, ids: list[int]) -> list[int]:
        """Prepend the start token, unless the text has its own."""
        return ids if ids[: len(self._bos_ids)] == self._bos_ids else self._bos_ids + ids

    def _with_eos(self, ids: list[int]) -> list[int]:
        return ids if ids[-len(self._eos_ids) :] == self._eos_ids else ids + self._eos_ids


class EncoderDecoderEncoder:
    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._max_length = max_length

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        chats = [example for example in examples if isinstance(example, Chat)]
        assert len(chats) == len(examples)  # `recognise` refuses plain text.
        references = [chat.target if chat.turns[-1].trained else "" for chat in chats]
        sources = self.tokenize_side("text", [chat.source for chat in chats])
        targets = self.tokenize_side("text_target", references)
        encoded = []
        for chat, reference, source, target in zip(chats, references, sources, targets, strict=True):
            (inputs, source_cut), (labels, target_cut) = source, target
            each = Encoded(chat.where, inputs, labels if reference else NO_IDS, source_cut or target_cut, reference)
            if target_cut:
                each.lost = len(self._tokenizer(text_target=reference, verbose=False)["input_ids"]) - self._max_length
            each.unused = chat.left_out_as_pair()
            encoded.append(each)
        return encoded

    def tokenize_side(self, side: str, texts: list[str]) -> list[tuple[Ids, bool]]:
        encoded = []
        kept = self._max_length if self._tokenizer.truncation_side == "right" else MAX_TEXT_CHARACTERS
        for text, ids in tokenize_prefixes(self._tokenizer, side, texts, kept):
            cut = len(ids) > self._max_length
            if cut:  # The tokenizer's own cut keeps the end marker and the language code.
                ids = self._tokenizer(**{side: text}, truncation=True, max_length=self._max_length)["input_ids"]
                if self._tokenizer.is_fast:
                    self._tokenizer.backend_tokenizer.no_truncation()  # Or it would be saved with the tokenizer.
            encoded.append((np.array(ids, dtype=np.int32), cut))
        return encoded
