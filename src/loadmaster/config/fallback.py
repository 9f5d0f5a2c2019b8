"""The rule for when an error in a shortcut may be answered by falling back to the plain path."""

import sys
import traceback

import torch

_PROGRAMMING_ERRORS = (AttributeError, NameError, ImportError, TypeError, KeyError, AssertionError)
# These functions act for their caller, so such an error in them is the caller's.
_HOOKS: dict[str, type[Exception]] = {
    "__getattr__": AttributeError,
    "__getattribute__": AttributeError,
    "__torch_function__": TypeError,
    "__torch_dispatch__": TypeError,
}


class ShortcutError(Exception):
    """A model that is not of the form that a shortcut needs."""


def raise_unless_refusal(error: Exception) -> None:
    """Raise `error` again, unless it only shows that a model or a device cannot take a shortcut.

    A model may refuse in any way, from its own code or torch's. Running out of memory is no refusal, nor is a
    programming error in our code, such as a private name of a library that has moved.
    """
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or _is_our_bug(error):
        raise error


def _is_our_bug(error: BaseException) -> bool:
    if error.__cause__ is not None and _is_our_bug(error.__cause__):
        return True
    if not isinstance(error, _PROGRAMMING_ERRORS):
        return False
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        is_hook = isinstance(error, _HOOKS.get(frame.f_code.co_name, ()))
        if not is_hook and package not in sys.stdlib_module_names:
            return package == "loadmaster"
    return False
