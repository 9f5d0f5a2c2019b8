"""Examples as token ids and labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadmaster.data.chat import ChatRenderer, Span
from loadmaster.data.examples import Chat, Example, Pair, Text

IGNORED = -100  # The label of a position that has no loss, as in transformers.
Ids = NDArray[np.int32]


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


class CausalEncoder:
    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._renderer = ChatRenderer(tokenizer)

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        """The examples are of one format, as those of one file are."""
        templated = any(self._is_templated(example) for example in examples)
        rendered = [self._render(example, templated) for example in examples]
        # A template writes the special tokens itself.
        batch = self._tokenizer(
            [text for text, _ in rendered],
            add_special_tokens=not templated,
            return_attention_mask=False,
            return_offsets_mapping=self._tokenizer.is_fast,
            verbose=False,
        )
        offsets = batch.get("offset_mapping") or [None] * len(examples)
        encoded = []
        for example, (text, spans), ids, places in zip(examples, rendered, batch["input_ids"], offsets, strict=True):
            ends = [end for span in spans for end in span]
            bounds = self._token_bounds(text, ends, ids, places, templated)
            eos = self._tokenizer.eos_token_id
            if not templated and eos is not None and ids[-1:] != [eos]:
                ids.append(eos)
                bounds[-1] = len(ids)
            inputs = np.array(ids[: self._max_length], dtype=np.int32)
            labels = np.full_like(inputs, IGNORED)
            for start, end in zip(bounds[::2], bounds[1::2], strict=True):
                labels[start:end] = inputs[start:end]
            labels[:1] = IGNORED  # Nothing predicts the first token.
            encoded.append(Encoded(example.where, inputs, labels, cut=len(ids) > len(inputs)))
        return encoded

    def _is_templated(self, example: Example) -> bool:
        return isinstance(example, Chat) or (isinstance(example, Pair) and bool(self._tokenizer.chat_template))

    def _render(self, example: Example, templated: bool) -> tuple[str, list[Span]]:
        if isinstance(example, Text):
            return example.text, [(0, len(example.text))]
        if isinstance(example, Chat) or templated:
            return self._renderer.render(example if isinstance(example, Chat) else example.as_chat())
        prompt = example.prompt + example.separator
        return prompt + example.target, [(len(prompt), len(prompt) + len(example.target))]

    def _token_bounds(
        self, text: str, places: list[int], ids: list[int], offsets: list[Span] | None, templated: bool
    ) -> list[int]:
        """For each place in the text, how many tokens lie wholly before it."""
        if offsets is not None:
            ends = np.maximum.accumulate(np.array([end for _, end in offsets], dtype=np.int64))
            return [int(np.searchsorted(ends, place, side="right")) if place else 0 for place in places]
        bounds = []
        for place in places:  # Tokenizers written in Python know no offsets.
            start = self._tokenizer.encode(text[:place], add_special_tokens=not templated, verbose=False)
            bounds.append(shared_start(np.array(start), np.array(ids)))
        return bounds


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
        for text, ids in zip(texts, self._tokenizer(**{side: texts}, verbose=False)["input_ids"], strict=True):
            cut = len(ids) > self._max_length
            if cut:  # The tokenizer's own cut keeps the end marker and the language code.
                ids = self._tokenizer(**{side: text}, truncation=True, max_length=self._max_length)["input_ids"]
                if self._tokenizer.is_fast:
                    self._tokenizer.backend_tokenizer.no_truncation()  # Or it would be saved with the tokenizer.
            encoded.append((np.array(ids, dtype=np.int32), cut))
        return encoded
