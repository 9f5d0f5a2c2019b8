"""Flash attention's memory without its package: fused attention that builds no mask, even for padding."""

from typing import Any

from transformers import AttentionInterface

_NAME = "loadmaster_unmasked"


def flash_stand_in() -> str:
    """Register an attention for shape-only runs, and return its name. It has no mask function, so no mask is built."""
    AttentionInterface.register(_NAME, _attend)
    return _NAME


def _attend(*arguments: Any, softcap: float | None = None, **options: Any) -> Any:
    return AttentionInterface()["sdpa"](*arguments, **options)
