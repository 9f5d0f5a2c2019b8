"""Tensors that meet on two devices, and which tensors they are."""

import re
from pathlib import PureWindowsPath

from loadmaster.diagnose.fault import Evidence, Fault, Problem, Symptom, Variant, first_variant
from loadmaster.diagnose.logs.excerpt import Excerpt
from loadmaster.diagnose.secrets import quoted

_MAPPED = "call loadmaster.mend(model), or load it with loadmaster.load."
_PLUMBING = re.compile(r"nn[/\\]modules[/\\]module\.py|accelerate[/\\]hooks\.py|_contextlib|_dynamo|deprecation\.py")
_NEAREST_FRAMES = 4

# Each frame is tried against all of them, from the innermost outwards.
_VARIANTS = (
    Variant(
        "token count",
        r"num_items_in_batch|num_tokens|total_tokens|n_items",
        "The loss is on the last GPU, and the token count that divides it is on the first.",
        "move num_items_in_batch to loss.device, or upgrade transformers and trl.",
    ),
    Variant(
        "labels",
        r"cross_entropy|nll_loss|loss_fct|loss_fn|criterion|(?<![=\w])(shift_)?labels\b(?!=)|argument target|got "
        r"target is on",
        "The logits are on the last GPU, and the labels are not.",
        "move them before the loss: labels = labels.to(logits.device).",
    ),
    Variant(
        "image features",
        r"(image|video|vision|patch)_(features|embeds|embeddings|mask)|masked_scatter|continuous_embeddings",
        "The image features come from the vision tower's GPU, and are merged into text on another.",
        "move them first, with image_features.to(inputs_embeds.device), or map the vision tower and the embedding "
        "to one GPU.",
    ),
    Variant(
        "cache",
        r"cache_utils|(key|value)_cache|past_key_values?(\[|\.update)|self\.(keys|values)\b|layer_past|past_key\b"
        r"|reorder_cache",
        "The key-value cache is on another GPU than the layer that extends it.",
        "set use_cache=False for training; for generation, let the model make its own cache, and upgrade transformers.",
    ),
    Variant(
        "buffer",
        r"inv_freq|rotary|\b(cos|sin)(_cached)?\b|embed_pos|position_(bias|embed)|pos_emb|self\.weights\b|\bself\.pe\b"
        r"|[+*] ?positions|(?<!=)(causal|attention)_mask\b(?!=)|register_buffer|running_mean",
        "A buffer, such as a table of positions or a mask, stayed on another device than the layer that uses it.",
        f"move it to the input's device where it is used, or {_MAPPED}",
    ),
    Variant(
        "tied weights",
        r"lm_head|embed_tokens|\bshared\b|\bwte\b|word_embeddings|output_projection",
        "Tied weights (the embedding and the output head are one tensor) are used on a GPU that does not hold them.",
        f"map the embedding and the head to the same GPU, or {_MAPPED}",
    ),
    Variant(
        "cut inside a layer",
        r"residual|hidden_states ?\+|\+ ?(hidden_states|self\.dropout)|layer_?norm|self\.weight \*|self\.(fc\d|mlp"
        r"|\w+_proj)\(",
        "The device map cuts inside a layer, so its parts compute on different GPUs.",
        f"keep each layer whole on one GPU, by naming its class in no_split_module_classes, or {_MAPPED}",
    ),
    Variant("host", "", "One of the tensors is on the host.", "move it with .to(device) or .cpu() before they meet."),
    Variant("elsewhere", "", "They meet outside the model's layers.", f"move one to the other's device; or {_MAPPED}"),
)
_BY_NAME = {variant.name: variant for variant in _VARIANTS}
_HOST, _TIED = _BY_NAME["host"], _BY_NAME["tied weights"]


def _mismatch(excerpt: Excerpt) -> Problem:
    devices = list(
        dict.fromkeys(re.findall(r"\bcuda:\d+|\bcpu\b|\bmeta\b", excerpt.message[:400].replace("either on cpu", "")))
    )
    frames = [frame for frame in reversed(excerpt.frames) if not _PLUMBING.search(frame.file)][:_NEAREST_FRAMES]
    places = [f"{PureWindowsPath(frame.file).name} {frame.function}: {frame.source}" for frame in frames]
    if frames and not frames[0].source:  # As when a terminal has wrapped the frame's heading.
        places[0] += " ".join([line for line in excerpt.before[-400:].splitlines() if line][-3:])
    texts = [excerpt.line, *(places or [excerpt.trace])]
    variant = next(filter(None, (first_variant(_VARIANTS, text) for text in texts)), _BY_NAME["elsewhere"])
    if "cpu" in devices and variant.name in {"tied weights", "cut inside a layer", "elsewhere"}:
        variant = _HOST
    code = next((frame.source for frame in frames if frame.source and not re.search(r"torch[/\\]", frame.file)), None)
    where = f" at `{quoted(code, 120)}`" if code and frames[0].source else ""
    unplaced = variant.name == "elsewhere" and (not frames or any("modeling_" in frame.file for frame in frames[:1]))
    said = "The traceback does not show which tensors they are." if unplaced else variant.message
    return Problem(
        f"Tensors on {' and '.join(devices[:2]) if len(devices) > 1 else 'two devices'} meet{where}. {said}",
        variant.fix,
    )


DEVICE_MISMATCH = Fault(
    code="device-mismatch",
    summary="Tensors meet on two devices.",
    fix=_MAPPED,
    variants=_VARIANTS,
    symptoms=(
        Symptom("Expected all tensors to be on the same device", _mismatch),
        Symptom("indices should be either on cpu or on the same device", _mismatch),
        Symptom(r"to be on the same device, but (?:got|found)", _mismatch, unless="Expected all tensors"),
        Symptom("expected to be in the same device, but got", _mismatch),
        Symptom(
            r"Input type \((?:torch\.\w+|CPU\w+)\) and weight type \((?:torch\.cuda|CUDA)", _HOST.message, _HOST.fix
        ),
        Symptom(
            r"Input type \((?:torch\.cuda\.|CUDA)\w+\) and weight type \((?:torch\.\w+|CPU\w+)\)",
            _HOST.message,
            _HOST.fix,
        ),
        Symptom(
            "Tensors of the same index must be on the same device",
            "A parameter and its optimizer state are on different devices, or of different types.",
            "create the optimizer, and load its state, after the model is in its place.",
        ),
        Symptom(r"Pointer argument \(at \d+\) cannot be accessed from Triton", _mismatch),
        Symptom("to have the same device as tensor for", _mismatch),
        Symptom("arguments are located on different GPUs", _mismatch),
        Symptom("nput tensors need to be on the same GPU", _mismatch),
        Symptom(r"Tensor on device \S+ is not on the expected device", _mismatch),
        Symptom(r"expected device cuda:\d+ but got device", _mismatch),
        Symptom(
            r"Calculated loss must be on the original device",
            "The loss is on another GPU than Trainer's own, after the model was split.",
            "upgrade transformers, or map the output head to the first GPU.",
        ),
        Symptom("Tied parameters are on different devices", _TIED.message, _TIED.fix, Evidence.NOTICE),
    ),
)
