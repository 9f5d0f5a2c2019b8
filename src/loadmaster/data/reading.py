"""Reading the parts of a job's splits as examples."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeGuard

from loadmaster.config.errors import InputError, Log, excerpt, listing
from loadmaster.config.job import Job
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.config.pretrained.tokenizer import ROUGH, require_decoders
from loadmaster.data.columns import Recognise, response_column
from loadmaster.data.languages import set_languages
from loadmaster.data.media.attachments import MediaReader
from loadmaster.data.readers.records import Record, column_key
from loadmaster.data.readers.sources import Part
from loadmaster.data.schema.examples import Chat, Example
from loadmaster.data.schema.formats import Format
from loadmaster.data.schema.messages import USUAL_ROLES
from loadmaster.data.summary import DataSummary

_MAX_ROLES_NAMED = 5
_RESTATEMENTS = ("text", "summary", "highlights", "translation")  # Beside a conversation, these do not answer it.


class ExampleReader:
    """A reader of examples. The first file sets the direction of the columns and the languages for all the others."""

    def __init__(self, job: Job, source: ModelSource, tokenizer: Any, recognise: Recognise, log: Log) -> None:
        self._recognise = recognise
        self._job, self._source, self._tokenizer, self._log = job, source, tokenizer, log
        self._kinds = source.media_kinds
        self._needs_media = source.encoder_decoder and not (source.takes_text_alone or tokenizer.name_or_path == ROUGH)
        self._roles = set(USUAL_ROLES)
        self._decodable: set[str] = set()
        self._first_format: Format | None = None

    def examples(self, part: Part, summary: DataSummary, trained: DataSummary) -> Iterator[Example]:
        """Yield a part's examples, and note formats and empty records in `summary`. `trained` is the train split's."""
        columns = None
        for record in part.read():
            columns = columns or self._format(record, part, summary, trained)
            if not (example := columns.example(record, self._job.source_prefix or "")):
                summary.empty += 1
                continue
            if self._needs_media or example.attachments:
                self._check_media(record, example)
            if _is_conversation(example):
                self._log_new_roles(example)
            yield example

    def has_conversations(self, parts: list[Part]) -> bool:
        """Say whether any of the parts opens with one."""
        for part in parts:
            with contextlib.suppress(InputError):  # It is raised again in its turn, if it stands.
                for first in itertools.islice(part.read(), 1):
                    columns = self._recognise(first, self._job, False, self._media_reader(part))
                    if _is_conversation(columns.example(first)):
                        return True
        return False

    def _format(self, first: Record, part: Part, summary: DataSummary, trained: DataSummary) -> Format:
        earlier = self._first_format
        reused = earlier if earlier and earlier.source and earlier.matches(first) else None
        media = self._media_reader(part)
        if reused and reused.media and media:
            reused = replace(reused, media=replace(reused.media, folders=media.folders))
        columns = reused or self._recognise(first, self._job, self._source.encoder_decoder, media)
        if self._job.target_column:  # A target that is named is all that is trained.
            columns = replace(columns, reasons=False)
        else:
            columns = replace(columns, reasons=not self._source.encoder_decoder, find_response=_response_beside_turns)
        self._first_format = earlier or columns
        summary.formats = list(dict.fromkeys([*summary.formats, columns.describe(first)]))
        summary.target_column = summary.target_column or columns.target
        languages = set_languages(self._tokenizer, self._job, columns) if self._source.encoder_decoder else None
        summary.languages = summary.languages or languages
        learnt = trained.languages
        if languages and learnt and summary is not trained and languages[1] != learnt[1]:
            raise InputError(
                f"{first.where}: the held-out target is {languages[1]}, but the model learns to write {learnt[1]}.",
                "hold out data of the same target language.",
            )
        return columns

    def _media_reader(self, part: Part) -> MediaReader | None:
        given = self._job.media_folder
        return MediaReader(self._kinds, (Path(given),) if given else (part.folder, Path())) if self._kinds else None

    def _check_media(self, record: Record, example: Example) -> None:
        if not example.attachments:
            raise InputError(
                f"{record.where}: this model needs {self._kinds[0]} in each example; "
                f"found the columns {listing(record.fields)}.",
                f"put each file's path in a column named {self._kinds[0]}.",
            )
        for kind in {each.kind for each in example.attachments} - self._decodable:
            require_decoders(kind)
            self._decodable.add(kind)

    def _log_new_roles(self, chat: Chat) -> None:
        """Log unusual roles. A template may know them, but more often one is misspelt, and would go untrained."""
        for role in sorted({turn.role for turn in chat.turns} - self._roles):
            self._roles.add(role)
            if len(self._roles) <= len(USUAL_ROLES) + _MAX_ROLES_NAMED:
                self._log(f"{chat.where}: turns of the role {excerpt(role)} are read but never trained on.")


@functools.lru_cache(maxsize=1024)
def _response_beside_turns(names: tuple[str, ...]) -> str | None:
    """Find the column that answers a column of turns, which stands where a pair has its prompt."""
    return response_column(["prompt", *(name for name in names if column_key(name) not in _RESTATEMENTS)])


def _is_conversation(example: Example | None) -> TypeGuard[Chat]:
    return isinstance(example, Chat) and example.separator is None
