"""A model's output whose logits come into being only if they are read. A training loop reads just the loss."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class Later:
    """A lazy stand-in for a tensor in the output. It is no tensor itself, or DDP would copy it."""

    def __init__(self, make: Callable[[], Tensor], dtype: torch.dtype) -> None:
        self.get, self.dtype = functools.cache(make), dtype

    def float(self) -> "Later":
        """Convert lazily, since accelerate calls this on every output."""
        return Later(lambda: self.get().float(), torch.float32)

    # Whoever walks the output's items() meets this object, and can use it as the tensor.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.get(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.get()[index]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda each: each.get(), (args, kwargs or {}))
        return func(*args, **kwargs)


def with_later_logits(outputs: Any, logits: Later) -> Any:
    kind: Any = type(outputs)
    return _lazy_output_class(kind)(**dict(outputs.items()) | {"logits": logits})


def raw_logits(outputs: Any) -> Any:
    """Return the output's logits without computing lazy ones."""
    return dict.get(outputs, "logits") if isinstance(outputs, dict) else None


@functools.cache
def _lazy_output_class(kind: Any) -> Any:
    if getattr(kind, "makes_logits_later", False):
        return kind

    def made(value: Any) -> Any:
        return value.get() if isinstance(value, Later) else value

    def item(outputs: Any, key: Any) -> Any:
        if isinstance(key, str):
            return made(dict.__getitem__(outputs, key))
        chosen = tuple(dict.values(outputs))[key]
        return tuple(map(made, chosen)) if isinstance(key, slice) else made(chosen)

    def read(outputs: Any) -> Any:
        logits = vars(outputs).get("logits")
        return made(logits) if "is_built" in vars(outputs) else logits

    def build(outputs: Any, *args: Any, **fields: Any) -> None:
        kind.__init__(outputs, *args, **fields)  # It reads its own fields.
        vars(outputs)["is_built"] = True

    members = {
        "makes_logits_later": True,
        "logits": property(read, lambda outputs, value: vars(outputs).update(logits=value)),
        "__init__": build,
        "__copy__": lambda outputs: type(outputs)(**dict(outputs.items())),
        "__getitem__": item,
        "get": lambda outputs, key, default=None: item(outputs, key) if key in outputs else default,
        "items": dict.items,  # An ordered dict's own views would go through __getitem__.
        "values": dict.values,
    }
    return type(kind.__name__, (kind,), members)
