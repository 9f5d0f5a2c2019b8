"""Every version workaround that this package relies on. tests/data/test_media_training.py guards them."""

import functools
from typing import Any

import torch


def mend(processor: Any) -> None:
    """Patch Fuyu's processor, which without torchvision hands tensors to an image processor that cuts only arrays."""
    images: Any = getattr(processor, "image_processor", None)
    if type(images).__name__ == "FuyuImageProcessorPil" and type(images).__module__.startswith("transformers."):
        images.__class__ = _cutting_tensors(images.__class__)


@functools.cache
def _cutting_tensors(stock: Any) -> type:
    def patchify_image(self: Any, image: torch.Tensor, patch_size: Any = None) -> torch.Tensor:
        return torch.from_numpy(stock.patchify_image(self, torch.as_tensor(image).numpy(), patch_size))[None]

    return type(stock.__name__, (stock,), {"patchify_image": patchify_image, "__module__": __name__})  # Saved by name.
