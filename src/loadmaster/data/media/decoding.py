"""An image or a clip, from its file or its bytes to what a processor takes."""

import hashlib
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from loadmaster.config.errors import InputError, first_line

MAX_CLIP_SECONDS = 3600


@dataclass(frozen=True)
class Attachment:
    kind: str  # "image" or "audio".
    path: str = ""
    content: bytes = b""  # If the data embeds it.

    def read(self) -> bytes:
        return Path(self.path).read_bytes() if self.path else self.content


@dataclass(frozen=True)
class Inspected:
    kind: str
    size: tuple[int, ...]  # Width and height, or the number of samples.
    digest: bytes


def decode(attachment: Attachment, sampling_rate: int) -> Any:
    """An upright RGB image, or mono samples at the given rate."""
    return _decode(attachment.kind, attachment.read(), sampling_rate)


def inspect(where: str, attachment: Attachment, sampling_rate: int) -> Inspected:
    """Decodes all of it, since a file that is cut short has a sound header."""
    try:
        content = attachment.read()
        decoded = _decode(attachment.kind, content, sampling_rate)
    except Exception as error:  # Each format's decoder raises errors of its own.
        reason = "its format is not known" if "BytesIO" in str(error) else first_line(error)
        formats = "PNG or JPEG" if attachment.kind == "image" else "WAV, FLAC, MP3 or Ogg"
        raise InputError(
            f"{where}: the {attachment.kind} {attachment.path or 'in this record'} cannot be read: {reason}.",
            f"save it again as {formats}, or remove the record.",
        ) from None
    size = decoded.size if attachment.kind == "image" else decoded.shape
    return Inspected(attachment.kind, size, hashlib.sha256(content).digest())


def blank(kind: str, size: tuple[int, ...]) -> Any:
    """What takes as many tokens as any other of its size."""
    if kind == "audio":
        return np.zeros(size, dtype=np.float32)
    from PIL import Image

    return Image.new("RGB", (size[0], size[1]))


def as_sound_file(where: str, samples: Any, sampling_rate: Any) -> bytes:
    import soundfile

    file = io.BytesIO()
    try:
        soundfile.write(file, np.asarray(samples, dtype=np.float32).T, int(sampling_rate), "FLOAT", format="AU")
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{where}: the audio's array is not samples: {first_line(error)}", "mend it.") from None
    return file.getvalue()


def _decode(kind: str, content: bytes, sampling_rate: int) -> Any:
    return _image(content) if kind == "image" else _clip(content, sampling_rate)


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
