"""Examples with images or clips as token ids and labels, by the model's own processor."""

import contextlib
import datetime
import functools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from loadmaster.config.errors import InputError, Log, first_line
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.data.encoding import IGNORED, NO_IDS, ConversationEncoder, Encoded, EncoderDecoderEncoder, Ids, join
from loadmaster.data.media.attachments import MARK, MARKS, MediaInfo, dummy_media, inspect
from loadmaster.data.media.processing import ProcessorCall, Tensors, audio_extractor, elements, process, sampling_rate
from loadmaster.data.render.template import PLAIN_TEMPLATE
from loadmaster.data.schema.examples import Chat

# An encoder that reads no ids is counted as if it did, so that a micro-batch of so many tokens means the same work.
_TOKENS_A_SECOND = 50
_ELEMENTS_A_TOKEN = 3 * 16 * 16
_DECODING_THREADS = 8
_MAX_KEPT_SIZES = 4096
_MAX_KEPT_ELEMENTS = 4096  # Smaller arrays are grids and sizes, whose values count.

Media = Sequence[MediaInfo]


class MediaEncoder:
    """An encoder of chats with media. Tokens depend only on their sizes, so the processor sees a blank of each."""

    def __init__(self, processor: Any, source: ModelSource, max_length: int, today: datetime.datetime) -> None:
        self._processor, self._tokenizer = processor, processor.tokenizer
        self._source, self._max_length = source, max_length
        self._rate = sampling_rate(processor)
        self._window = getattr(audio_extractor(processor), "n_samples", None)  # It drops what comes after.
        self._window_seconds = (self._window or math.inf) / self._rate
        self._eos_ids = [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]
        self.conversations: ConversationEncoder | None = None  # If it has a chat template.
        if (template := processor.chat_template) and template != PLAIN_TEMPLATE and not source.encoder_decoder:
            placeholders = {kind: str(getattr(processor, f"{kind}_token", "")) for kind in MARKS}
            self.conversations = ConversationEncoder(self._tokenizer, template, max_length, today, placeholders)
        self._by_size: dict[Any, Any] = {}
        self._clip_elements = functools.cache(lambda size: elements(self._run("a clip", [size], {})))
        self.labels_itself = False  # Text that goes round such a processor would be read both ways, labels and all.
        self._long_clips = 0
        self._longest_prompt = 0  # Of the examples that left no room for a response.

    def encode(self, chats: Sequence[Chat]) -> list[list[Encoded]]:
        """Return the sequences of each conversation."""

        def inspect_all(chat: Chat) -> Media:
            return [inspect(chat.where, each, self._rate) for each in chat.attachments]

        with ThreadPoolExecutor(_DECODING_THREADS) as threads, self._caching_by_size():
            return list(map(self._encode, chats, threads.map(inspect_all, chats)))

    def log_left_out(self, split: str, log: Log) -> None:
        """Say which examples were left out since the last call."""
        if self._long_clips:
            log(
                f"{self._long_clips:,} examples of {split} are left out, since the model hears "
                f"only the first {self._window_seconds:g} s of a clip. Divide them to train on them."
            )
        if self._longest_prompt:
            log(
                f"examples of {split} are left out, since their images or clips and prompts take up to "
                f"{self._longest_prompt:,} tokens. A --max-length above that keeps them."
            )
        self._long_clips = self._longest_prompt = 0

    def _encode(self, chat: Chat, media: Media) -> list[Encoded]:
        if any(each.kind == "audio" and each.size[0] / self._rate > self._window_seconds for each in media):
            self._long_clips += 1  # Its transcript would teach the model to write what it did not hear.
            return [Encoded(chat.where, NO_IDS, NO_IDS)]
        if not chat.responses:
            return [Encoded(chat.where, NO_IDS, NO_IDS)]
        if self.conversations:
            return self._encode_conversation(self.conversations, chat, media)
        unused = chat.left_out_as_pair()
        encoded = (
            self._encode_seq2seq(chat, media) if self._source.encoder_decoder else self._encode_causal(chat, media)
        )
        return [replace(encoded, unused=unused)]

    def _encode_conversation(self, conversations: ConversationEncoder, chat: Chat, media: Media) -> list[Encoded]:
        """Encode a chat. The processor makes each context, so a cut never falls inside an image. A target is text."""
        sizes, lengths = {}, []

        def options(context: str) -> dict[str, Any]:
            """Return the arguments as the processor's own apply_chat_template has them."""
            return {"text": context, "add_special_tokens": not context.startswith(self._tokenizer.bos_token or "\0")}

        def context_ids(context: str, turn: int) -> list[int]:
            seen = media[: chat.attachments_before(turn)]
            outputs = self._run(chat.where, seen, options(context))
            ids = self._ids(chat.where, outputs, seen)
            sizes[turn] = elements(outputs)
            lengths.append(len(ids))
            return ids.tolist()

        sequences = conversations.sequences(chat, context_ids)
        conversations.pieces.clear_cache()
        if lengths[0] >= self._max_length:
            self._longest_prompt = max(self._longest_prompt, lengths[0])
        return [
            _with_media(encoded, chat, media[: chat.attachments_before(turn)], options(context), sizes.get(turn, 0))
            for encoded, (context, turn) in sequences
        ]

    def _encode_causal(self, pair: Chat, media: Media) -> Encoded:
        """Encode a pair with no template: the target follows the processed prompt, as in generation."""
        options, outputs = self._prompt(pair, media)
        if "labels" in outputs:  # The prompt is read both ways, and only the processor can mark where it ends.
            options["suffix"], self.labels_itself = pair.target, True
            outputs = self._run(pair.where, media, options)
            ids = self._ids(pair.where, outputs, media).tolist()
            start = int((outputs["labels"][0].numpy() != IGNORED).argmax())
            prompt, target = ids[:start], ids[start:]
        else:
            prompt = self._ids(pair.where, outputs, media).tolist()
            target = self._tokenizer.encode(pair.target, add_special_tokens=False, verbose=False) + self._eos_ids
        if len(prompt) >= self._max_length:
            self._longest_prompt = max(self._longest_prompt, len(prompt))
        encoded = replace(join(pair.where, prompt, target, self._max_length), stop_ids=tuple(self._eos_ids))
        return _with_media(encoded, pair, media, options, elements(outputs))

    def _prompt(self, pair: Chat, media: Media) -> tuple[dict[str, Any], Tensors]:
        """Process the prompt. Some processors put in an image's tokens themselves; others need its place marked."""
        tokens = (getattr(self._processor, f"{each.kind}_token", "") for each in media)
        separator = "\n" if pair.separator is None else pair.separator
        marked = MARK.sub(lambda _: f"{next(tokens)}\n", pair.source) + separator
        refusals = []
        for text in (MARK.sub("", pair.source), marked):
            try:
                outputs = self._run(pair.where, media, {"text": text})
                self._ids(pair.where, outputs, media)
                return {"text": text}, outputs
            except InputError as error:
                refusals.append(error)
        raise refusals[0]

    def _encode_seq2seq(self, pair: Chat, media: Media) -> Encoded:
        options = {"text": prompt} if (prompt := MARK.sub("", pair.source)) else {}
        if media[0].kind == "audio" and len(media) == 1 and not options:
            samples = self._window or media[0].size[0]
            whole_seconds = math.ceil(samples / self._rate) * self._rate
            size = self._clip_elements(MediaInfo("audio", (whole_seconds,), b""))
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
        ((labels, cut),) = EncoderDecoderEncoder(self._tokenizer, self._max_length).tokenize_side(
            "text_target", [pair.target]
        )
        if labels[0] == getattr(self._source.config, "decoder_start_token_id", None):
            labels = labels[1:]  # The model puts it before the labels itself.
        return _with_media(Encoded(pair.where, inputs, labels, cut, pair.target), pair, media, options, size)

    def _run(self, where: str, media: Media, options: dict[str, Any]) -> Tensors:
        try:
            return process(self._processor, [(each.kind, dummy_media(each.kind, each.size)) for each in media], options)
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
    def _caching_by_size(self) -> Iterator[None]:
        """Cache the image processor by size. Resizing is most of its time, and for a blank only the shapes matter."""
        images = getattr(self._processor, "image_processor", None)
        if images is None:
            yield
            return
        real = images.preprocess

        def cached(given: Any, *arguments: Any, **options: Any) -> Any:
            key = repr((_sizes(given), arguments, options))
            if key not in self._by_size:
                if len(self._by_size) == _MAX_KEPT_SIZES:
                    del self._by_size[next(iter(self._by_size))]
                outputs = real(given, *arguments, **options)
                self._by_size[key] = type(outputs), {name: _shape_only(each) for name, each in outputs.items()}
            kind, outputs = self._by_size[key]
            return kind(dict(outputs))

        images.preprocess = cached
        try:
            yield
        finally:
            del images.preprocess


def _sizes(images: Any) -> Any:
    return [_sizes(each) for each in images] if isinstance(images, list | tuple) else images.size


def _shape_only(value: Any) -> Any:
    if isinstance(value, list):
        return [_shape_only(each) for each in value]
    if not isinstance(value, np.ndarray | Tensor) or math.prod(value.shape) <= _MAX_KEPT_ELEMENTS:
        return value
    if isinstance(value, Tensor):
        return value.new_ones(()).expand(value.shape)
    return np.lib.stride_tricks.as_strided(np.ones(1, value.dtype), value.shape, (0,) * value.ndim)


def _with_media(encoded: Encoded, chat: Chat, media: Media, options: dict[str, Any], size: int) -> Encoded:
    if not media:
        return encoded
    call = ProcessorCall(chat.attachments[: len(media)], options).to_bytes()
    return replace(encoded, media=call, media_size=size, media_digest=b"".join(each.digest for each in media))
