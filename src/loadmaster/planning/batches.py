"""Micro-batches of given lengths, with an image or a clip for each example where the model takes one."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from loadmaster.data.collation import MicroBatch, pack, pad
from loadmaster.data.encoding import IGNORED
from loadmaster.planning.subject import Lengths

_ORDINARY_ID = 7  # Any id that marks nothing.


@dataclass(frozen=True)
class Media:
    """One example's image or clip."""

    description: str = ""
    inputs: Callable[[int], dict[str, torch.Tensor]] = lambda examples: {}
    tokens: int = 0  # The places that it takes among the inputs.
    token_id: int = 0
    marked: bool = False  # The model wants those places marked, for positions in two dimensions.


def make_batch(examples: Sequence[Lengths], packed: bool, encoder_decoder: bool, media: Media) -> MicroBatch:
    rows = []
    for lengths in examples:
        inputs = np.full(max(lengths.inputs, media.tokens + 1), _ORDINARY_ID, dtype=np.int32)
        inputs[: media.tokens] = media.token_id
        labels = np.full(lengths.labels if encoder_decoder else len(inputs), _ORDINARY_ID, dtype=np.int32)
        labels[: max(len(labels) - lengths.labelled, media.tokens)] = IGNORED
        rows.append((inputs, labels))
    batch = pack(rows) if packed else pad(rows, 0, encoder_decoder)
    extra = media.inputs(len(rows))
    if media.marked:
        extra["mm_token_type_ids"] = (batch.inputs["input_ids"] == media.token_id).int()
    if "input_features" in extra:
        return replace(batch, inputs=extra | {"labels": batch.inputs["labels"]})
    return replace(batch, inputs=batch.inputs | extra)


def find_media(model: Any, dtype: torch.dtype) -> Media:
    """From the arguments that the model takes and the sizes in its config. Call it in a shape-only run."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    if model.main_input_name == "input_features" and hasattr(config, "num_mel_bins"):
        shape = (config.num_mel_bins, 2 * config.max_source_positions)
        return Media(
            "a clip of full length", lambda examples: {"input_features": torch.empty(examples, *shape, dtype=dtype)}
        )
    if "pixel_values" not in takes and "image_patches" not in takes:
        return Media()
    for side, inputs in _image_inputs(config, takes, dtype):
        with contextlib.suppress(RuntimeError, ValueError, TypeError, LookupError, AttributeError), torch.no_grad():
            tokens = _image_tokens(model, inputs(1))
            description = f"one image of {side} pixels a side, as {tokens} tokens"
            return Media(description, inputs, tokens, config.image_token_id, "mm_token_type_ids" in takes)
    return Media("no image, since this model's image inputs are of a form that is not known")


def _image_inputs(config: Any, takes: Any, dtype: torch.dtype) -> Iterator[tuple[int, Callable[[int], Any]]]:
    """The forms in which models take images, to be tried in turn."""
    vision = getattr(config, "vision_config", None) or config
    side, patch = getattr(vision, "image_size", None), getattr(vision, "patch_size", None)

    def of_shape(name: str, *shape: int) -> Callable[[int], Any]:
        return lambda examples: {name: torch.empty(examples, *shape, dtype=dtype)}

    if "image_grid_thw" in takes and patch:  # Patches of any number, with their grid.
        grid, width = 32, 3 * patch * patch * getattr(vision, "temporal_patch_size", 1)
        yield (
            grid * patch,
            lambda examples: {
                "pixel_values": torch.empty(examples * grid * grid, width, dtype=dtype),
                "image_grid_thw": torch.tensor([[1, grid, grid]] * examples),
            },
        )
    elif "image_patches" in takes and side and patch:
        yield side, of_shape("image_patches", (side // patch) ** 2, 3 * patch * patch)
    elif isinstance(side, int):
        yield side, of_shape("pixel_values", 3, side, side)


def _image_tokens(model: Any, inputs: dict[str, torch.Tensor]) -> int:
    encoder = model if hasattr(model, "get_image_features") else model.base_model
    outputs = encoder.get_image_features(*inputs.values(), return_dict=True)
    features = outputs.get("pooler_output", outputs.last_hidden_state)
    return sum(each.numel() // each.shape[-1] for each in features)
