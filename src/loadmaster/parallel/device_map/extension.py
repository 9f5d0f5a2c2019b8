"""Adding behaviour to one model, by giving it a subclass of its own class, as FSDP2 does.

An attribute on the model would not do: TRL, accelerate and Liger replace `forward`, and peft goes around hooks.
"""

import functools
from collections.abc import Callable
from typing import Any

Extension = Callable[[Any], dict[str, Any]]  # From the class so far to the members that override its own.


def base_of(model: Any) -> Any:
    """Return the transformers model inside a PeftModel, or the model itself."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def extend(model: Any, extension: Extension, innermost: bool = False) -> None:
    # A subclass that another library made of ours, such as FSDP2's, is a new start.
    original, extensions = vars(type(model)).get("loadmaster_recipe", (type(model), ()))
    if extension not in extensions:
        model.__class__ = _subclass(original, (extension, *extensions) if innermost else (*extensions, extension))


@functools.cache
def _subclass(original: type, extensions: tuple[Extension, ...]) -> Any:
    if not extensions:
        return original
    parent = _subclass(original, extensions[:-1])
    members = {
        # transformers finds a class's source, and the outputs that it can record, by these.
        "__module__": parent.__module__,
        "__qualname__": parent.__qualname__,
        "__doc__": parent.__doc__,
        "__reduce_ex__": lambda model, _: (_blank, (original, extensions), model.__getstate__()),
        "loadmaster_recipe": (original, extensions),
    }
    return type(parent.__name__, (parent,), members | extensions[-1](parent))


def _blank(original: type, extensions: tuple[Extension, ...]) -> Any:
    """Make an empty instance for pickle and deepcopy, which could not find the subclass by its name."""
    return object.__new__(_subclass(original, extensions))
