"""What a call of `load` says about the model and the script, and what it leaves open."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from loadmaster.config.devices import AMPERE, Device
from loadmaster.config.errors import InputError, excerpt, require_package
from loadmaster.config.job import Job
from loadmaster.config.options import SWITCH, convert
from loadmaster.config.precision import PRECISIONS
from loadmaster.config.pretrained.hub import locate
from loadmaster.config.pretrained.source import ModelSource, open_source
from loadmaster.integration.arguments import FORWARDED_ARGUMENTS, HUB_ARGUMENTS, check_model_arguments
from loadmaster.integration.launcher import Launcher
from loadmaster.models.compat import overflows_in_fp16
from loadmaster.models.lora import resolve_lora
from loadmaster.models.quantization import nf4_config, stored_bits
from loadmaster.planner.defaults import native_precision
from loadmaster.planner.profile.config import Script

_BNB_FORMAT = ("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant")


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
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

    @property
    def hub_kernels(self) -> bool:
        """Whether from_pretrained may swap layers for kernels from the hub, as it does by default on CUDA."""
        allowed = os.environ.get("USE_HUB_KERNELS", "YES").upper() in {"1", "ON", "YES", "TRUE"}
        return allowed and self.options.get("use_kernels") is not False

    def scenarios(self) -> list[tuple[Job, Script]]:
        """List the ways in which such a script may go on, the likeliest first."""
        autocast = _name(self.autocast) if self.autocast else None
        if self.job.precision != "auto":
            autocasts = [autocast]
        else:
            autocasts = [None, autocast] if self.dtype == torch.float32 and not self.bits else [autocast, None]
        weights = "float32" if self.upcast and not self.bits else _name(self.dtype)  # peft upcasts all of them.
        scripts = [Script(weights, each, bool(self.upcast), self.chunked_loss) for each in dict.fromkeys(autocasts)]
        if self.bits and self.upcast is None:
            scripts.insert(1, scripts[0]._replace(upcast=True))
        scenarios = [(self.job, script) for script in scripts]
        if not self.states_method and not self.bits:
            scenarios.append((replace(self.job, method="full"), scripts[0]))
        return scenarios


def read_load_options(
    model: str,
    job: Job | None,
    chunked_loss: bool,
    options: dict[str, Any],
    launcher: Launcher,
    devices: Sequence[Device],
) -> LoadOptions:
    options, job = dict(options), job or Job()
    upcast = options.pop("upcast", None)
    if options.get("trust_remote_code") is None:
        options["trust_remote_code"] = job.trust_remote_code
    if job.revision and options.setdefault("revision", job.revision) != job.revision:
        raise InputError(
            f"revision is {options['revision']!r}, but the job's is {job.revision!r}.", "give one of them."
        )
    dtypes = [each for each in (options.pop("dtype", None), options.pop("torch_dtype", None)) if each is not None]
    if len(named := {_as_dtype(each) for each in dtypes if each != "auto"}) > 1:
        raise InputError(f"dtype is {dtypes[0]}, but torch_dtype is {dtypes[1]}.", "give only dtype.")
    source = _source(model, options)
    stored = getattr(source.config, "quantization_config", None)
    overflows = overflows_in_fp16(source.auto_class(media=True), source.config)
    precision = PRECISIONS[native_precision(job.precision, devices, overflows)]
    given = options.pop("quantization_config", None)
    if job.method == "full" and (given or stored):
        raise InputError("the job's method is full, but quantized weights cannot be trained.", "use method='qlora'.")
    ours = job.method == "qlora" and not (given or stored)
    if named:
        dtype = named.pop()
    elif job.precision != "auto" or ours:
        dtype = precision.loaded(job.method)
    else:
        dtype = _checkpoints_own(source.config, job, precision.compute, devices)
    options["dtype"] = dtype
    config = copy.deepcopy(source.config)
    if stored and not isinstance(stored, dict):
        config.quantization_config = stored.to_dict()
    if given or ours:
        given = _for_launcher(
            given or nf4_config(precision.compute if dtype == torch.float32 else dtype), dtype, launcher
        )
        options["quantization_config"] = given
        if stored:
            _check_same_format(given.to_dict(), config.quantization_config, source.name)
        config.quantization_config = config.quantization_config if stored else given.to_dict()
    source = replace(source, config=config)
    half = precision.compute if precision.mixed else None
    return LoadOptions(
        source=source,
        job=resolve_lora(job.with_defaults(), source),
        states_method=job.states_method,
        dtype=dtype,
        autocast=dtype if half and dtype != torch.float32 and job.precision == "auto" else half,
        upcast=None if upcast is None else convert("upcast", upcast, SWITCH),
        chunked_loss=convert("chunked_loss", chunked_loss or False, SWITCH),
        options=options,
    )


def _source(model: str, options: dict[str, Any]) -> ModelSource:
    """Open the model with the config that from_pretrained will use, given these options."""
    trusted, config = bool(options["trust_remote_code"]), options.get("config")
    where = {name: options[name] for name in HUB_ARGUMENTS & options.keys()}
    rest = {name: value for name, value in options.items() if name not in FORWARDED_ARGUMENTS}
    if not isinstance(config, transformers.PreTrainedConfig):
        # It explains a config that is missing or broken, but looks only in the usual place.
        found = None if config or where else open_source(model, trusted).config
        if found is None or rest:
            found, unused = transformers.AutoConfig.from_pretrained(
                config or locate(model), trust_remote_code=trusted, return_unused_kwargs=True, **where, **rest
            )
            rest = {name: value for name, value in rest.items() if name in unused}
        config = found
    source = ModelSource(locate(model), config, trusted)
    check_model_arguments(source, rest)
    return source


def _check_same_format(given: dict[str, Any], stored: dict[str, Any], name: str) -> None:
    """Refuse bitsandbytes settings that from_pretrained would drop for the checkpoint's own."""
    for key in ("quant_method", *_BNB_FORMAT) if given.get("quant_method") == "bitsandbytes" else ():
        if key in stored and given[key] != stored[key]:
            asked, found = (getattr(each[key], "value", each[key]) for each in (given, stored))
            raise InputError(
                f"quantization_config has {key}={asked!r}, but {name} is quantized already, with {found!r}.",
                "leave quantization_config out, or give the unquantized model.",
            )


def _checkpoints_own(config: Any, job: Job, native: torch.dtype, devices: Sequence[Device]) -> torch.dtype:
    """Choose the dtype as from_pretrained would, unless that cannot train here."""
    stored = _as_dtype(config.dtype or torch.float32)
    emulated = stored == torch.bfloat16 and any(each.capability and each.capability < AMPERE for each in devices)
    if job.method == "full" and (emulated or stored == torch.float16):  # A gradient scaler refuses fp16 weights.
        return torch.float32
    return native if emulated else stored


def _for_launcher(quantization: Any, dtype: torch.dtype, launcher: Launcher) -> Any:
    if isinstance(quantization, dict):
        quantization = transformers.quantizers.AutoQuantizationConfig.from_dict(quantization)
    if not isinstance(quantization, transformers.BitsAndBytesConfig):
        return quantization
    require_package("bitsandbytes", "a quantized model")
    if not launcher.shards_weights:
        return quantization
    if quantization.load_in_8bit:
        raise InputError(
            f"8-bit weights cannot be sharded, and this process was started with {launcher.engine}.",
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
