"""The plan: how devices carry out a job. Plain data, and it never changes the result."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from loadmaster.hardware.devices import Device
from loadmaster.options import choice, convert_fields, either, option, whole


@dataclass(frozen=True, kw_only=True)
class Pins:
    """The parts of the plan that the user fixes."""

    layout: str | None = option(None, choice("single", "ddp"), "Default: ddp on several devices.")
    micro_batch: int | None = option(
        None, whole(1, 2**20), "Examples per forward pass; when packing, room for N × max-length tokens."
    )
    recompute: str | int | None = option(
        None, either(choice("none", "all"), whole(0)), "Blocks to recompute in the backward pass."
    )

    def __post_init__(self) -> None:
        convert_fields(self)


@dataclass(frozen=True, kw_only=True)
class Plan:
    version: int = 1
    layout: str
    devices: tuple[Device, ...]
    precision: str
    micro_batch: int | None  # Most examples in a padded forward pass; None leaves it to the token count.
    micro_batch_tokens: int  # Most tokens in a forward pass. A longer example runs alone.
    recompute: str | int  # "none", "all", or a number of blocks.

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Plan":
        return replace(cls(**fields), devices=tuple(Device(**device) for device in fields["devices"]))
