"""The images and clips that a record names or holds: finding them, placing them in its text, and decoding them."""

import base64
import hashlib
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from loadmaster.config.errors import InputError, excerpt, first_line
from loadmaster.data.readers.records import Record, column_key

MAX_ATTACHMENTS = 256
MAX_CLIP_SECONDS = 3600
_LONGEST_PATH = 4096

# What stands for an attachment in a text. These are halves of surrogate pairs, which a user's text cannot hold.
MARKS = {"image": "\ud800", "audio": "\ud801"}
MARK = re.compile("([\ud800\ud801])")

_ENDINGS = r"s?(_?(path|file|filename|file_name|filepath|url)s?)?(_?\d+)?"
_NAMES = {"image": re.compile(f"(image|img|picture|photo){_ENDINGS}"), "audio": re.compile(f"(audio|wav){_ENDINGS}")}
_EXTENSIONS = {
    "image": re.compile(r".+\.(png|jpe?g|jfif|webp|bmp|gif|tiff?|avif|ppm|pgm|heic)\s*", re.IGNORECASE),
    "audio": re.compile(r".+\.(wav|flac|mp3|ogg|opus|aiff?|sph|m4a|aac)\s*", re.IGNORECASE),
}
_FILE_COLUMNS = {"file_name", "file_names", "filename", "file", "path", "filepath", "file_path"}
_PART_TYPES = dict.fromkeys(("image", "image_url", "input_image"), "image") | dict.fromkeys(
    ("audio", "audio_url", "input_audio"), "audio"
)
_PAYLOADS = (*_PART_TYPES, "url", "path", "source", "value")


@dataclass(frozen=True)
class Attachment:
    kind: str  # "image" or "audio".
    path: str = ""
    content: bytes = b""  # If the data embeds it.

    def read(self) -> bytes:
        return Path(self.path).read_bytes() if self.path else self.content


@dataclass(frozen=True)
class MediaInfo:
    kind: str
    size: tuple[int, ...]  # Width and height, or the number of samples.
    digest: bytes


@dataclass(frozen=True)
class MediaReader:
    kinds: tuple[str, ...]  # Those that the model takes.
    folders: tuple[Path, ...]  # Where a relative path may start.
    column: str | None = None  # One that the user named, or that the first record showed.

    def columns(self, record: Record) -> dict[str, str]:
        """Map each column of attachments to its kind. Records may differ: one with no image may lack it."""
        found = {name: kind for name in record.fields if (kind := self._kind(name))}
        # Data sets keep the original file's name beside what they embed.
        whole = {name: kind for name, kind in found.items() if column_key(name).rstrip("s_0123456789") == kind}
        found = whole | {name: kind for name, kind in found.items() if kind not in whole.values()}
        for name, value in record.fields.items():
            if found or not (name == self.column or column_key(name) in _FILE_COLUMNS):
                continue
            # A `path` may as well say which source file a text came from, so its value decides.
            shown = self._kind_of(next(iter(_values(value)), None))
            if shown or name == self.column:
                found[name] = shown or self.kinds[0]
        return found

    def odd_column(self, first: Record, named: str | None, of_text: Callable[[str], bool]) -> str | None:
        """Return a column of any other name whose value is a file. The one that the user names comes first."""
        if any(map(self._kind, first.fields)):
            return None
        for name in sorted(first.fields, key=lambda name: column_key(name) != column_key(named or "")):
            value = next(iter(_values(first.fields[name])), None)
            embedded = isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value)
            path = self._kind_of(value) and (not of_text(name) or self._find(str(value)))
            if embedded or path or (value is None and column_key(name) in _FILE_COLUMNS):
                return name
        return None

    def read(self, record: Record, parts: list[Any]) -> tuple[list[Attachment], list[Attachment | None]]:
        """Read the columns' attachments, and one for each typed part of the turns: None if it only marks a place."""
        of_columns = [
            self._attachment(record, kind, value)
            for name, kind in self.columns(record).items()
            for value in _values(record.fields[name])
        ]
        of_parts = [
            None if payload is None else self._attachment(record, kind, payload) for kind, payload in _typed(parts)
        ]
        if (count := max(len(of_columns), len(of_parts))) > MAX_ATTACHMENTS:
            raise InputError(
                f"{record.where}: this example has {count:,} images or clips; the limit is {MAX_ATTACHMENTS}.",
                "divide it into several examples.",
            )
        return of_columns, of_parts

    def _kind(self, column: str) -> str | None:
        return next((kind for kind in self.kinds if _NAMES[kind].fullmatch(column_key(column))), None)

    def _kind_of(self, value: Any) -> str | None:
        return kind if (kind := kind_of_file(value)) in self.kinds else None

    def _attachment(self, record: Record, kind: str, value: Any) -> Attachment:
        if kind not in self.kinds:
            raise refusal(record, kind)
        if isinstance(value, dict):
            if value.get("array") is not None and value.get("sampling_rate"):
                return Attachment(kind, content=_as_sound_file(record.where, value["array"], value["sampling_rate"]))
            encoded = value.get("data") and f"data:,{value['data']}"
            value = value.get("bytes") or encoded or value.get("path") or value.get("url") or value
        if isinstance(value, bytes):
            return Attachment(kind, content=value)
        if not isinstance(value, str):
            raise InputError(
                f"{record.where}: the {kind} should be a path; found {excerpt(value)}.",
                "write the file's path, from the folder of the data file.",
            )
        if value.startswith("data:"):
            try:
                return Attachment(kind, content=base64.b64decode(value.partition(",")[2]))
            except ValueError:
                raise InputError(f"{record.where}: the {kind} is not valid base64.", "encode it again.") from None
        if re.match(r"(?!file)\w{2,}://", value):
            raise InputError(
                f"{record.where}: the {kind} is the address {excerpt(value)}, and training fetches nothing.",
                "download the files, and write their paths in its place.",
            )
        if path := self._find(value):
            return Attachment(kind, path=str(path))
        raise InputError(
            f"{record.where}: the {kind} {excerpt(value, 200)} does not exist; looked from {self.folders[0]}.",
            "mend the path, or give the folder that the paths start from as --media-folder.",
        )

    def _find(self, written: str) -> Path | None:
        written = unquote(written.removeprefix("file://")) if written.startswith("file://") else written
        spellings = dict.fromkeys((written, written.strip().replace("\\", "/")))
        try:
            paths = (folder / Path(each).expanduser() for folder in self.folders for each in spellings)
            return next((path.absolute() for path in paths if path.is_file()), None)
        except (OSError, RuntimeError):  # Too long to be a name, or the home of nobody.
            return None


def is_media_column(name: str) -> bool:
    return column_key(name) in _FILE_COLUMNS or any(each.fullmatch(column_key(name)) for each in _NAMES.values())


def kind_of_file(value: Any) -> str | None:
    path = value if isinstance(value, str) and len(value) < _LONGEST_PATH else ""
    return next((kind for kind, pattern in _EXTENSIONS.items() if pattern.fullmatch(path)), None)


def kind_of_part(part: Any) -> str | None:
    """Return the kind of a typed part of a turn's content. Some leave the type out, as in {"image": "cat.png"}."""
    if not isinstance(part, dict):
        return None
    return _PART_TYPES.get(str(part.get("type") or next((name for name in _PART_TYPES if part.get(name)), "")))


def refusal(record: Record, kind: str) -> InputError:
    return InputError(
        f"{record.where}: this record has {kind} input, but this model takes no {kind}.",
        f"give a model that does, such as {'SmolVLM' if kind == 'image' else 'Whisper'}, or data of text alone.",
    )


def place(
    record: Record, texts: list[str], first: int, of_columns: list[Attachment], of_parts: list[Attachment | None]
) -> tuple[list[str], tuple[Attachment, ...]]:
    """Return the texts with a mark for each attachment, and the attachments in the order of their marks.

    Typed parts have left their marks already. Else `<image>` or `<audio>` says where, and else they open `first`.
    """
    texts, queues = list(texts), {}
    marks = MARK.findall("".join(texts))
    for kind, mark in MARKS.items():
        spare = [each for each in of_columns if each.kind == kind]
        parts = [part for part, its_mark in zip(of_parts, marks, strict=True) if its_mark == mark]
        if spare and not parts:
            texts = [re.sub(f"\n?<{kind}>\n?", mark, text) for text in texts]
            if not (count := "".join(texts).count(mark)):
                count = len(spare)
                texts[first] = mark * count + texts[first]
            parts = [None] * count
        if (places := parts.count(None)) and places != len(spare):
            raise InputError(
                f"{record.where}: the text has {places} places for an {kind}, but the record gives {len(spare)}.",
                f"give one file for each place, in a column named {kind}.",
            )
        queues[mark] = iter([part or spare.pop(0) for part in parts])
    return texts, tuple(next(queues[mark]) for mark in MARK.findall("".join(texts)))


def _values(cell: Any) -> list[Any]:
    if isinstance(cell, str) and re.fullmatch(r"\s*\[.*\]\s*", cell):  # A list in a table, as JSON or from pandas.
        cell = [single or double for single, double in re.findall(r"'([^']*)'|\"([^\"]*)\"", cell)]
    values = cell if isinstance(cell, list) else [cell]
    return [each for each in values if each and each == each and not (isinstance(each, str) and each.isspace())]


def _typed(parts: list[Any]) -> Iterator[tuple[str, Any]]:
    for part in parts:
        if kind := kind_of_part(part):
            encoded = part.get("base64") and f"data:,{str(part['base64']).rpartition(',')[2]}"
            yield kind, encoded or next((part[name] for name in _PAYLOADS if part.get(name)), None)


def _as_sound_file(where: str, samples: Any, sampling_rate: Any) -> bytes:
    import soundfile

    file = io.BytesIO()
    try:
        soundfile.write(file, np.asarray(samples, dtype=np.float32).T, int(sampling_rate), "FLOAT", format="AU")
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{where}: the audio's array is not samples: {first_line(error)}", "mend it.") from None
    return file.getvalue()


def decode(attachment: Attachment, sampling_rate: int) -> Any:
    """Return an upright RGB image, or mono samples at the given rate."""
    return _image(attachment.read()) if attachment.kind == "image" else _clip(attachment.read(), sampling_rate)


def inspect(where: str, attachment: Attachment, sampling_rate: int) -> MediaInfo:
    """Measure and hash an attachment. All of it is decoded, since a file that is cut short has a sound header."""
    try:
        content = attachment.read()
        decoded = decode(Attachment(attachment.kind, content=content), sampling_rate)
    except Exception as error:  # Each format's decoder raises errors of its own.
        reason = "its format is not known" if "BytesIO" in str(error) else first_line(error)
        formats = "PNG or JPEG" if attachment.kind == "image" else "WAV, FLAC, MP3 or Ogg"
        raise InputError(
            f"{where}: the {attachment.kind} {attachment.path or 'in this record'} cannot be read: {reason}.",
            f"save it again as {formats}, or remove the record.",
        ) from None
    size = decoded.size if attachment.kind == "image" else decoded.shape
    return MediaInfo(attachment.kind, size, hashlib.sha256(content).digest())


def dummy_media(kind: str, size: tuple[int, ...]) -> Any:
    """Make a blank image or clip, which takes as many tokens as any other of its size."""
    if kind == "audio":
        return np.zeros(size, dtype=np.float32)
    from PIL import Image

    return Image.new("RGB", (size[0], size[1]))


def _image(content: bytes) -> Any:
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    if image.mode.startswith("I;16"):  # Converting would turn all but the darkest tones white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # Dropping it would show black writing on black.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _clip(content: bytes, sampling_rate: int) -> Any:
    import soundfile
    import soxr

    with soundfile.SoundFile(io.BytesIO(content)) as file:
        if (seconds := file.frames / file.samplerate) > MAX_CLIP_SECONDS:
            raise ValueError(f"it lasts {seconds:,.0f} s, and the limit is {MAX_CLIP_SECONDS:,}")
        samples = file.read(dtype="float32", always_2d=True).mean(axis=1)
    if not len(samples) or not np.isfinite(samples).all():
        raise ValueError("it has no samples, or some that are not numbers")
    return samples if file.samplerate == sampling_rate else soxr.resample(samples, file.samplerate, sampling_rate)
