"""Our chunked loss inside a model's own `forward`, so that a stock script trains without the full logits.

The model runs with its head withheld. Its call of `cross_entropy` shows the targets and the reduction, and gets
an unknown in answer; the loss that the model returns shows what it does with that, such as dividing by Trainer's
token count or adding a router's term. So shifts, masks and scales are the model's own, for any architecture.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from loadmaster.config.errors import Log, first_line
from loadmaster.config.fallback import ShortcutError, raise_unless_refusal
from loadmaster.kernels.cross_entropy import DeferredLogits, chunk_rows, run_without_logits, summed_cross_entropy
from loadmaster.parallel.device_map.compat import enter_mode
from loadmaster.parallel.device_map.extension import base_of, extend


class Later:
    """A lazy stand-in for a tensor in the output. It is no tensor itself, or DDP would copy it."""

    def __init__(self, make: Callable[[], Tensor], dtype: torch.dtype) -> None:
        self.get, self.dtype = functools.cache(make), dtype

    def float(self) -> "Later":
        """Convert lazily, since accelerate calls this on every output."""
        return Later(lambda: self.get().float(), torch.float32)

    # Whoever walks the output's items() meets this object, and can use it as the tensor.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.get(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.get()[index]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda each: each.get(), (args, kwargs or {}))
        return func(*args, **kwargs)


def with_later_logits(outputs: Any, logits: Later) -> Any:
    kind: Any = type(outputs)
    return _lazy_output_class(kind)(**dict(outputs.items()) | {"logits": logits})


def raw_logits(outputs: Any) -> Any:
    """Return the output's logits without computing lazy ones."""
    return dict.get(outputs, "logits") if isinstance(outputs, dict) else None


@functools.cache
def _lazy_output_class(kind: Any) -> Any:
    if getattr(kind, "makes_logits_later", False):
        return kind

    def made(value: Any) -> Any:
        return value.get() if isinstance(value, Later) else value

    def item(outputs: Any, key: Any) -> Any:
        if isinstance(key, str):
            return made(dict.__getitem__(outputs, key))
        chosen = tuple(dict.values(outputs))[key]
        return tuple(map(made, chosen)) if isinstance(key, slice) else made(chosen)

    def read(outputs: Any) -> Any:
        logits = vars(outputs).get("logits")
        return made(logits) if "is_built" in vars(outputs) else logits

    def build(outputs: Any, *args: Any, **fields: Any) -> None:
        kind.__init__(outputs, *args, **fields)  # It reads its own fields.
        vars(outputs)["is_built"] = True

    members = {
        "makes_logits_later": True,
        "logits": property(read, lambda outputs, value: vars(outputs).update(logits=value)),
        "__init__": build,
        "__copy__": lambda outputs: type(outputs)(**dict(outputs.items())),
        "__getitem__": item,
        "get": lambda outputs, key, default=None: item(outputs, key) if key in outputs else default,
        "items": dict.items,  # An ordered dict's own views would go through __getitem__.
        "values": dict.values,
    }
    return type(kind.__name__, (kind,), members)


def use_chunked_loss(model: Any, log: Log) -> None:
    """`log` hears if the model turns out to need its full logits, which it then builds as before."""
    base = base_of(model)
    vars(base)["loadmaster_chunks"] = log
    extend(base, _chunking, innermost=True)


def _chunking(parent: Any) -> dict[str, Any]:
    @functools.wraps(parent.forward)
    def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        log = vars(model).get("loadmaster_chunks")
        trains = model.training and torch.is_grad_enabled() and kwargs.get("labels") is not None
        # A second try would write a given cache twice.
        if not (log and trains) or kwargs.get("return_dict") is False or kwargs.get("past_key_values") is not None:
            return parent.forward(model, *args, **kwargs)
        try:
            return _Pass(model, functools.partial(parent.forward, model, *args)).run(kwargs)
        except Exception as error:  # A model that cannot take the shortcut may fail in any way.
            raise_unless_refusal(error)
            reason = first_line(error)
        outputs = parent.forward(model, *args, **kwargs)  # If the fault is the batch's, this raises it.
        vars(model)["loadmaster_chunks"] = None
        log(f"{type(model).__name__} needs its full logits, so the chunked loss is off: {reason}")
        return outputs

    return {"forward": forward}


class _Question(TorchFunctionMode):
    """Takes the place of the model's one call of `cross_entropy`."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Tensor, dict[str, Any], Tensor]] = []  # Targets, options, and the unknown.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not nn.functional.cross_entropy:
            return func(*args, **kwargs)
        logits, targets = args
        if kwargs["label_smoothing"] or kwargs["weight"] is not None or kwargs["reduction"] == "none":
            raise ShortcutError("its cross-entropy is smoothed, weighted or not reduced")
        self.calls.append((targets, kwargs, torch.zeros((), device=logits.device, requires_grad=True)))
        return self.calls[-1][2].clone()


class _Pass:
    """One forward pass. To `run_without_logits` it is the model."""

    def __init__(self, model: Any, forward: Callable[..., Any]) -> None:
        self.get_output_embeddings, self._forward = model.get_output_embeddings, forward
        self._question = _Question()
        self._rows: tuple[int, ...] = ()  # [examples, positions] of the head's input.

    def __call__(self, **inputs: Any) -> Any:
        head = self.get_output_embeddings()
        with contextlib.ExitStack() as stack:

            def note(_: nn.Module, arguments: Any) -> None:
                self._rows = tuple(arguments[0].shape[:-1])

            # The mode would slow the blocks down, so it starts after the head.
            stack.enter_context(head.register_forward_pre_hook(note, prepend=True))
            stack.enter_context(head.register_forward_hook(lambda *_: stack.enter_context(enter_mode(self._question))))
            self._outputs = self._forward(**inputs)
        return self._outputs

    def run(self, inputs: dict[str, Any]) -> Any:
        deferred = run_without_logits(self, inputs)
        if len(self._question.calls) != 1 or len(self._rows) != 2:
            raise ShortcutError("its loss is not one cross-entropy of its output head")
        targets, options, unknown = self._question.calls[0]
        device = unknown.device  # The head's. A head that peft has wrapped is given its input on any GPU.
        deferred = replace(deferred, hidden=deferred.hidden.to(device))
        targets = self._by_position(targets.to(device), options["ignore_index"])
        positions = (targets != options["ignore_index"]).nonzero().squeeze(1)
        # The gradient that will arrive is not known yet. With a weight of one, fp16 cannot overflow before it does.
        rows, weight = chunk_rows(deferred.vocabulary, "cuda"), torch.ones((), device=device)
        loss = summed_cross_entropy(deferred, positions, targets[positions], rows, weight)
        if options["reduction"] == "mean":
            loss = loss / len(positions)
        outputs = self._outputs
        (scale,) = torch.autograd.grad(outputs.loss, unknown, retain_graph=True)
        outputs.loss = outputs.loss + (scale.to(device) * loss).to(outputs.loss.device)
        return with_later_logits(outputs, _later(deferred, self._rows, outputs.logits.dtype))

    def _by_position(self, targets: Tensor, ignored: int) -> Tensor:
        """One for each position of the head's input. Some models drop the last, which predicts nothing."""
        examples, positions = self._rows
        if targets.is_floating_point() or targets.numel() not in {examples * positions, examples * (positions - 1)}:
            raise ShortcutError("its labels do not line up with its positions")
        targets = targets.reshape(examples, -1)
        return nn.functional.pad(targets, (0, positions - targets.shape[1]), value=ignored).flatten()


def _later(deferred: DeferredLogits, rows: tuple[int, ...], dtype: torch.dtype) -> Later:
    kind = deferred.hidden.device.type
    autocast = {"enabled": torch.is_autocast_enabled(kind), "dtype": torch.get_autocast_dtype(kind)}

    def make() -> Tensor:
        with torch.enable_grad(), torch.autocast(kind, **autocast):  # type: ignore[arg-type]
            return deferred.logits(deferred.hidden).unflatten(0, rows)

    return Later(make, dtype)
