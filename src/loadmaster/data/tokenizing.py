"""Streaming the parts of a split through the tokenizer into a token file."""

import datetime
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from loadmaster.config.errors import InputError, Log
from loadmaster.config.job import MAX_LENGTH_LIMIT, Job
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.config.pretrained.tokenizer import ROUGH, read_processor
from loadmaster.data.columns import Recognise
from loadmaster.data.encoding import IGNORED, CausalEncoder, Encoded, EncoderDecoderEncoder, LengthLimits
from loadmaster.data.languages import use_languages
from loadmaster.data.media.attachments import MARK
from loadmaster.data.media.encoding import MediaEncoder
from loadmaster.data.media.transcripts import set_spoken_language
from loadmaster.data.readers.sources import Part
from loadmaster.data.reading import ExampleReader
from loadmaster.data.render.override import TemplateOverride
from loadmaster.data.render.template import PLAIN_TEMPLATE
from loadmaster.data.schema.examples import Chat, Example
from loadmaster.data.store import Rows, write_tokens
from loadmaster.data.summary import DataSummary, SummaryBuilder, split_name

_EXAMPLES_AT_ONCE = 512
_MEDIA_EXAMPLES_AT_ONCE = 32
_CHARACTERS_AT_ONCE = 2**21
_EXAMPLES_BETWEEN_NOTICES = 250_000
_MEDIA_EXAMPLES_BETWEEN_NOTICES = 10_000


class DatasetTokenizer:
    """Sends each example to the encoder that suits it, and writes the sequences of one split after another."""

    def __init__(
        self,
        job: Job,
        source: ModelSource,
        tokenizer: Any,
        vocabulary: int,
        recognise: Recognise,
        log: Log,
        today: datetime.datetime,
        progress: Log,
    ) -> None:
        """Set up the encoders. A chat template sees `today`. `log` hears of the data, and `progress` of the work."""
        self._job, self._source, self._tokenizer, self._log = job, source, tokenizer, log
        self._today, self._progress = today, progress
        self._lengths = LengthLimits(
            max_length=job.max_length or source.context_length or MAX_LENGTH_LIMIT,
            window=job.max_length or source.default_max_length,
            truncate=job.truncate,
        )
        self._override = (
            TemplateOverride(job.chat_template, job, source, tokenizer, today) if job.chat_template else None
        )
        self._reader = ExampleReader(job, source, tokenizer, recognise, log)
        self._positions, self._vocabulary = source.position_limit or math.inf, vocabulary or math.inf
        self.stop_ids: list[int] = []  # Each on which a training target ends, the one that ends a plain answer first.
        self._templated = False  # Whether a target of the training data went through a template.
        self.summaries: list[DataSummary] = []
        self.processor: Any = None
        self._media: MediaEncoder | None = None
        self._rough_tokenizer = tokenizer.name_or_path == ROUGH  # The planner adds an image or a clip to each example.
        if not (source.takes_text_alone or self._rough_tokenizer):
            self._media_encoder()

    def write(self, parts: list[Part], path: Path) -> Rows:
        """Write a split's token file, and return its rows. The split to train on comes first."""
        self.summaries.append(summary := DataSummary(split_name(parts)))
        builder, training = SummaryBuilder(summary, self._tokenizer), len(self.summaries) == 1
        lacks_template = not (self._tokenizer.chat_template or self._source.encoder_decoder)
        if training and lacks_template and len(parts) > 1 and self._reader.has_conversations(parts):
            self._tokenizer.chat_template = PLAIN_TEMPLATE  # So that the pairs in earlier files take it too.
        try:
            rows = write_tokens(path, (sequence for part in parts for sequence in self._encode(part, builder)))
        finally:
            if self._override:  # A missing token may be why a record is refused.
                self._override.log_markers(self._log)
        if self._media:
            self._media.log_left_out(summary.name, self._log)
        builder.log_records(self._log)
        if not len(rows):
            raise builder.nothing_left(self._lengths.max_length)
        if self._media and self._media.labels_itself and (bare := summary.examples - summary.with_media):
            raise InputError(
                f"{bare:,} examples of {summary.name} have no image, but this model needs one in each.",
                "remove those records.",
            )
        if languages := self.summaries[0].languages:
            use_languages(self._tokenizer, languages)
        if training and self._templated:
            self._adopt_template()
        builder.log_unknown_tokens(rows["labelled"].sum(), self._log)
        return rows

    @functools.cached_property
    def _encoder(self) -> CausalEncoder | EncoderDecoderEncoder:
        if self._source.encoder_decoder:
            return EncoderDecoderEncoder(self._tokenizer, self._lengths.max_length)
        return CausalEncoder(self._tokenizer, self._lengths, self._today)

    def _encode(self, part: Part, builder: SummaryBuilder) -> Iterator[Encoded]:
        summary = builder.summary
        for chunk in _chunks(self._reader.examples(part, summary, self.summaries[0])):
            if self._override:
                self._override.add(chunk)
            encoded, earlier = self._encode_chunk(chunk, summary), summary.examples
            kept = [each for each in encoded if len(each.inputs) and len(each.labels) and each.labels[-1] != IGNORED]
            builder.add_examples(chunk, encoded, kept)
            if not kept:
                continue
            inputs = np.concatenate([each.inputs for each in kept])
            labels = np.concatenate([each.labels for each in kept])
            longest = max([len(each.inputs) for each in kept] + [len(each.labels) for each in kept])
            if max(inputs.max(), labels.max()) >= self._vocabulary or longest > self._positions:
                for sequence in kept:
                    self._check_embeddable(sequence)
            builder.add_tokens(inputs, labels)
            if summary is self.summaries[0]:
                self.stop_ids = list(dict.fromkeys(itertools.chain(self.stop_ids, *[each.stop_ids for each in kept])))
                self._templated = self._templated or any(map(self._is_templated, chunk))
            between = _MEDIA_EXAMPLES_BETWEEN_NOTICES if self._media else _EXAMPLES_BETWEEN_NOTICES
            if summary.examples // between > earlier // between:
                self._progress(f"{summary.examples // between * between:,} examples of {summary.name} are tokenized.")
            yield from kept

    def _check_embeddable(self, example: Encoded) -> None:
        """Refuse a position or an id that has no embedding. On a GPU, it would be a device-side assert in mid-run."""
        positions, vocabulary = self._positions, self._vocabulary
        ids = 0 if example.media and self._source.encoder_decoder else len(example.inputs)
        if (length := max(ids, len(example.labels))) > positions:
            raise InputError(
                f"{example.where}: this example has {length} tokens, but the model has {positions} positions.",
                f"give --max-length {positions} or less.",
            )
        if (largest := int(max(example.inputs.max(), example.labels.max()))) >= vocabulary:
            token = self._tokenizer.convert_ids_to_tokens(largest)
            raise InputError(
                f"{example.where}: the token {token!r} has id {largest}, but the model embeds {vocabulary} ids.",
                "use the model's own tokenizer, or name the token in --add-tokens.",
            )

    def _adopt_template(self) -> None:
        """Leave in the tokenizers the template that responses went through, and its stop token as their eos_token."""
        assert isinstance(self._encoder, CausalEncoder)
        template = ((self._media and self._media.conversations) or self._encoder.conversations).template
        stop = template.ending.stop
        self.stop_ids = list(dict.fromkeys([self._tokenizer.convert_tokens_to_ids(stop), *self.stop_ids]))
        if template.source == PLAIN_TEMPLATE:
            self._tokenizer.chat_template = PLAIN_TEMPLATE
            del self._encoder  # So that held-out pairs take it too.
        if stop != template.eos and template.allows_eos(stop):
            self._tokenizer.eos_token = stop
            if self.processor:
                self.processor.tokenizer.eos_token = stop

    def _is_templated(self, example: Example) -> bool:
        if not isinstance(example, Chat) or self._source.encoder_decoder or not example.responses:
            return False
        if self._goes_through_processor(example):
            return bool(self._media and self._media.conversations)
        return bool(self._tokenizer.chat_template) or example.separator is None

    def _goes_through_processor(self, chat: Chat) -> bool:
        """Say whether the processor encodes a chat. A model that always needs it has its template there."""
        typed = self._media and self._media.conversations and not self._source.takes_text_alone
        return bool((chat.attachments and not self._rough_tokenizer) or typed)

    def _encode_chunk(self, examples: list[Example], summary: DataSummary) -> list[Encoded]:
        if not (self._media or any(example.attachments for example in examples)):
            return self._encoder.encode(examples)
        if self._rough_tokenizer:
            summary.with_media += sum(bool(example.attachments) for example in examples)
            return self._encoder.encode(list(map(_as_text, examples)))
        chats = {
            at: each
            for at, each in enumerate(examples)
            if isinstance(each, Chat) and self._goes_through_processor(each)
        }
        processed = dict(zip(chats, self._media_encoder().encode(list(chats.values())), strict=True))
        return [
            sequence
            for at, each in enumerate(examples)
            for sequence in processed.get(at) or self._encoder.encode([each])
        ]

    def _media_encoder(self) -> MediaEncoder:
        if self._media is None:
            self.processor = read_processor(self._source, self._job.adapter, self._job.add_tokens)
            multilingual = self._source.generation_settings.get("is_multilingual", True)
            set_spoken_language(self.processor.tokenizer, self._job, multilingual, self._log)
            if self._job.chat_template:
                self.processor.chat_template = self.processor.tokenizer.chat_template = self._tokenizer.chat_template
            self._media = MediaEncoder(self.processor, self._source, self._lengths.max_length, self._today)
        return self._media


def _chunks(examples: Iterator[Example]) -> Iterator[list[Example]]:
    """Yield as many examples at a time as are worth tokenizing together."""
    chunk: list[Example] = []
    attached = characters = 0
    for example in examples:
        chunk.append(example)
        attached += bool(example.attachments)
        characters += example.characters
        if len(chunk) == _EXAMPLES_AT_ONCE or attached == _MEDIA_EXAMPLES_AT_ONCE or characters > _CHARACTERS_AT_ONCE:
            yield chunk
            chunk, attached, characters = [], 0, 0
    if chunk:
        yield chunk


def _as_text(example: Example) -> Example:
    if not isinstance(example, Chat):
        return example
    turns = [turn._replace(text=MARK.sub(" ", turn.text)) for turn in example.turns]
    return replace(example, turns=turns, attachments=())
