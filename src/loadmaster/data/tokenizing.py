"""Streaming the parts of a split through the tokenizer into a token file."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadmaster.data.attachments import MARK, MediaReader
from loadmaster.data.chat import PLAIN_TEMPLATE, ROUGH_TEMPLATE
from loadmaster.data.columns import recognise
from loadmaster.data.encoding import IGNORED, CausalEncoder, Encoded, EncoderDecoderEncoder
from loadmaster.data.examples import USUAL_ROLES, Chat, Example, Pair, Text
from loadmaster.data.formats import Format
from loadmaster.data.languages import set_languages, use_languages
from loadmaster.data.mediaencoding import MediaEncoder
from loadmaster.data.records import Record
from loadmaster.data.sources import Part
from loadmaster.data.store import write_tokens
from loadmaster.data.transcripts import set_spoken_language
from loadmaster.errors import InputError, excerpt, listing
from loadmaster.job import Job
from loadmaster.models.source import ModelSource
from loadmaster.models.tokenizer import ROUGH, read_processor, require_decoders

_EXAMPLES_AT_ONCE = 512
_MEDIA_EXAMPLES_AT_ONCE = 32
_CHARACTERS_AT_ONCE = 2**21
_EXAMPLES_BETWEEN_NOTICES = 250_000
_MEDIA_EXAMPLES_BETWEEN_NOTICES = 10_000
_MOST_ROLES_NAMED = 5
_NOTABLE_UNKNOWN_SHARE = 0.02


@dataclass
class DataSummary:
    """What was read, and what became of it."""

    name: str
    formats: list[str] = field(default_factory=list)
    target_column: str | None = None
    languages: tuple[str, str] | None = None
    examples: int = 0  # Those that are used.
    cut: int = 0
    unlabelled: int = 0  # Left out: no labelled token remains.
    empty: int = 0  # Left out: a needed cell is empty.
    with_media: int = 0  # Of those that are used.


class Tokenizing:
    """The first file that is read sets the direction of the columns and the languages for all the others."""

    def __init__(self, job: Job, source: ModelSource, tokenizer: Any, tell: Callable[[str], None]) -> None:
        assert job.max_length is not None
        self._job, self._source, self._tokenizer, self._tell = job, source, tokenizer, tell
        encoder = EncoderDecoderEncoder if source.encoder_decoder else CausalEncoder
        self._encoder = encoder(tokenizer, job.max_length)
        self._limits = source.position_limit or math.inf, source.vocabulary or math.inf
        self._unknown_id = None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id
        self._first_format: Format | None = None
        self.summaries: list[DataSummary] = []
        self._kinds = source.media_kinds
        self._needs_media = source.encoder_decoder and not (source.takes_text_alone or tokenizer.name_or_path == ROUGH)
        self._roles = set(USUAL_ROLES)
        self._decodable: set[str] = set()
        self.processor: Any = None
        self._media: MediaEncoder | None = None
        self._guessing = tokenizer.name_or_path == ROUGH  # The planner adds an image or a clip to each example.
        if not (source.takes_text_alone or self._guessing):
            self._media_encoder()

    def write(self, parts: list[Part], path: Path) -> NDArray[np.void]:
        """Returns the rows of the token file. The split to train on comes first."""
        self.summary = DataSummary(", ".join(part.name for part in parts[:3]) + ", ..." * (len(parts) > 3))
        self.summaries.append(self.summary)
        self._unknown = 0
        rows = write_tokens(path, (example for part in parts for example in self._encode(part)))
        self._tell_of_media()
        if not len(rows):
            raise self._nothing_left()
        if self._media and self._media.labels_itself and (bare := self.summary.examples - self.summary.with_media):
            raise InputError(
                f"{bare:,} examples of {self.summary.name} have no image, but this model needs one in each.",
                "remove those records.",
            )
        if languages := self.summaries[0].languages:
            use_languages(self._tokenizer, languages)
        if (share := self._unknown / rows["labelled"].sum()) >= _NOTABLE_UNKNOWN_SHARE:
            self._tell(
                f"{share:.0%} of the labelled tokens of {self.summary.name} are unknown to the tokenizer, "
                "so the model cannot learn to write them."
            )
        return rows

    def _encode(self, part: Part) -> Iterator[Encoded]:
        examples, training = self._examples(part), len(self.summaries) == 1
        for some in _chunks(examples):
            if (
                training
                and isinstance(some[0], Chat)
                and not (self._tokenizer.chat_template or self._source.encoder_decoder)
            ):
                self._tokenizer.chat_template = ROUGH_TEMPLATE if self._guessing else PLAIN_TEMPLATE
            self._tell_of_roles(some)
            encoded = self._encode_some(some)
            kept = [each for each in encoded if len(each.inputs) and np.count_nonzero(each.labels != IGNORED)]
            self._count(encoded, kept)
            yield from kept

    def _count(self, encoded: list[Encoded], kept: list[Encoded]) -> None:
        summary = self.summary
        summary.cut += sum(each.cut for each in encoded)
        summary.unlabelled += len(encoded) - len(kept)
        if not kept:
            return
        summary.with_media += sum(bool(each.media) for each in kept)
        sides = [each.inputs for each in kept], [each.labels for each in kept]
        inputs, labels = map(np.concatenate, sides)
        positions, vocabulary = self._limits
        if max(inputs.max(), labels.max()) >= vocabulary or max(map(len, sides[0] + sides[1])) > positions:
            for example in kept:
                self._check(example)
        self._unknown += int(np.count_nonzero(labels == self._unknown_id)) if self._unknown_id is not None else 0
        between = _MEDIA_EXAMPLES_BETWEEN_NOTICES if self._media else _EXAMPLES_BETWEEN_NOTICES
        earlier, summary.examples = summary.examples, summary.examples + len(kept)
        if summary.examples // between > earlier // between:
            self._tell(f"{summary.examples // between * between:,} examples of {summary.name} are tokenized.")

    def _tell_of_roles(self, examples: list[Example]) -> None:
        """A template may know other roles, but more often one is misspelt, and its turn would go untrained."""
        for chat in (each for each in examples if isinstance(each, Chat)):
            for role in sorted({turn["role"] for turn in chat.messages} - self._roles):
                self._roles.add(role)
                if len(self._roles) <= len(USUAL_ROLES) + _MOST_ROLES_NAMED:
                    self._tell(f"{chat.where}: turns of the role {excerpt(role)} are read but never trained on.")

    def _encode_some(self, examples: list[Example]) -> list[Encoded]:
        if self._guessing and any(example.attachments for example in examples):
            self.summary.with_media += sum(bool(example.attachments) for example in examples)
            examples = list(map(_as_text, examples))
        # A model that is never used without its processor has its template there.
        typed = self._media and self._media.templated and not self._source.takes_text_alone
        processed = [bool(each.attachments or (typed and not isinstance(each, Text))) for each in examples]
        if not any(processed):
            return self._encoder.encode(examples)
        with_media = iter(self._media_encoder().encode(list(itertools.compress(examples, processed))))
        return [
            next(with_media) if through else self._encoder.encode([example])[0]
            for example, through in zip(examples, processed, strict=True)
        ]

    def _media_encoder(self) -> MediaEncoder:
        if self._media is None:
            assert self._job.max_length is not None
            self.processor = read_processor(self._source, self._job.adapter)
            multilingual = self._source.generation_settings.get("is_multilingual", True)
            set_spoken_language(self.processor.tokenizer, self._job, multilingual, self._tell)
            self._media = MediaEncoder(self.processor, self._source, self._job.max_length)
        return self._media

    def _tell_of_media(self) -> None:
        if self._media and self._media.long_clips:
            self._tell(
                f"{self._media.long_clips:,} examples of {self.summary.name} are left out, since the model hears "
                f"only the first {self._media.window_seconds:g} s of a clip. Divide them to train on them."
            )
        if self._media and self._media.longest_prompt:
            self._tell(
                f"examples of {self.summary.name} are left out, since their images or clips and prompts take up to "
                f"{self._media.longest_prompt:,} tokens. A --max-length above that keeps them."
            )
        if self._media:
            self._media.long_clips = self._media.longest_prompt = 0

    def _examples(self, part: Part) -> Iterator[Example]:
        columns = None
        for record in part.read():
            columns = columns or self._format(record, part)
            if example := columns.example(record, self._job.source_prefix or ""):
                if self._needs_media and not example.attachments:
                    raise InputError(
                        f"{record.where}: this model needs {self._kinds[0]} in each example; "
                        f"found the columns {listing(record.fields)}.",
                        f"put each file's path in a column named {self._kinds[0]}.",
                    )
                for kind in {each.kind for each in example.attachments} - self._decodable:
                    require_decoders(kind)
                    self._decodable.add(kind)
                yield example
            else:
                self.summary.empty += 1

    def _format(self, first: Record, part: Part) -> Format:
        summary, earlier = self.summary, self._first_format
        reused = earlier if earlier and earlier.source and earlier.suits(first) else None
        given = self._job.media_folder
        media = MediaReader(self._kinds, (Path(given),) if given else (part.folder, Path())) if self._kinds else None
        if reused and reused.media and media:
            reused = replace(reused, media=replace(reused.media, folders=media.folders))
        columns = reused or recognise(first, self._job, self._source.encoder_decoder, media)
        self._first_format = earlier or columns
        summary.formats = list(dict.fromkeys([*summary.formats, columns.describe(first)]))
        summary.target_column = summary.target_column or columns.target
        languages = set_languages(self._tokenizer, self._job, columns) if self._source.encoder_decoder else None
        summary.languages = summary.languages or languages
        trained = self.summaries[0].languages
        if languages and trained and summary is not self.summaries[0] and languages[1] != trained[1]:
            raise InputError(
                f"{first.where}: the held-out target is {languages[1]}, but the model learns to write {trained[1]}.",
                "hold out data of the same target language.",
            )
        return columns

    def _check(self, example: Encoded) -> None:
        """On a GPU, either fault would be a bare device-side assert in the middle of the run."""
        positions, vocabulary = self._limits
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
                "use the model's own tokenizer, or save the model again after resize_token_embeddings.",
            )

    def _nothing_left(self) -> InputError:
        summary = self.summary
        if summary.unlabelled and summary.cut:
            return InputError(
                f"{summary.name}: none of the {summary.unlabelled} examples has a labelled token "
                f"within --max-length {self._job.max_length}.",
                "raise --max-length, so that the responses fit after their prompts.",
            )
        if summary.unlabelled or summary.empty:
            return InputError(
                f"{summary.name}: read as {listing(summary.formats)}, {summary.empty} records have an empty cell "
                f"and {summary.unlabelled} have no response, which leaves no examples.",
                "fill them in, or name other columns with --source-column and --target-column.",
            )
        return InputError(f"{summary.name} is empty: found no records.", "give a file with at least one example.")


def _chunks(examples: Iterator[Example]) -> Iterator[list[Example]]:
    """As many as are worth tokenizing together."""
    some: list[Example] = []
    attached = characters = 0
    for example in examples:
        some.append(example)
        attached += bool(example.attachments)
        characters += example.characters
        if len(some) == _EXAMPLES_AT_ONCE or attached == _MEDIA_EXAMPLES_AT_ONCE or characters > _CHARACTERS_AT_ONCE:
            yield some
            some, attached, characters = [], 0, 0
    if some:
        yield some


def _as_text(example: Example) -> Example:
    if isinstance(example, Chat):
        turns = [turn | {"content": MARK.sub(" ", turn["content"])} for turn in example.messages]
        return replace(example, messages=turns, attachments=())
    return (
        replace(example, source=MARK.sub(" ", example.source), attachments=()) if isinstance(example, Pair) else example
    )
