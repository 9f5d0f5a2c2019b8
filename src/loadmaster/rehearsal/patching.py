"""Replacing attributes for as long as a rehearsal lasts."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

Wrapper = Callable[..., Any]  # It is called with the original first.


class Patches(contextlib.ExitStack):
    def set(self, owner: Any, name: str, value: Any) -> None:
        self.enter_context(mock.patch.object(owner, name, value, create=True))

    def wrap(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        self.set(owner, name, _around(getattr(owner, name), wrapper))

    def wrap_everywhere(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        """Wrap an attribute, also in the modules that have imported it by name."""
        original = getattr(owner, name)
        wrapped = _around(original, wrapper)
        self.set(owner, name, wrapped)
        for module in list(sys.modules.values()):
            for alias in [key for key, value in getattr(module, "__dict__", {}).copy().items() if value is original]:
                self.set(module, alias, wrapped)


@contextlib.contextmanager
def overridden(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an attribute another value inside a block. Unlike `Patches`, it is cheap enough for every tensor."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _around(original: Any, wrapper: Wrapper) -> Any:
    @functools.wraps(original, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return call
