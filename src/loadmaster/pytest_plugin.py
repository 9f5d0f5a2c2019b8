"""The `virtual_gpus` fixture, for testing code that needs several GPUs on a machine with none."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import pytest


@pytest.fixture
def virtual_gpus(monkeypatch: pytest.MonkeyPatch) -> Iterator[Callable[..., Any]]:
    """Call it with a machine, such as "2xA6000". The GPUs are there until the test ends.

    The arithmetic is real unless `compute=False`, which also gives `from_pretrained` shape-only weights.
    """
    with contextlib.ExitStack() as stack:

        def start(devices: str = "2xA6000", *, compute: bool = True) -> Any:
            from loadmaster.rehearsal.driver import virtual_gpus

            return stack.enter_context(virtual_gpus(devices, compute=compute))

        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        yield start
