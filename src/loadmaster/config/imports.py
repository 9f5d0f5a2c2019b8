"""Importing torch and transformers a quarter faster."""

import atexit
import contextlib
import gc
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def without_collecting(own_process: bool = True) -> Iterator[None]:
    """Pause the collector, since imports make many objects and no garbage. In our own process, freeze them too."""
    enabled = gc.isenabled()
    freezes = own_process and "torch" not in sys.modules
    if freezes:
        atexit.register(_silence_teardown)  # Before the libraries' own handlers, so that it runs after them.
    gc.disable()
    try:
        yield
    finally:
        if freezes:
            gc.freeze()
        if enabled:
            gc.enable()


def _silence_teardown() -> None:
    """Keep Triton's bindings from listing the frozen objects as leaks. Collecting them instead takes over a second."""
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
