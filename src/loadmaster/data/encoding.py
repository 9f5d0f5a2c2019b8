"""Examples as token ids and labels."""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from loadmaster.data.chat import ChatRenderer, Span
from loadmaster.data.examples import Chat, Example, Pair, Text
from loadmaster.data.records import MAX_TEXT_CHARACTERS

IGNORED = -100  # The label of a position that has no loss, as in transformers.
Ids = NDArray[np.int32]

_SETTLED_TOKENS = 256  # Where a text is broken off changes only its last few tokens.
_CHARACTERS_A_TOKEN = 6  # A first guess.


@dataclass(frozen=True)
class Encoded:
    where: str
    inputs: Ids
    labels: Ids  # For a causal model, the inputs with IGNORED outside responses; else the target.
    cut: bool
    reference: str = ""  # The target as written, to score generations against.
    media: bytes = b""  # The processor's call, if the example has an image or a clip.
    media_size: int = 0  # The numbers that the processor makes of them.
    media_digest: bytes = b""
    continues: bool = False  # It is a further sequence of the same example as the one before it.
    window: bool = False  # It is a document, or part of one.


class Tokenized(NamedTuple):
    text: str  # Of a long one, only its opening.
    ids: list[int]
    places: Any  # The tokenizers library's encoding. Tokenizers written in Python know no offsets.


def tokenize_openings(tokenizer: Any, side: str, texts: list[str], tokens: int, **options: Any) -> list[Tokenized]:
    """Enough of each text for `tokens` tokens, so that a book costs no more than the page that is kept of it."""
    done: dict[int, Tokenized] = {}
    enough = tokens + _SETTLED_TOKENS
    characters = enough * _CHARACTERS_A_TOKEN
    while waiting := [number for number in range(len(texts)) if number not in done]:
        openings = [texts[number][:characters] for number in waiting]
        batch = tokenizer(**{side: openings}, return_attention_mask=False, verbose=False, **options)
        encodings = batch.encodings or [None] * len(waiting)
        for number, opening, ids, places in zip(waiting, openings, batch["input_ids"], encodings, strict=True):
            if len(texts[number]) <= characters or len(ids) > enough:
                done[number] = Tokenized(opening, ids, places)
        characters *= 4
    return [done[number] for number in range(len(texts))]


class CausalEncoder:
    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._renderer = ChatRenderer(tokenizer)

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        """The examples are of one format, as those of one file are."""
        templated = any(self._is_templated(example) for example in examples)
        rendered = (
            self._renderer.render_all(list(map(_as_chat, examples))) if templated else list(map(_plain, examples))
        )
        # A template writes the special tokens itself.
        special, eos = not templated, self._tokenizer.eos_token_id
        texts = [text for text, _ in rendered]
        openings = tokenize_openings(self._tokenizer, "text", texts, self._max_length, add_special_tokens=special)
        encoded = []
        for example, (_, spans), opening in zip(examples, rendered, openings, strict=True):
            ids = opening.ids + [eos] * (special and eos is not None and opening.ids[-1:] != [eos])
            inputs = np.array(ids[: self._max_length], dtype=np.int32)
            labels = np.full(len(inputs), IGNORED, dtype=np.int32)
            for span in spans:  # Each is worked out only when it is reached.
                start = max(self._tokens_before(span[0], opening, special), 1)  # Nothing predicts the first token.
                end = self._tokens_before(span[1], opening, special) if templated else len(ids)
                labels[start:end] = inputs[start:end]
                if end >= self._max_length:
                    break
            encoded.append(Encoded(example.where, inputs, labels, cut=len(ids) > len(inputs)))
        return encoded

    def _is_templated(self, example: Example) -> bool:
        return isinstance(example, Chat) or (isinstance(example, Pair) and bool(self._tokenizer.chat_template))

    def _tokens_before(self, place: int, opening: Tokenized, special: bool) -> int:
        """How many tokens lie wholly before a place in the text."""
        if place == 0 or place >= len(opening.text):
            return place and len(opening.ids)
        if opening.places is None:
            start = self._tokenizer.encode(opening.text[:place], add_special_tokens=special, verbose=False)
            return shared_start(np.array(start), np.array(opening.ids))

        def end_of(token: int) -> int:
            """A token that the tokenizer added has no characters, and ends where the one before it does."""
            while token >= 0 and (span := opening.places.token_to_chars(token)) is None:
                token -= 1
            return span[1] if token >= 0 else 0

        return bisect.bisect_right(range(len(opening.ids)), place, key=end_of)


def _as_chat(example: Example) -> Chat:
    assert not isinstance(example, Text)
    return example if isinstance(example, Chat) else example.as_chat()


def _plain(example: Example) -> tuple[str, Iterable[Span]]:
    assert not isinstance(example, Chat)
    if isinstance(example, Text):
        return example.text, [(0, len(example.text))]
    prompt = example.prompt + example.separator
    return prompt + example.target, [(len(prompt), len(prompt) + len(example.target))]


def shared_start(first: Ids, second: Ids) -> int:
    """How many ids the two begin with alike."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


class EncoderDecoderEncoder:
    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._max_length = max_length

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        pairs = [self._as_pair(example) for example in examples]
        sources = self.side("text", [pair.prompt for pair in pairs])
        targets = self.side("text_target", [pair.target for pair in pairs])
        return [
            Encoded(
                pair.where,
                source,
                target if pair.target else target[:0],
                source_cut or target_cut,
                pair.target,
            )
            for pair, (source, source_cut), (target, target_cut) in zip(pairs, sources, targets, strict=True)
        ]

    @staticmethod
    def _as_pair(example: Example) -> Pair:
        assert not isinstance(example, Text)  # `recognise` refuses those.
        if isinstance(example, Pair):
            return example
        return example.as_pair() if example.responses else Pair(example.where, "", "")

    def side(self, side: str, texts: list[str]) -> list[tuple[Ids, bool]]:
        encoded = []
        kept = self._max_length if self._tokenizer.truncation_side == "right" else MAX_TEXT_CHARACTERS
        for text, ids, _ in tokenize_openings(self._tokenizer, side, texts, kept):
            cut = len(ids) > self._max_length
            if cut:  # The tokenizer's own cut keeps the end marker and the language code.
                ids = self._tokenizer(**{side: text}, truncation=True, max_length=self._max_length)["input_ids"]
                if self._tokenizer.is_fast:
                    self._tokenizer.backend_tokenizer.no_truncation()  # Or it would be saved with the tokenizer.
            encoded.append((np.array(ids, dtype=np.int32), cut))
        return encoded
