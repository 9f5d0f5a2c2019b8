"""Masks for right-padded rows, decided on the host. transformers would read the padding back from the device."""

import contextlib
from collections.abc import Iterator
from typing import Any

from transformers import AttentionMaskInterface


@contextlib.contextmanager
def padding_known(padded: bool) -> Iterator[None]:
    stock = AttentionMaskInterface()["sdpa"]

    def build(**row: Any) -> Any:
        if row.get("attention_mask") is None:
            return stock(**row)
        # Under a causal mask no real token sees the padding after it.
        if not padded or row.get("allow_is_causal_skip", True):
            return stock(**row | {"attention_mask": None})
        return stock(**row | {"allow_is_bidirectional_skip": False})

    AttentionMaskInterface.register("sdpa", build)
    try:
        yield
    finally:
        AttentionMaskInterface.register("sdpa", stock)
