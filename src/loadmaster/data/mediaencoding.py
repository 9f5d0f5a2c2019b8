"""Examples with images or clips as token ids and labels, by the model's own processor."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from loadmaster.data.attachments import MARK
from loadmaster.data.chat import PLAIN_TEMPLATE, ChatRenderer
from loadmaster.data.decoding import Inspected, blank, inspect
from loadmaster.data.encoding import IGNORED, Encoded, EncoderDecoderEncoder, Ids, shared_start
from loadmaster.data.examples import Chat, Example, Pair, Text
from loadmaster.data.processing import Call, Tensors, audio_extractor, elements, process, sampling_rate
from loadmaster.errors import InputError, first_line
from loadmaster.models.source import ModelSource

# An encoder that reads no ids is counted as if it did, so that a micro-batch of so many tokens means the same work.
_TOKENS_A_SECOND = 50
_ELEMENTS_A_TOKEN = 3 * 16 * 16
_DECODING_THREADS = 8
_MOST_KEPT_SIZES = 4096
_MOST_KEPT_ELEMENTS = 4096  # Smaller arrays are grids and sizes, whose values count.
_NOTHING: Ids = np.zeros(0, dtype=np.int32)

Media = Sequence[Inspected]


class MediaEncoder:
    """Tokens depend on an attachment's size alone, so the processor is shown blanks, and each size only once."""

    def __init__(self, processor: Any, source: ModelSource, max_length: int) -> None:
        self._processor, self._tokenizer = processor, processor.tokenizer
        self._source, self._max_length = source, max_length
        self._rate = sampling_rate(processor)
        self._window = getattr(audio_extractor(processor), "n_samples", None)  # It drops what comes after.
        template = processor.chat_template
        template = template.get("default") if isinstance(template, dict) else template
        self._renderer = ChatRenderer(self._tokenizer, template) if template not in {None, PLAIN_TEMPLATE} else None
        self._by_size: dict[Any, Any] = {}
        self._clip_elements = functools.cache(lambda size: elements(self._run("a clip", [size], {})))
        self.labels_itself = False  # Text that goes round such a processor would be read both ways, labels and all.
        self.long_clips = 0
        self.longest_prompt = 0  # Of the examples that left no room for a response.

    @property
    def templated(self) -> bool:
        return self._renderer is not None

    @property
    def window_seconds(self) -> float:
        return (self._window or math.inf) / self._rate

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        def inspect_all(example: Example) -> Media:
            return [inspect(example.where, each, self._rate) for each in example.attachments]

        with ThreadPoolExecutor(_DECODING_THREADS) as threads, self._each_size_once():
            return list(map(self._encode, examples, threads.map(inspect_all, examples)))

    def _encode(self, example: Example, media: Media) -> Encoded:
        if any(each.kind == "audio" and each.size[0] / self._rate > self.window_seconds for each in media):
            self.long_clips += 1  # Its transcript would teach the model to write what it did not hear.
            return Encoded(example.where, _NOTHING, _NOTHING, cut=False)
        assert not isinstance(example, Text)
        if isinstance(example, Chat) and not example.responses:
            return Encoded(example.where, _NOTHING, _NOTHING, cut=False)
        if self._renderer and not self._source.encoder_decoder:
            return self._conversation(example.as_chat() if isinstance(example, Pair) else example, media)
        pair = example.as_pair() if isinstance(example, Chat) else example
        media = media[: len(pair.attachments)]
        return self._sides(pair, media) if self._source.encoder_decoder else self._continuation(pair, media)

    def _conversation(self, chat: Chat, media: Media) -> Encoded:
        assert self._renderer is not None
        ((text, spans),) = self._renderer.render_all([chat])
        turns = [turn for turn in chat.responses if turn]
        # As the processor's own apply_chat_template has it.
        options = {"text": text, "add_special_tokens": not text.startswith(self._tokenizer.bos_token or "\0")}
        outputs = self._run(chat.where, media, options)
        ids = self._ids(chat.where, outputs, media)
        labels = np.full_like(ids, IGNORED)
        for turn, span in zip(turns, spans, strict=True):
            seen = media[: chat.attachments_before(turn)]
            so_far = (self._run(chat.where, seen, options | {"text": text[:place]}) for place in span)
            start, end = (shared_start(each["input_ids"][0].numpy(), ids) for each in so_far)
            if start >= self._max_length:
                self.longest_prompt = max(self.longest_prompt, start * (turn == turns[0]))
                break
            labels[start:end], last = ids[start:end], turn
        if (labels == IGNORED).all():
            return Encoded(chat.where, _NOTHING, _NOTHING, cut=len(ids) > self._max_length)
        if len(ids) > self._max_length and (count := chat.attachments_before(last)) < len(media):
            # The cut might fall inside a later image, so the turns that nothing is learned from go whole.
            shorter = replace(chat, messages=chat.messages[: last + 1], attachments=chat.attachments[:count])
            return replace(self._conversation(shorter, media[:count]), cut=True)
        return self._causal(chat, media, options, outputs, ids, labels)

    def _continuation(self, pair: Pair, media: Media) -> Encoded:
        """With no template, the target follows what the processor makes of the prompt, as in generation."""
        options, outputs = self._prompt(pair, media)
        if "labels" in outputs:  # The prompt is read both ways, and only the processor can mark where it ends.
            options["suffix"], self.labels_itself = pair.target, True
            outputs = self._run(pair.where, media, options)
            ids, labels = self._ids(pair.where, outputs, media), outputs["labels"][0].numpy().astype(np.int32)
        else:
            prompt = self._ids(pair.where, outputs, media)
            target = self._tokenizer.encode(pair.target, add_special_tokens=False, verbose=False)
            target += [self._tokenizer.eos_token_id] * (self._tokenizer.eos_token_id is not None)
            ids = np.array([*prompt, *target], dtype=np.int32)
            labels = np.array([IGNORED] * len(prompt) + target, dtype=np.int32)
        if (start := int((labels != IGNORED).argmax())) >= self._max_length:
            self.longest_prompt = max(self.longest_prompt, start)
        return self._causal(pair, media, options, outputs, ids, labels)

    def _prompt(self, pair: Pair, media: Media) -> tuple[dict[str, Any], Tensors]:
        """Some processors put in the tokens of an image themselves. The others need its place marked."""
        tokens = (getattr(self._processor, f"{each.kind}_token", "") for each in media)
        marked = MARK.sub(lambda _: f"{next(tokens)}\n", pair.prompt) + pair.separator
        refusals = []
        for text in (MARK.sub("", pair.prompt), marked):
            try:
                outputs = self._run(pair.where, media, {"text": text})
                self._ids(pair.where, outputs, media)
                return {"text": text}, outputs
            except InputError as error:
                refusals.append(error)
        raise refusals[0]

    def _causal(
        self, example: Example, media: Media, options: dict[str, Any], outputs: Tensors, ids: Ids, labels: Ids
    ) -> Encoded:
        labels[:1] = IGNORED
        encoded = Encoded(
            example.where, ids[: self._max_length], labels[: self._max_length], len(ids) > self._max_length
        )
        return _with_media(encoded, example, media, options, elements(outputs))

    def _sides(self, pair: Pair, media: Media) -> Encoded:
        options = {"text": prompt} if (prompt := MARK.sub("", pair.prompt)) else {}
        if media[0].kind == "audio" and len(media) == 1 and not options:
            samples = self._window or media[0].size[0]
            whole_seconds = math.ceil(samples / self._rate) * self._rate
            size = self._clip_elements(Inspected("audio", (whole_seconds,), b""))
            inputs = np.zeros(math.ceil(samples / self._rate * _TOKENS_A_SECOND), dtype=np.int32)
        else:
            outputs = self._run(pair.where, media, options)
            size = elements(outputs)
            if "input_ids" in outputs:
                inputs = self._ids(pair.where, outputs, media)
            elif options or len(media) > 1:
                raise InputError(
                    f"{pair.where}: this model reads one {media[0].kind} and no text, but the example has "
                    f"{len(media)} and the prompt {prompt[:40]!r}.",
                    "give each record one file and the text to learn, and no --source-column or --source-prefix.",
                )
            else:
                inputs = np.zeros(max(1, size // _ELEMENTS_A_TOKEN), dtype=np.int32)
        ((labels, cut),) = EncoderDecoderEncoder(self._tokenizer, self._max_length).side("text_target", [pair.target])
        if labels[0] == getattr(self._source.config, "decoder_start_token_id", None):
            labels = labels[1:]  # The model puts it before the labels itself.
        return _with_media(Encoded(pair.where, inputs, labels, cut, pair.target), pair, media, options, size)

    def _run(self, where: str, media: Media, options: dict[str, Any]) -> Tensors:
        try:
            return process(self._processor, [(each.kind, blank(each.kind, each.size)) for each in media], options)
        except Exception as error:  # Each processor refuses with errors of its own.
            sizes = ", ".join(f"{each.kind} of {' × '.join(map(str, each.size))}" for each in media[:4])
            raise InputError(
                f"{where}: the model's processor refuses this example ({first_line(error)[:300]}); "
                f"it has {sizes or 'no image or clip'}.",
                "change the record to what the processor asks for, or remove it.",
            ) from None

    def _ids(self, where: str, outputs: Tensors, media: Media) -> Ids:
        ids = outputs["input_ids"][0].numpy().astype(np.int32)
        for kind in {each.kind for each in media}:
            token = getattr(self._source.config, f"{kind}_token_id", None)
            if token is not None and token not in ids:
                raise InputError(
                    f"{where}: the model's chat template and processor leave out this example's {kind}.",
                    f"use a model whose template writes {kind} parts in a turn of this role.",
                )
        return ids

    @contextlib.contextmanager
    def _each_size_once(self) -> Iterator[None]:
        """Resizing is most of a processor's time, and for a blank only the shapes of the result matter."""
        images = getattr(self._processor, "image_processor", None)
        if images is None:
            yield
            return
        real = images.preprocess

        def remembered(given: Any, *arguments: Any, **options: Any) -> Any:
            key = repr((_sizes(given), arguments, options))
            if key not in self._by_size:
                if len(self._by_size) == _MOST_KEPT_SIZES:
                    del self._by_size[next(iter(self._by_size))]
                outputs = real(given, *arguments, **options)
                self._by_size[key] = type(outputs), {name: _without_body(each) for name, each in outputs.items()}
            kind, outputs = self._by_size[key]
            return kind(dict(outputs))

        images.preprocess = remembered
        try:
            yield
        finally:
            del images.preprocess


def _sizes(images: Any) -> Any:
    return [_sizes(each) for each in images] if isinstance(images, list | tuple) else images.size


def _without_body(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_body(each) for each in value]
    if not isinstance(value, np.ndarray | Tensor) or math.prod(value.shape) <= _MOST_KEPT_ELEMENTS:
        return value
    if isinstance(value, Tensor):
        return value.new_ones(()).expand(value.shape)
    return np.lib.stride_tricks.as_strided(np.ones(1, value.dtype), value.shape, (0,) * value.ndim)


def _with_media(encoded: Encoded, example: Example, media: Media, options: dict[str, Any], size: int) -> Encoded:
    if not media:
        return encoded
    call = Call(example.attachments, options).to_bytes()
    return replace(encoded, media=call, media_size=size, media_digest=b"".join(each.digest for each in media))
