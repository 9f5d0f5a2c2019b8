"""Every private name and model quirk that this package relies on. tests/kernels/test_compat.py guards them."""

import copy
import inspect
import os
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

# Inside it, a tensor subclass acts as a plain tensor.
plain_tensor_functions = torch._C.DisableTorchFunctionSubclass

_ROTARY = "apply_rotary_pos_emb"


def attention_name(config: Any) -> str:
    return config.get_text_config()._attn_implementation


def set_attention(config: Any, name: str) -> None:
    """Set the text model's attention. Unlike `set_attn_implementation`, this leaves a vision or audio tower alone."""
    config.get_text_config()._attn_implementation = name


def eager_attention(layer: torch.nn.Module) -> Callable[..., Any]:
    """Find a layer's eager attention. Each modeling file has its own, with its soft cap or sinks, unregistered."""
    return sys.modules[type(layer).__module__].eager_attention_forward


def longest_exact_row(config: Any) -> int | None:
    """Return the length past which Llama 4 scales queries by their place in the row, not by `position_ids`."""
    text = config.get_text_config()
    return int(text.floor_scale) - 1 if getattr(text, "attn_temperature_tuning", False) else None


def onednn_linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Compute `F.linear` in full fp32 through oneDNN, on ordinary tensors. It has no gradient of its own."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def varlen_flash_attention(*states: torch.Tensor, offsets: torch.Tensor, longest: int, scale: float | None) -> Any:
    """Call the operator behind `varlen_attn`, whose own arguments for grouped heads differ between releases."""
    return torch.ops.aten._flash_attention_forward(
        *states, offsets, offsets, longest, longest, 0.0, True, False, scale=scale
    )[0]


def head_shape(config: Any) -> tuple[int, int, int]:
    """Read query heads, key heads and their width, as far as the config tells: some vary by layer, or give nothing."""
    text = config.get_text_config()

    def number(name: str, default: int) -> int:
        try:
            value = getattr(text, name)
        except Exception:  # A size that differs between layers raises an error of its own kind.
            return default
        return value if isinstance(value, int) and value > 0 else default

    heads = number("num_attention_heads", 4)
    key_heads = number("num_key_value_heads", heads)
    return heads, heads if heads % key_heads else key_heads, number("head_dim", number("hidden_size", 256) // heads)


def _forward_name(module: torch.nn.Module) -> str:
    """Name the real `forward`. accelerate's hook takes its place, and calls the one that it keeps."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def own_forward(module: torch.nn.Module) -> Any:
    return vars(module).get(_forward_name(module))


def set_forward(module: torch.nn.Module, forward: Callable[..., Any]) -> None:
    vars(module)[_forward_name(module)] = forward


def rotary_function(kind: type[torch.nn.Module]) -> Callable[..., Any] | None:
    """Find the rotary function that an attention class calls by a global name. Each modeling file has its own."""
    forward = inspect.unwrap(kind.forward)
    uses_it = isinstance(forward, types.FunctionType) and _ROTARY in forward.__code__.co_names
    return forward.__globals__.get(_ROTARY) if uses_it else None


def use_rotary_function(layer: torch.nn.Module, function: Callable[..., Any]) -> None:
    """Make this layer alone call `function`, through a copy of its class's `forward` that sees other globals."""

    def rebound(outer: Any) -> Any:
        if (inner := getattr(outer, "__wrapped__", None)) is None:
            names, cells = outer.__globals__ | {_ROTARY: function}, outer.__closure__
        else:  # A decorator, which holds the function in its closure.
            names = outer.__globals__
            cells = tuple(
                types.CellType(rebound(inner)) if cell == types.CellType(inner) else cell
                for cell in outer.__closure__ or ()
            )
        twin = types.FunctionType(outer.__code__, names, outer.__name__, outer.__defaults__, cells)
        twin.__kwdefaults__ = outer.__kwdefaults__
        return twin

    set_forward(layer, types.MethodType(rebound(type(layer).forward), layer))


def compiler_is_off() -> bool:
    """Say whether a switch of torch's turns compiling off. A function then runs as written, with every temporary."""
    return torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"


def compile_for_any_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile with fixed widths, which keeps indexing cheap. No worker processes are started and nothing is timed."""
    options: dict[str, Any] = {"compile_threads": 1, "triton.autotune_pointwise": False}
    compiled = torch.compile(function, fullgraph=True, dynamic=False, options=options)

    def call(*tensors: torch.Tensor, **settings: Any) -> Any:
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*tensors, **settings)

    return call


def is_4bit(layer: torch.nn.Module) -> bool:
    """Say whether it is bitsandbytes' layer or the planner's stand-in, by name: importing bitsandbytes starts CUDA."""
    return type(layer).__name__ == "Linear4bit"


def dequantized(layer: Any, packed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Dequantize straight to `dtype`, as the layer's own product does, and not by way of the checkpoint's dtype."""
    if not type(layer).__module__.startswith("bitsandbytes"):
        return layer.dequantized()
    from bitsandbytes.functional import dequantize_4bit

    state = copy.copy(getattr(packed, "quant_state", None) or layer.quant_state)  # Sharding leaves only the layer's.
    state.dtype = dtype
    return dequantize_4bit(packed.detach().view(-1, 1), state)


def small_4bit_layer(weight: torch.Tensor, device: torch.device) -> Any:
    from bitsandbytes import nn

    layer = nn.Linear4bit(*weight.T.shape, compute_dtype=weight.dtype, quant_type="nf4", bias=False, device="meta")
    layer.weight = nn.Params4bit(weight, requires_grad=False, quant_type="nf4", module=layer).to(device)
    return layer
