"""What a call of `load` says about the model and the script, and what it leaves open."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from loadmaster.dropin.start import Start
from loadmaster.errors import InputError, excerpt, require_package
from loadmaster.hardware.devices import AMPERE, Device
from loadmaster.job import Job
from loadmaster.models.compat import overflows_in_fp16
from loadmaster.models.files import locate
from loadmaster.models.lora import resolve_lora
from loadmaster.models.precision import PRECISIONS
from loadmaster.models.quantization import nf4_config, stored_bits
from loadmaster.models.source import ModelSource, open_source
from loadmaster.planning.defaults import native_precision
from loadmaster.planning.subject import Script

_WHERE_TO_LOOK = {"cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"}


@dataclass(frozen=True, kw_only=True)
class Wishes:
    source: ModelSource  # Its config has the quantization that will apply.
    job: Job  # `max_length` stays None if it was not given.
    states_method: bool
    dtype: torch.dtype
    autocast: torch.dtype | None  # What the script most likely computes in, or with fp32 weights might.
    upcast: bool | None  # Whether it calls prepare_model_for_kbit_training, if it says.
    chunked_loss: bool
    options: dict[str, Any]  # For from_pretrained.

    @property
    def bits(self) -> int | None:
        return stored_bits(getattr(self.source.config, "quantization_config", None) or {})

    @property
    def attention(self) -> str | None:
        name = str(self.options.get("attn_implementation"))
        return "flash" if "flash" in name else name if name in {"sdpa", "eager"} else None

    def habits(self) -> list[tuple[Job, Script]]:
        """The ways in which such a script may go on, the likeliest first."""
        autocast = _name(self.autocast) if self.autocast else None
        if self.job.precision != "auto":
            autocasts = [autocast]
        else:
            autocasts = [None, autocast] if self.dtype == torch.float32 and not self.bits else [autocast, None]
        scripts = [
            Script(_name(self.dtype), each, bool(self.upcast), self.chunked_loss) for each in dict.fromkeys(autocasts)
        ]
        if self.bits and self.upcast is None:
            scripts.insert(1, scripts[0]._replace(upcast=True))
        habits = [(self.job, script) for script in scripts]
        if not self.states_method and not self.bits:
            habits.append((replace(self.job, method="full"), scripts[0]))
        return habits


def read_wishes(
    model: str, job: Job | None, chunked_loss: bool, options: dict[str, Any], start: Start, cards: Sequence[Device]
) -> Wishes:
    options, job = dict(options), job or Job()
    options.setdefault("trust_remote_code", job.trust_remote_code)
    if "torch_dtype" in options:
        options.setdefault("dtype", options.pop("torch_dtype"))
    source = _source(model, options)
    stored = getattr(source.config, "quantization_config", None)
    overflows = overflows_in_fp16(source.auto_class(media=True), source.config)
    precision = PRECISIONS[native_precision(job.precision, cards, overflows)]
    given = options.pop("quantization_config", None)
    if job.method == "full" and (given or stored):
        raise InputError("the job's method is full, but quantized weights cannot be trained.", "use method='qlora'.")
    ours = job.method == "qlora" and not (given or stored)
    if options.get("dtype") not in {None, "auto"}:
        dtype = _as_dtype(options["dtype"])
    elif job.precision != "auto" or ours:
        dtype = precision.trainable if job.method == "full" else precision.compute
    else:
        dtype = _checkpoints_own(source.config, job, precision.compute, cards)
    options["dtype"] = dtype
    config = copy.deepcopy(source.config)
    if stored and not isinstance(stored, dict):
        config.quantization_config = stored.to_dict()
    if given or ours:
        given = _for_start(given or nf4_config(precision.compute if dtype == torch.float32 else dtype), dtype, start)
        options["quantization_config"] = given
        config.quantization_config = config.quantization_config if stored else given.to_dict()
    source = replace(source, config=config)
    half = precision.compute if precision.mixed else None
    return Wishes(
        source=source,
        job=resolve_lora(job.with_defaults(), source),
        states_method=job.states_method,
        dtype=dtype,
        autocast=dtype if half and dtype != torch.float32 and job.precision == "auto" else half,
        upcast=options.pop("upcast", None),
        chunked_loss=chunked_loss,
        options=options,
    )


def _source(model: str, options: dict[str, Any]) -> ModelSource:
    """With the config that from_pretrained will use, given these options."""
    trusted, config = bool(options["trust_remote_code"]), options.get("config")
    where = {name: options[name] for name in _WHERE_TO_LOOK & options.keys()}
    if not isinstance(config, transformers.PreTrainedConfig):
        if config or where:
            config = transformers.AutoConfig.from_pretrained(
                config or locate(model), trust_remote_code=trusted, **where
            )
        else:
            config = open_source(model, trusted).config
        own = vars(config).keys() - {"dtype", "quantization_config"}
        config.update({name: options[name] for name in own & options.keys()})
    return ModelSource(locate(model), config, trusted)


def _checkpoints_own(config: Any, job: Job, native: torch.dtype, cards: Sequence[Device]) -> torch.dtype:
    """As from_pretrained would choose, unless that cannot train here."""
    stored = _as_dtype(config.dtype or torch.float32)
    emulated = stored == torch.bfloat16 and any(card.capability and card.capability < AMPERE for card in cards)
    if job.method == "full" and (emulated or stored == torch.float16):  # A gradient scaler refuses fp16 weights.
        return torch.float32
    return native if emulated else stored


def _for_start(quantization: Any, dtype: torch.dtype, start: Start) -> Any:
    if isinstance(quantization, dict):
        quantization = transformers.quantizers.AutoQuantizationConfig.from_dict(quantization)
    if not isinstance(quantization, transformers.BitsAndBytesConfig):
        return quantization
    require_package("bitsandbytes", "a quantized model")
    if not start.shards_weights:
        return quantization
    if quantization.load_in_8bit:
        raise InputError(
            f"8-bit weights cannot be sharded, and this process was started with {start.engine}.",
            "use load_in_4bit=True, or start the script with `loadmaster launch`, which shards nothing.",
        )
    quantization = copy.deepcopy(quantization)
    quantization.bnb_4bit_quant_storage = dtype  # A block's weights are sharded as one tensor of one dtype.
    return quantization


def _as_dtype(value: Any) -> torch.dtype:
    dtype = getattr(torch, value.removeprefix("torch."), None) if isinstance(value, str) else value
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise InputError(f"dtype cannot be {excerpt(value)}.", "give torch.bfloat16, torch.float16 or torch.float32.")
    return dtype


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
