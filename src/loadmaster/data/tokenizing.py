"""Streaming the parts of a split through the tokenizer into a token file."""

import contextlib
import datetime
import functools
import itertools
import math
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadmaster.data.attachments import MARK, MediaReader
from loadmaster.data.columns import recognise
from loadmaster.data.encoding import IGNORED, CausalEncoder, Encoded, EncoderDecoderEncoder, Limits
from loadmaster.data.examples import Chat, Example
from loadmaster.data.formats import Format
from loadmaster.data.languages import set_languages, use_languages
from loadmaster.data.mediaencoding import MediaEncoder
from loadmaster.data.messages import USUAL_ROLES
from loadmaster.data.records import Record
from loadmaster.data.sources import Part
from loadmaster.data.store import write_tokens
from loadmaster.data.template import PLAIN_TEMPLATE, ChatTemplate, InexpressibleError, read_template
from loadmaster.data.transcripts import set_spoken_language
from loadmaster.errors import InputError, excerpt, listing
from loadmaster.job import MAX_LENGTH_LIMIT, Job
from loadmaster.models.source import ModelSource
from loadmaster.models.tokenizer import ROUGH, read_processor, require_decoders
from loadmaster.models.vocabulary import token_rows

_EXAMPLES_AT_ONCE = 512
_MEDIA_EXAMPLES_AT_ONCE = 32
_CHARACTERS_AT_ONCE = 2**21
_EXAMPLES_BETWEEN_NOTICES = 250_000
_MEDIA_EXAMPLES_BETWEEN_NOTICES = 10_000
_MAX_ROLES_NAMED = 5
_MAX_UNUSED_NAMED = 20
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
    lost: int = 0  # The labelled tokens of conversations and pairs that were cut.
    added_read: list[int] = field(default_factory=list)  # The tokenizer's added tokens that the inputs have.
    added_written: list[int] = field(default_factory=list)  # And those that the labels have.
    unused: dict[str, int] = field(default_factory=dict)  # How many records hold each thing that is not used.


class Tokenizing:
    """The first file that is read sets the direction of the columns and the languages for all the others."""

    def __init__(
        self,
        job: Job,
        source: ModelSource,
        tokenizer: Any,
        tell: Callable[[str], None],
        today: datetime.datetime,
        progress: Callable[[str], None],
    ) -> None:
        """`today` is the date that a chat template sees. `tell` hears of the data, and `progress` of the work."""
        self._job, self._source, self._tokenizer, self._tell = job, source, tokenizer, tell
        self._today, self._progress = today, progress
        self._lengths = Limits(
            max_length=job.max_length or source.context_length or MAX_LENGTH_LIMIT,
            window=job.max_length or source.default_max_length,
            truncate=job.truncate,
        )
        self._stop_ids: dict[tuple[int, ...], None] = {}
        self._added = np.array(sorted(tokenizer.get_added_vocab().values()), dtype=np.int64)
        self._templated = False  # Whether a target of the training data went through a template.
        if job.chat_template:
            self._use_template(job.chat_template)
        self._limits = source.position_limit or math.inf, token_rows(source, job, guess=True).size or math.inf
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
        self.summary = DataSummary(split_name(parts))
        self.summaries.append(self.summary)
        self._unknown = 0
        self._changes: Counter[str] = Counter()
        self._unused: Counter[str] = Counter()
        if training := len(self.summaries) == 1:
            self._choose_template(parts)
        rows = write_tokens(path, (example for part in parts for example in self._encode(part)))
        self._tell_of_media()
        self._tell_of_records()
        if not len(rows):
            raise self._nothing_left()
        if self._media and self._media.labels_itself and (bare := self.summary.examples - self.summary.with_media):
            raise InputError(
                f"{bare:,} examples of {self.summary.name} have no image, but this model needs one in each.",
                "remove those records.",
            )
        if languages := self.summaries[0].languages:
            use_languages(self._tokenizer, languages)
        if training and self._templated:
            self._save_ending()
        if (share := self._unknown / rows["labelled"].sum()) >= _NOTABLE_UNKNOWN_SHARE:
            self._tell(
                f"{share:.0%} of the labelled tokens of {self.summary.name} are unknown to the tokenizer, "
                "so the model cannot learn to write them."
            )
        return rows

    @property
    def stop_ids(self) -> list[int]:
        """Every id on which a target of the training data ends, the one that ends a plain answer first."""
        first = [self._plain_stop()[1]] if self._templated else []
        return list(dict.fromkeys(itertools.chain(first, *self._stop_ids)))

    @functools.cached_property
    def _encoder(self) -> CausalEncoder | EncoderDecoderEncoder:
        if self._source.encoder_decoder:
            return EncoderDecoderEncoder(self._tokenizer, self._lengths.max_length)
        return CausalEncoder(self._tokenizer, self._lengths, self._today)

    def _use_template(self, name: str) -> None:
        if self._source.encoder_decoder:
            raise InputError(
                f"--chat-template {name} is for a causal model, but {self._source.name} is an encoder-decoder.",
                "leave it out; --source-prefix puts text before each source.",
            )
        given = self._tokenizer.chat_template = read_template(name)
        template = ChatTemplate(given if isinstance(given, str) else given["default"], self._tokenizer, self._today)
        try:
            markers, (written, stop, _) = template.markers, template.ending
        except InexpressibleError as error:
            raise InputError(f"--chat-template {name} {error}.", "give another template.") from None
        if not markers or self._tokenizer.name_or_path == ROUGH:
            return
        replaced = stop == template.eos and any(marker in written for marker in markers)
        self._tell(
            f"{listing(markers)} of --chat-template {name} are not tokens of this tokenizer, so they are read as "
            f"ordinary text{f', and responses end on {stop}' if replaced else ''}. "
            f"--add-tokens {shlex.quote(','.join(markers))} makes them tokens."
        )

    def _choose_template(self, parts: list[Part]) -> None:
        """A model that has none gets a plain one if any file holds conversations, and its pairs then take it too."""
        if self._tokenizer.chat_template or self._source.encoder_decoder or len(parts) == 1:
            return
        for part in parts:
            with contextlib.suppress(InputError):  # It is raised again in its turn, if it stands.
                for first in itertools.islice(part.read(), 1):
                    columns = recognise(first, self._job, False, self._media_reader(part))
                    if _is_conversation(columns.example(first)):
                        self._tokenizer.chat_template = PLAIN_TEMPLATE
                        return

    def _plain_stop(self) -> tuple[ChatTemplate, int]:
        """The template that responses went through, and the id on which it ends a plain answer."""
        assert isinstance(self._encoder, CausalEncoder)
        template = ((self._media and self._media.conversations) or self._encoder.conversations).template
        return template, self._tokenizer.convert_tokens_to_ids(template.ending.stop)

    def _save_ending(self) -> None:
        """Leaves in the tokenizers the template that was used, and its stop token as their eos_token."""
        template, _ = self._plain_stop()
        if template.source == PLAIN_TEMPLATE:
            self._tokenizer.chat_template = PLAIN_TEMPLATE
            del self._encoder  # So that held-out pairs take it too.
        if template.ending.stop != template.eos and template.allows_eos(template.ending.stop):
            for tokenizer in (self._tokenizer, *([self.processor.tokenizer] if self.processor else [])):
                tokenizer.eos_token = template.ending.stop

    def _encode(self, part: Part) -> Iterator[Encoded]:
        for some in _chunks(self._examples(part)):
            self._tell_of_roles(some)
            encoded = self._encode_some(some)
            kept = [each for each in encoded if len(each.inputs) and len(each.labels) and each.labels[-1] != IGNORED]
            self._count(some, encoded, kept)
            yield from kept

    def _count(self, examples: list[Example], encoded: list[Encoded], kept: list[Encoded]) -> None:
        summary, used = self.summary, sum([not each.continues for each in kept])
        summary.cut += sum([each.cut for each in encoded])
        summary.lost += sum([each.lost for each in encoded])
        summary.unlabelled += sum([not each.continues for each in encoded]) - used
        self._changes.update([name for each in encoded for name in each.changes])
        self._unused.update(
            [name for each in (*examples, *encoded) if each.unused for name in dict.fromkeys(each.unused)]
        )
        if not kept:
            return
        if summary is self.summaries[0]:
            self._stop_ids |= dict.fromkeys([each.stop_ids for each in kept])
            self._templated = self._templated or any(map(self._is_templated, examples))
        if self._media:
            owners = itertools.accumulate(not each.continues for each in kept)
            summary.with_media += len({owner for owner, each in zip(owners, kept, strict=True) if each.media})
        sides = [each.inputs for each in kept], [each.labels for each in kept]
        inputs, labels = map(np.concatenate, sides)
        positions, vocabulary = self._limits
        if max(inputs.max(), labels.max()) >= vocabulary or max(map(len, sides[0] + sides[1])) > positions:
            for example in kept:
                self._check(example)
        for found, ids in ((summary.added_read, inputs), (summary.added_written, labels)):
            found[:] = sorted({*found, *self._added[np.isin(self._added, ids, kind="table")].tolist()})
        self._unknown += int(np.count_nonzero(labels == self._unknown_id)) if self._unknown_id is not None else 0
        between = _MEDIA_EXAMPLES_BETWEEN_NOTICES if self._media else _EXAMPLES_BETWEEN_NOTICES
        earlier, summary.examples = summary.examples, summary.examples + used
        if summary.examples // between > earlier // between:
            self._progress(f"{summary.examples // between * between:,} examples of {summary.name} are tokenized.")

    def _is_templated(self, example: Example) -> bool:
        if not isinstance(example, Chat) or self._source.encoder_decoder or not example.responses:
            return False
        if self._goes_through_processor(example):
            return bool(self._media and self._media.conversations)
        return bool(self._tokenizer.chat_template) or example.separator is None

    def _tell_of_roles(self, examples: list[Example]) -> None:
        """A template may know other roles, but more often one is misspelt, and its turn would go untrained."""
        for chat in [each for each in examples if isinstance(each, Chat) and each.separator is None]:
            for role in sorted({turn.role for turn in chat.turns} - self._roles):
                self._roles.add(role)
                if len(self._roles) <= len(USUAL_ROLES) + _MAX_ROLES_NAMED:
                    self._tell(f"{chat.where}: turns of the role {excerpt(role)} are read but never trained on.")

    def _tell_of_records(self) -> None:
        summary = self.summary
        for change, count in self._changes.items():
            self._tell(f"in {_records(count)} of {summary.name}, {change}.")
        summary.unused = dict(self._unused.most_common(_MAX_UNUSED_NAMED))
        if summary.unused:
            named = "; ".join(f"{name} ({_records(count)})" for name, count in summary.unused.items())
            more = len(self._unused) - len(summary.unused)
            self._tell(f"not used from {summary.name}: {named}" + f"; and {more:,} more" * bool(more) + ".")

    def _goes_through_processor(self, chat: Chat) -> bool:
        """A model that is never used without its processor has its template there."""
        typed = self._media and self._media.conversations and not self._source.takes_text_alone
        return bool((chat.attachments and not self._guessing) or typed)

    def _encode_some(self, examples: list[Example]) -> list[Encoded]:
        if not (self._media or any(example.attachments for example in examples)):
            return self._encoder.encode(examples)
        if self._guessing:
            self.summary.with_media += sum(bool(example.attachments) for example in examples)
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
            set_spoken_language(self.processor.tokenizer, self._job, multilingual, self._tell)
            if self._job.chat_template:
                self.processor.chat_template = self.processor.tokenizer.chat_template = self._tokenizer.chat_template
            self._media = MediaEncoder(self.processor, self._source, self._lengths.max_length, self._today)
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
                for kind in (
                    {each.kind for each in example.attachments} - self._decodable if example.attachments else ()
                ):
                    require_decoders(kind)
                    self._decodable.add(kind)
                yield example
            else:
                self.summary.empty += 1

    def _format(self, first: Record, part: Part) -> Format:
        summary, earlier = self.summary, self._first_format
        reused = earlier if earlier and earlier.source and earlier.suits(first) else None
        media = self._media_reader(part)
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

    def _media_reader(self, part: Part) -> MediaReader | None:
        given = self._job.media_folder
        return MediaReader(self._kinds, (Path(given),) if given else (part.folder, Path())) if self._kinds else None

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
                "use the model's own tokenizer, or name the token in --add-tokens.",
            )

    def _nothing_left(self) -> InputError:
        summary = self.summary
        if summary.unlabelled and summary.cut:
            return InputError(
                f"{summary.name}: none of the {summary.unlabelled} examples has a labelled token "
                f"within --max-length {self._lengths.max_length}.",
                "raise --max-length, so that the responses fit after their prompts.",
            )
        if summary.unlabelled or summary.empty:
            return InputError(
                f"{summary.name}: read as {listing(summary.formats)}, {summary.empty} records have an empty cell "
                f"and {summary.unlabelled} have no response, which leaves no examples.",
                "fill them in, or name other columns with --source-column and --target-column.",
            )
        return InputError(f"{summary.name} is empty: found no records.", "give a file with at least one example.")


def split_name(parts: list[Part]) -> str:
    return ", ".join(part.name for part in parts[:3]) + ", ..." * (len(parts) > 3)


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
    if not isinstance(example, Chat):
        return example
    return replace(
        example, turns=[turn._replace(text=MARK.sub(" ", turn.text)) for turn in example.turns], attachments=()
    )


def _is_conversation(example: Example | None) -> bool:
    return isinstance(example, Chat) and example.separator is None


def _records(count: int) -> str:
    return f"{count:,} record" + "s" * (count != 1)
