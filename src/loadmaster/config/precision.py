"""What each `--precision` means in dtypes."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Precision:
    trainable: torch.dtype  # Also of gradients and optimizer state.
    compute: torch.dtype  # Also of frozen weights.

    @property
    def mixed(self) -> bool:
        return self.trainable != self.compute

    @property
    def scales_loss(self) -> bool:
        return self.compute == torch.float16

    def loaded(self, method: str) -> torch.dtype:
        """Give the dtype that the base model is loaded in. Only a full fine-tune trains it."""
        return self.trainable if method == "full" else self.compute

    def autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, dtype=self.compute if self.mixed else None, enabled=self.mixed)


PRECISIONS = {
    "fp32": Precision(trainable=torch.float32, compute=torch.float32),
    "bf16": Precision(trainable=torch.bfloat16, compute=torch.bfloat16),
    "bf16-mixed": Precision(trainable=torch.float32, compute=torch.bfloat16),
    "fp16-mixed": Precision(trainable=torch.float32, compute=torch.float16),
}
