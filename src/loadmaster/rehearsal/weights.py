"""Shape-only weights in place of real ones: nothing is downloaded, and nothing large is written."""

import contextlib
import copy
import functools
import json
import math
import os
import struct
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers import modeling_utils

from loadmaster.config.errors import InputError
from loadmaster.config.pretrained.hub import fetch, read_json
from loadmaster.models.compat import loads_untied
from loadmaster.rehearsal.cuda.gpus import VirtualGpus, ordinal_of
from loadmaster.rehearsal.frames import current_stack, place
from loadmaster.rehearsal.patching import Patches
from loadmaster.tracing.compat import functions_disabled
from loadmaster.tracing.shape_only import UnsupportedError, is_shape_only, is_small

_DTYPES = modeling_utils.str_to_torch_dtype | {"F8_E8M0": torch.float8_e8m0fnu}  # By safetensors' code.
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_SHARD_BYTES = 2**32  # A reader maps a whole file, and the kernel refuses a mapping far larger than the RAM.
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx")

Shapes = Mapping[str, tuple[str, Sequence[int]]]  # Each tensor's dtype code and shape.


def write_shape_only(
    path: str | Path, shapes: Shapes, metadata: Any = None, small: Mapping[str, bytes] | None = None
) -> None:
    """Write a safetensors file that is a header and then a hole, but for the `small` tensors."""
    header: dict[str, Any] = {"__metadata__": metadata or {"format": "pt"}}
    end = 0
    for name, (code, shape) in sorted(shapes.items(), key=lambda item: -_DTYPES[item[1][0]].itemsize):
        start, end = end, end + math.prod(shape) * _DTYPES[code].itemsize
        header[name] = {"dtype": code, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with Path(path).open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, content in (small or {}).items():
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            file.write(content)
        file.truncate(8 + len(text) + end)


def use_shape_only_weights(patches: Patches, gpus: VirtualGpus) -> None:
    loading: list[Any] = []  # The model classes whose from_pretrained is running.

    def from_pretrained(model_class: Any, *args: Any, **options: Any) -> Any:
        loading.append(model_class)
        try:
            with Patches() as own:  # A shape-only checkpoint holds two weights that may be tied only if they differ.
                own.wrap(torch, "equal", lambda real, *pair: not any(map(is_shape_only, pair)) and real(*pair))
                return real_from_pretrained(model_class, *args, **options)
        finally:
            loading.pop()

    def resolve(real: Any, pretrained_model_name_or_path: Any, **_: Any) -> Any:
        if pretrained_model_name_or_path is None:
            return None, None
        config = sys._getframe(2).f_locals["config"]  # The caller has resolved it, with the script's overrides.
        quantizer = sys._getframe(2).f_locals["hf_quantizer"]
        if quantizer is not None and quantizer.pre_quantized:  # Shape-only weights are dense.
            if isinstance(quantizer.quantization_config, transformers.BitsAndBytesConfig):
                quantizer.pre_quantized = False  # Quantizing them gives the tensors that are stored.
            elif not getattr(quantizer.quantization_config, "dequantize", False):
                raise _unsupported(gpus, "loading a checkpoint that is stored quantized")
        return _shape_only_checkpoint(loading[-1], config, _stored_dtype(pretrained_model_name_or_path, config))

    def download(real: Any, repo_id: str, filename: str, **options: Any) -> Any:
        if options.get("repo_type") not in {None, "model"} or not filename.endswith((".safetensors", *_OTHER_WEIGHTS)):
            return real(repo_id, filename, **options)
        try:
            return real(repo_id, filename, **options | {"local_files_only": True})
        except FileNotFoundError:
            if not filename.endswith(".safetensors"):
                raise _unsupported(gpus, f"downloading the weights {repo_id}/{filename}") from None
        name = "/".join(filter(None, (options.get("subfolder"), filename)))
        remote = huggingface_hub.parse_safetensors_file_metadata(repo_id, name, revision=options.get("revision"))
        path = Path(tempfile.mkdtemp(), Path(filename).name)
        write_shape_only(path, {key: (each.dtype, each.shape) for key, each in remote.tensors.items()})
        return str(path)

    real_from_pretrained = transformers.PreTrainedModel.from_pretrained.__func__
    patches.set(transformers.PreTrainedModel, "from_pretrained", classmethod(from_pretrained))
    patches.wrap(modeling_utils, "_get_resolved_checkpoint_files", resolve)
    patches.wrap_everywhere(huggingface_hub, "hf_hub_download", download)
    patches.wrap_everywhere(safetensors.torch, "save_file", functools.partial(_save_safetensors, gpus))
    patches.wrap_everywhere(torch, "save", _save_pickle)


def _unsupported(gpus: VirtualGpus, what: str) -> UnsupportedError:
    gpus.unsupported.append((what, place(current_stack())))
    return UnsupportedError(f"{what} cannot be rehearsed shape-only")


def _stored_dtype(name: Any, config: Any) -> torch.dtype:
    """Read the checkpoint's own dtype, since converting takes host RAM. By now, `config` has the requested one."""
    settings = {}
    with contextlib.suppress(InputError):
        settings = read_json(path) if (path := fetch(os.fspath(name), "config.json")) else {}
    stored = getattr(torch, str(settings.get("dtype") or settings.get("torch_dtype")), None) or config.dtype
    return stored if isinstance(stored, torch.dtype) else torch.float32


def _shape_only_checkpoint(model_class: Any, config: Any, dtype: torch.dtype) -> tuple[list[str], dict[str, Any]]:
    with torch.device("meta"):
        model = model_class(copy.deepcopy(config))
    shards: list[dict[str, Any]] = [{}]
    seen, filled = set(), 0
    head = loads_untied(config) and getattr(model.get_output_embeddings(), "weight", None)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor in seen and not (tensor is head and name.startswith("lm_head")):
            continue
        seen.add(tensor)
        if (filled := filled + tensor.numel() * dtype.itemsize) > _SHARD_BYTES:
            shards.append({})
            filled = tensor.numel() * dtype.itemsize
        shards[-1][name] = _CODES[dtype if tensor.is_floating_point() else tensor.dtype], tensor.shape
    folder = Path(tempfile.mkdtemp(prefix="shape-only-"))
    files = {str(folder / f"model-{number}.safetensors"): shard for number, shard in enumerate(shards) if shard}
    for path, shard in files.items():
        write_shape_only(path, shard)
    weight_map = {name: Path(path).name for path, shard in files.items() for name in shard}
    return list(files), {"all_checkpoint_keys": list(weight_map), "weight_map": weight_map}


def _save_safetensors(
    gpus: VirtualGpus, real: Any, tensors: dict[str, torch.Tensor], filename: Any, metadata: Any = None
) -> None:
    with functions_disabled():
        # All are copied to the host at once.
        gpus.host.touch(sum(each.nbytes for each in tensors.values() if ordinal_of(each) >= 0))
        shapes = {name: (_CODES[tensor.dtype], tensor.shape) for name, tensor in tensors.items()}
        kept = {
            name: each for name, each in tensors.items() if each.numel() and is_small(each) and not is_shape_only(each)
        }
        small = {name: bytes(each.detach().flatten().view(torch.uint8).tolist()) for name, each in kept.items()}
    write_shape_only(filename, shapes, metadata, small)


def _save_pickle(real: Any, value: Any, file: Any, *args: Any, **options: Any) -> None:
    with functions_disabled():
        leaves = [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]
        large = any(each.is_floating_point() and not is_small(each) for each in leaves)
    with torch.serialization.skip_data() if large else contextlib.nullcontext():
        real(value, file, *args, **options)
