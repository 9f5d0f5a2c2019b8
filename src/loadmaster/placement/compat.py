"""Every private name and library quirk that this package relies on. tests/placement guards them."""

import inspect
from typing import Any

from torch import Tensor
from torch.overrides import _get_current_function_mode_stack

function_modes = _get_current_function_mode_stack


def edits(tensor: Tensor) -> int | None:
    """How often it was changed in place. Inference mode does not count."""
    return None if tensor.is_inference() else tensor._version


def peft_model_under_construction() -> Any:
    """peft gives a model no way to its wrapper, but sets `peft_config` on it while the wrapper is being built."""
    from peft import PeftMixedModel, PeftModel

    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), PeftModel | PeftMixedModel):
            return frame.f_locals["self"]
    return None
