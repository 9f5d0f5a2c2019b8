"""One example through the model's own processor.

Pixels and spectra are far larger than their files, so an example stores the call, and each step makes it again.
"""

import marshal
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import Tensor

from loadmaster.data.compat import mend
from loadmaster.data.media.attachments import Attachment

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class ProcessorCall:
    attachments: tuple[Attachment, ...]
    options: Mapping[str, Any]  # The processor's other arguments, the text among them.

    def to_bytes(self) -> bytes:
        return marshal.dumps((list(map(astuple, self.attachments)), dict(self.options)))

    @classmethod
    def from_bytes(cls, stored: bytes) -> "ProcessorCall":
        attachments, options = marshal.loads(stored)
        return cls(tuple(Attachment(*each) for each in attachments), options)


def audio_extractor(processor: Any) -> Any:
    return getattr(processor, "audio_processor", None) or getattr(processor, "feature_extractor", None)


def sampling_rate(processor: Any) -> int:
    return getattr(audio_extractor(processor), "sampling_rate", 16000)


def process(processor: Any, media: Sequence[tuple[str, Any]], options: Mapping[str, Any]) -> Tensors:
    """Run the processor. `media` has the kind and the decoded content of each attachment."""
    mend(processor)
    arguments = dict(options)
    if images := [content for kind, content in media if kind == "image"]:
        arguments["images"] = images
    if clips := [content for kind, content in media if kind == "audio"]:
        arguments |= {"audio": clips, "sampling_rate": sampling_rate(processor)}
    outputs = processor(**arguments, return_tensors="pt")
    return {name: value for name, value in outputs.items() if isinstance(value, Tensor)}


def elements(outputs: Tensors) -> int:
    """Count the values that a vision or audio tower has to read."""
    return sum(each.numel() for each in outputs.values() if each.is_floating_point())


def non_token_inputs(outputs: Tensors, width: int) -> Tensors:
    """Return the model's inputs beside an example's ids, which may have been cut, continued or padded to `width`."""
    ids = outputs.get("input_ids")
    kept = {}
    for name, each in outputs.items():
        if name in {"input_ids", "labels"} or (name == "attention_mask" and ids is not None):
            continue
        if ids is not None and each.shape[:2] == ids.shape and not (each.is_floating_point() or "feature" in name):
            # A token that is added has the type of text, and sees the images that the last one saw.
            added = each[:, -1:] if each.ndim > 2 else torch.zeros_like(each[:, -1:])
            each = torch.cat([each[:, :width], added.repeat_interleave(max(width - ids.shape[1], 0), dim=1)], dim=1)
        kept[name] = each
    return kept
