"""Putting a model on a device map, so that it computes what it would on one device."""

import collections
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn

from loadmaster.config.errors import InputError, listing
from loadmaster.models.skeleton import find_stacks
from loadmaster.parallel.device_map.compat import comparing_across_devices
from loadmaster.parallel.device_map.extension import base_of
from loadmaster.parallel.device_map.hooks import gpus_of, guard

DeviceMap = Mapping[str, int | str | torch.device]  # A number is a CUDA ordinal.


def load_split(auto_class: Any, name: str, device_map: DeviceMap, **options: Any) -> Any:
    """Call `auto_class.from_pretrained(name, **options)`, with each weight read straight to its device."""
    entries = {module: _map_value(_as_device(device)) for module, device in device_map.items()}
    if len(alike := set(entries.values())) == 1:
        entries = {"": alike.pop()}
    with warnings.catch_warnings(), comparing_across_devices():
        warnings.filterwarnings("ignore", "The following device_map keys")  # They name tensors, which is allowed.
        loaded = auto_class.from_pretrained(name, device_map=entries, **options)
    split_model(loaded[0] if options.get("output_loading_info") else loaded, device_map)
    return loaded


def split_model(model: Any, device_map: DeviceMap | None = None) -> Any:
    """Move `model` onto the map, or with none leave it where it lies, and make every cut safe.

    The map's names are the base model's, also if `model` is a PeftModel. A block that is cut in two is made
    whole on the GPU that has most of it, and a tied weight goes where its first user is.
    """
    base = base_of(model)
    if offloaded := [name for name, weight in base.named_parameters() if weight.is_meta]:
        raise InputError(
            f"{len(offloaded)} weights are offloaded to the CPU or the disk, where they cannot be trained through: "
            f"{listing(offloaded, 3)}.",
            "load the model with loadmaster.load, which says what would fit on the GPUs.",
        )
    _remove_accelerates_hooks(base)
    targets = _targets(base, device_map or {})
    _make_blocks_whole(base, targets)
    _move(base, targets)
    if gpus_of(base):
        guard(base)
        base.hf_device_map = describe(base)
    else:
        vars(base).pop("hf_device_map", None)  # To peft, "cpu" in a map means offloaded.
    return model


def head_device(model: Any) -> torch.device:
    """Return the device where the logits are made. A loss that is computed outside the model belongs there."""
    head = base_of(model).get_output_embeddings()
    return list((model if head is None else head).parameters())[-1].device


def describe(module: nn.Module, apart: Collection[str] = (), prefix: str = "") -> dict[str, int | str]:
    """Return the shortest device map that says where a model is, and has an entry for each module in `apart`."""
    devices = {tensor.device for _, tensor in _named_tensors(module)}
    if len(devices) <= 1 and not any(name.startswith(prefix) for name in apart):
        return {prefix.removesuffix("."): _map_value(device) for device in devices}
    found = {prefix + name: _map_value(tensor.device) for name, tensor in _named_tensors(module, recurse=False)}
    for name, child in module.named_children():
        found |= describe(child, apart, f"{prefix}{name}.")
    return found


def _remove_accelerates_hooks(model: nn.Module) -> None:
    """Remove accelerate's hooks, which would copy each mask once a block, and the logits at every step."""
    remove_hook_from_module(model, recurse=True)
    for module in model.modules():
        # What they leave behind would hide the `forward` of a subclass.
        if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
            del module.forward


def _as_device(device: int | str | torch.device) -> torch.device:
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)


def _map_value(device: torch.device) -> int | str:
    return device.index if device.type == "cuda" and device.index is not None else str(device)


def _named_tensors(module: nn.Module, recurse: bool = True) -> list[tuple[str, Tensor]]:
    options = {"prefix": "", "recurse": recurse, "remove_duplicate": False}
    return [*module.named_parameters(**options), *module.named_buffers(**options)]  # type: ignore[arg-type]


def _targets(model: nn.Module, device_map: DeviceMap) -> dict[Tensor, torch.device]:
    targets: dict[Tensor, torch.device] = {}
    for name, tensor in _named_tensors(model):
        while name and name not in device_map:
            name = name.rpartition(".")[0]
        targets.setdefault(tensor, _as_device(device_map.get(name, tensor.device)))
    return targets


def own_tensors(model: nn.Module) -> dict[str, list[Tensor]]:
    """List each block's tensors, but for those that it shares with another part of the model."""
    uses = collections.Counter(tensor for _, tensor in _named_tensors(model))
    blocks = {
        f"{name}.{index}": collections.Counter(tensor for _, tensor in _named_tensors(block))
        for name, stack in find_stacks(model).items()
        for index, block in enumerate(stack)
    }
    return {name: [tensor for tensor, count in held.items() if count == uses[tensor]] for name, held in blocks.items()}


def _make_blocks_whole(model: nn.Module, targets: dict[Tensor, torch.device]) -> None:
    for tensors in own_tensors(model).values():
        held: collections.Counter[torch.device] = collections.Counter()
        for tensor in tensors:
            held[targets[tensor]] += tensor.nbytes
        if len(held) > 1:
            targets |= dict.fromkeys(tensors, held.most_common(1)[0][0])


def _move(model: nn.Module, targets: dict[Tensor, torch.device]) -> None:
    for module in model.modules():
        own = [tensor for _, tensor in _named_tensors(module, recurse=False)]
        wanted = {targets.get(tensor, tensor.device) for tensor in own}
        if all(tensor.device == targets.get(tensor, tensor.device) for tensor in own):
            continue
        if len(wanted) == 1 and next(module.children(), None) is None:
            module.to(wanted.pop())  # A quantized layer takes its scales along.
        else:
            for tensor in own:
                tensor.data = tensor.data.to(targets[tensor])
