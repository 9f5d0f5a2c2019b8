"""Micro-batches of given lengths, with the data's own images or clips, or else with one for each example."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
import torch

from loadmaster.data.batching.collation import MicroBatch, pack, pad, with_media
from loadmaster.data.encoding import IGNORED, Ids
from loadmaster.data.media.processing import Tensors, elements
from loadmaster.data.store import Examples, Indices, StoredSplit
from loadmaster.planner.profile.config import Lengths, Sample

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
    samples = _samples_for(examples)
    rows = []
    for lengths in examples:
        # A sample's own ids hold its media's places. The feed keeps text alone in micro-batches of its own.
        start = (
            samples[lengths.sample][0]
            if lengths.sample
            else np.array([*[media.token_id] * media.tokens, _ORDINARY_ID], np.int32)
        )
        inputs = np.pad(start, (0, max(lengths.inputs - len(start), 0)), constant_values=_ORDINARY_ID)
        labels = np.full(lengths.labels if encoder_decoder else len(inputs), _ORDINARY_ID, dtype=np.int32)
        labels[: max(len(labels) - lengths.labelled, media.tokens)] = IGNORED
        rows.append((inputs, labels))
    if samples:
        return with_media(pad(rows, 0, encoder_decoder), [samples[each.sample][1] for each in examples if each.sample])
    batch = pack(rows) if packed else pad(rows, 0, encoder_decoder)
    extra = media.inputs(len(rows))
    if media.marked:
        extra["mm_token_type_ids"] = (batch.inputs["input_ids"] == media.token_id).int()
    if "input_features" in extra:
        return replace(batch, inputs=extra | {"labels": batch.inputs["labels"]})
    return replace(batch, inputs=batch.inputs | extra)


def sample_of(examples: Examples, size: float) -> Sample | None:
    """Find the example whose media are nearest to `size`, among those that have any."""
    attached = np.flatnonzero(examples.media_sizes)
    if not len(attached):
        return None
    return _sample(examples, int(attached[np.abs(examples.media_sizes[attached] - size).argmin()]))


def _sample(examples: Examples, index: int) -> Sample:
    return Sample(astuple(examples.split), index, examples.digest)


def lengths_of(examples: Examples, group: Indices) -> list[Lengths]:
    """Return the lengths of a real micro-batch's examples."""
    return [
        Lengths(
            int(examples.input_lengths[index]),
            int(examples.label_lengths[index]),
            int(examples.labelled[index]),
            _sample(examples, index) if examples.media_sizes[index] else None,
        )
        for index in group.tolist()
    ]


def load_samples(examples: Sequence[Lengths]) -> None:
    """Load the examples' media. Call it outside a shape-only run, where a processor cannot count an image's tokens."""
    _loaded(_samples(examples))


def as_on_device(batch: MicroBatch, dtype: torch.dtype) -> MicroBatch:
    """Copy a batch with media, as the device does for the pass. Pixels are large enough to count, unlike ids."""
    if not batch.media:
        return batch
    inputs = {name: each.clone() for name, each in batch.cast(dtype).inputs.items()}
    return replace(batch, inputs=inputs)


def _samples(examples: Sequence[Lengths]) -> frozenset[Sample]:
    return frozenset(each.sample for each in examples if each.sample)


@functools.lru_cache(maxsize=2)
def _opened(split: tuple[Any, ...], digest: str) -> Examples:
    return Examples(StoredSplit(*split))


@functools.lru_cache(maxsize=1)
def _loaded(samples: frozenset[Sample]) -> dict[Sample, tuple[Ids, Tensors]]:
    splits = {sample: _opened(sample.split, sample.digest) for sample in samples}
    return {sample: (split[sample.number][0], split.media([sample.number])[0]) for sample, split in splits.items()}


def _samples_for(examples: Sequence[Lengths]) -> dict[Sample, tuple[Ids, Tensors]]:
    loaded = _loaded(_samples(examples))
    pixels = ([each for each in tensors.values() if each.is_floating_point()] for _, tensors in loaded.values())
    if len({tuple(each.shape[1:] for each in tensors) for tensors in pixels}) > 1:
        # Models tell padding from tiles by value, which a trace lacks. All as large as the largest is a bound.
        loaded = dict.fromkeys(loaded, max(loaded.values(), key=lambda each: elements(each[1])))
    return loaded


def find_media(model: Any, dtype: torch.dtype) -> Media:
    """Guess an image or a clip from the model's arguments and its config. Call it in a shape-only run."""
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
    """Yield the forms in which models take images, to be tried in turn."""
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
