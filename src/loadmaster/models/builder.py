"""The one model builder: a job's model with real, shape-only or tiny weights."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from loadmaster.config.errors import InputError, Log, listing
from loadmaster.config.job import Job
from loadmaster.config.precision import Precision
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.models.adapters import own_keys
from loadmaster.models.dequantization import dequantizing
from loadmaster.models.lora import add_lora, cast_trainable
from loadmaster.models.quantization import keep_trainable_format, kept_quantization, nf4_config
from loadmaster.models.results import adapter_format, full_format
from loadmaster.models.skeleton import build_tiny_model, instantiate_on_meta
from loadmaster.models.vocabulary import TokenRows, find_ends, grow, start_rows, token_rows


@dataclass(frozen=True)
class ModelSpec:
    source: ModelSource
    model_class: Any  # One of transformers' auto classes, as the task chooses it.
    job: Job
    precision: Precision

    @property
    def dtype(self) -> torch.dtype:
        return self.precision.loaded(self.job.method)

    def on_meta(self, **options: Any) -> Any:
        """Build the base model on the meta device."""
        return instantiate_on_meta(self.source, self.model_class, self.dtype, **options)

    def tiny(self, device: torch.device) -> Any:
        """Build a narrow copy of the base model with random weights. Raise `TinyModelError` if there is none."""
        return build_tiny_model(self.source, self.model_class, device)

    def pretrained(self, from_pretrained: Callable[..., Any], log: Log) -> Any:
        """Load the model, ready to train. `from_pretrained` takes the class, the name and options, and places it."""
        source, job = self.source, self.job
        torch.manual_seed(job.seed)  # Weights that the checkpoint lacks are drawn alike on every rank.
        with dequantizing(source) as options:
            if job.method == "qlora" and not kept_quantization(source):
                options = options | {"quantization_config": nf4_config(self.precision.compute)}
            model, loading = from_pretrained(
                self.model_class,
                source.name,
                dtype=self.dtype,
                trust_remote_code=job.trust_remote_code,
                output_loading_info=True,
                **options,
            )
        if missing := sorted(loading["missing_keys"]):
            log(f"the checkpoint lacks {len(missing)} weights, which start at random: {listing(missing, 4)}.")
        if getattr(model, "is_loaded_in_4bit", False):
            keep_trainable_format(model)
        rows = token_rows(source, job)
        grow(model, rows.needed)
        start_rows(model, rows)
        torch.manual_seed(job.seed)

        def fill_adapter(adapted: Any) -> list[str]:
            cast_trainable(adapted, self.precision.trainable)
            return _continue_adapter(adapted, job.adapter) if job.adapter else []

        return self.for_training(model, rows, fill_adapter)

    def for_training(self, model: Any, rows: TokenRows, fill_adapter: Callable[[Any], Iterable[str]]) -> Any:
        """Give a base model the job's adapter, and the format that it is saved in.

        `fill_adapter` gives the adapter its weights, and returns the keys of those that a continued one brought.
        """
        if self.job.method == "full":
            full_format(self.source, self.job, self.precision).attach(model)
            return model.train()
        ends = {name: end.weight for name, end in find_ends(model).items()}
        model = add_lora(model, self.job, rows)
        adapter_format(model, ends, self.source, fill_adapter(model)).attach(model)
        return model.train()


def _continue_adapter(model: Any, adapter: str) -> list[str]:
    """Load the adapter's tensors into the wrapped model, and return their keys."""
    from peft import get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict

    stored = load_peft_weights(adapter, device="cpu")  # Else every rank would read it onto the first GPU.
    fresh = get_peft_model_state_dict(model, save_embedding_layers=False)
    names = own_keys(stored, [*fresh, *model.state_dict()])
    tensors = {names.get(key, key): tensor for key, tensor in stored.items()}
    with refusing_misfit(adapter):
        for key, rows in fresh.items():
            if key.endswith(".trainable_tokens_delta"):  # Tokens that this run adds come after the adapter's own.
                own = tensors.get(key, rows[:0]).to(rows.device, torch.float32)
                tensors[key] = torch.cat([own, rows[len(own) :].float()])
        loaded = set_peft_model_state_dict(model, tensors)
        require_every_key(
            model, "default", [key for key in loaded.missing_keys if ".lora_" in key], loaded.unexpected_keys
        )
    return list(tensors)


@contextlib.contextmanager
def refusing_misfit(adapter: Any) -> Iterator[None]:
    """Raise `InputError` in place of peft's errors for an adapter that was trained on another model."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (ValueError, RuntimeError, KeyError) as error:
        raise InputError(
            f"the adapter in {adapter} does not fit the model: {' '.join(str(error).split())[:300]}",
            "give the model that it was trained on; if it was saved from a wrapped model, save the unwrapped one.",
        ) from None


def require_every_key(model: Any, name: str, missing: list[str], unexpected: list[str]) -> None:
    """Raise `ValueError` if tensors of the named adapter are among the keys that peft skipped."""
    from peft import get_peft_model_state_dict

    missing = [key for key in missing if f".{name}." in f"{key}."]
    # A text adapter for a model with towers has each tensor under two names, of which the model knows one.
    known = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    twins = own_keys(unexpected, [*known, *model.state_dict()])
    unexpected = [key for key in unexpected if key not in twins]
    if missing or unexpected:
        raise ValueError(
            f"{len(unexpected)} of its tensors have no layer, and {len(missing)} that the model needs are missing, "
            f"such as {[*unexpected, *missing][0]}."
        )
