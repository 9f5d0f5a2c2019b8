"""Importing torch and transformers a quarter faster."""

import atexit
import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def without_collecting(own_process: bool = True) -> Iterator[None]:
    """Imports make a million objects and next to no garbage. In our own process, they are never looked at again."""
    enabled, first = gc.isenabled(), "torch" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if own_process and first:
            gc.freeze()
            atexit.register(gc.unfreeze)  # Triton's bindings report every object that outlives the interpreter.
        if enabled:
            gc.enable()
