"""One rank's model, ready to train."""

from typing import Any

import torch

from loadmaster.config.errors import InputError, Log, listing
from loadmaster.config.job import Job
from loadmaster.config.precision import Precision
from loadmaster.config.pretrained.source import open_source
from loadmaster.models.adapters import own_keys
from loadmaster.models.dequantization import dequantizing
from loadmaster.models.lora import add_lora, cast_trainable
from loadmaster.models.quantization import keep_trainable_format, kept_quantization, nf4_config
from loadmaster.models.results import adapter_format, full_format
from loadmaster.models.vocabulary import find_ends, grow, start_rows, token_rows
from loadmaster.parallel.device_map.dispatch import DeviceMap, load_split


def load_for_training(
    name: str,
    job: Job,
    precision: Precision,
    device: torch.device | DeviceMap,
    log: Log,
    media: bool = False,
) -> Any:
    source = open_source(name, job.trust_remote_code)
    quantize = job.method == "qlora" and not kept_quantization(source)
    torch.manual_seed(job.seed)  # Weights that the checkpoint lacks are drawn alike on every rank.
    with dequantizing(source) as options:
        model, loading = load_split(
            source.auto_class(media),
            name,
            {"": device} if isinstance(device, torch.device) else device,
            dtype=precision.trainable if job.method == "full" else precision.compute,
            trust_remote_code=job.trust_remote_code,
            output_loading_info=True,
            **({"quantization_config": nf4_config(precision.compute)} if quantize else {}),
            **options,
        )
    if missing := sorted(loading["missing_keys"]):
        log(f"the checkpoint lacks {len(missing)} weights, which start at random: {listing(missing, 4)}.")
    if getattr(model, "is_loaded_in_4bit", False):
        keep_trainable_format(model)
    rows = token_rows(source, job)
    grow(model, rows.needed)
    start_rows(model, rows)
    if job.method == "full":
        full_format(source, job, precision).attach(model)
        return model.train()
    ends = {name: end.weight for name, end in find_ends(model).items()}
    torch.manual_seed(job.seed)
    model = add_lora(model, job, rows)
    cast_trainable(model, precision.trainable)
    brought = _continue_adapter(model, job.adapter) if job.adapter else []
    adapter_format(model, ends, source, brought).attach(model)
    return model.train()


def _continue_adapter(model: Any, adapter: str) -> list[str]:
    """Load the adapter's tensors into the wrapped model, and return their keys."""
    from peft import get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict

    mismatch = f"--adapter {adapter} does not fit {model.name_or_path}"
    fix = "give the model that the adapter was trained on."
    stored = load_peft_weights(adapter, device="cpu")  # Else every rank would read it onto the first GPU.
    fresh = get_peft_model_state_dict(model, save_embedding_layers=False)
    names = own_keys(stored, [*fresh, *model.state_dict()])
    tensors = {names.get(key, key): tensor for key, tensor in stored.items()}
    try:
        for key, rows in fresh.items():
            if key.endswith(".trainable_tokens_delta"):  # Tokens that this run adds come after the adapter's own.
                own = tensors.get(key, rows[:0]).to(rows.device, torch.float32)
                tensors[key] = torch.cat([own, rows[len(own) :].float()])
        loaded = set_peft_model_state_dict(model, tensors)
    except torch.OutOfMemoryError:
        raise
    except (ValueError, RuntimeError, KeyError) as error:
        raise InputError(f"{mismatch}: {' '.join(str(error).split())[:300]}", fix) from None
    if strays := [*(key for key in loaded.missing_keys if ".lora_" in key), *loaded.unexpected_keys]:
        raise InputError(f"{mismatch}: {len(strays)} tensors have no partner, such as {strays[0]}.", fix)
    return list(tensors)
