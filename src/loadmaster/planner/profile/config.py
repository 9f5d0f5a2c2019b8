"""What a profile is a profile of: everything that changes a trace, and nothing else about the machine."""

import functools
import hashlib
import json
import os
from dataclasses import asdict, dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, NamedTuple

import torch

from loadmaster.config.fallback import raise_unless_refusal
from loadmaster.config.job import Job
from loadmaster.config.precision import PRECISIONS, Precision
from loadmaster.config.pretrained.hub import fetch
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.kernels.checks import Checks
from loadmaster.kernels.registry import OPTIMIZATIONS
from loadmaster.models.builder import ModelSpec
from loadmaster.models.skeleton import isolated
from loadmaster.models.vocabulary import TokenRows, token_rows
from loadmaster.tasks import model_spec
from loadmaster.tasks.probe import check_packing_and_loss

_TRACED_FIELDS = (
    "task",
    "method",
    "optimizer",
    "lora_rank",
    "lora_dropout",
    "lora_targets",
    "max_grad_norm",
    "weight_decay",
)
# Where one of the optional ones is installed, transformers runs other code in some blocks.
_LIBRARIES = ("torch", "transformers", "peft", "kernels", "mamba-ssm", "causal-conv1d", "flash-linear-attention")


class Sample(NamedTuple):
    """A stored example whose images or clips are traced."""

    split: tuple[Any, ...]  # The fields of its StoredSplit.
    number: int
    digest: str  # Of the split, since a trace is cached under this tuple.


class Lengths(NamedTuple):
    """The lengths of one example. A causal model's labels are as long as its inputs."""

    inputs: int
    labels: int
    labelled: int
    sample: Sample | None = None


class Script(NamedTuple):
    """What a user's own script does to its model. Dtypes go by torch's names."""

    weights: str
    autocast: str | None
    upcast: bool  # It calls prepare_model_for_kbit_training.
    chunked_loss: bool

    @property
    def precision(self) -> Precision:
        return Precision(torch.float32, getattr(torch, self.autocast or "float32"))


@dataclass(frozen=True, kw_only=True)
class TraceConfig:
    source: ModelSource
    job: Job
    precision: str
    capability: float | None  # Which attention kernels there are; None on the CPU.
    stock: bool
    attention: str | None
    media: bool  # Each example has an image or a clip, if the model takes one.
    text_is_given: bool  # Lengths are of the text, and an image adds to them.
    script: Script | None = None  # For a stock loop. None is the script that `plan --emit` describes.
    processed: bool = False  # The data went through the processor, so no image or clip is guessed.
    optimizations: tuple[str, ...] = OPTIMIZATIONS  # Those that may be used, outside a stock loop.

    @property
    def device_kind(self) -> str:
        return "cpu" if self.capability is None else "cuda"

    @functools.cached_property
    def token_rows(self) -> TokenRows:
        return token_rows(self.source, self.job, guess=True)

    def spec(self, precision: Precision) -> ModelSpec:
        return model_spec(self.source, self.job, precision, self.media)

    @functools.cached_property
    def refused(self) -> set[str] | None:
        """Those of packing and the chunked loss that are not exact on a tiny copy. None if none can be tried."""
        if not self.source.takes_text_alone:
            return None
        checks, precision = Checks(torch.device("cpu")), PRECISIONS["fp32"]
        try:
            with isolated():
                check_packing_and_loss(self.spec(precision).tiny(checks.device), self.optimizations, precision, checks)
        except Exception as error:  # A tiny copy may fail in any way. The workers still try the real model.
            raise_unless_refusal(error)
            return None
        return set(checks.failures)

    def fingerprint(self) -> str | None:
        """Hash all that changes a trace. Return None for remote code, which may have changed."""
        if self.source.trust_remote_code:
            return None
        job, package = asdict(self.job), Path(__file__).parents[2]
        adapter = self.job.adapter and fetch(self.job.adapter, "adapter_config.json")
        facts = [
            self.source.config.to_json_string(use_diff=False),
            [job[name] for name in _TRACED_FIELDS],
            [self.token_rows.size, self.token_rows.trained, self.job.precision == "fp32"],
            adapter and adapter.read_text(encoding="utf-8"),
            [self.precision, self.capability, self.stock, self.attention, self.media, self.text_is_given],
            [self.script, self.processed, self.optimizations],
            self.capability is None and [torch.cpu.get_capabilities().get("cpu_name"), torch.get_num_threads()],
            os.environ.get("USE_HUB_KERNELS"),
            [[each.version for each in distributions(name=name)] for name in _LIBRARIES],
            sorted((str(path.relative_to(package)), path.stat().st_mtime_ns) for path in package.rglob("*.py")),
        ]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()
