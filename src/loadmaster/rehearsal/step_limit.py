"""Cutting a run short: a few optimizer steps, a few batches of evaluation, and then its saving."""

from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from loadmaster.rehearsal.cuda.gpus import Gpu, VirtualGpus
from loadmaster.rehearsal.patching import Patches, overridden

EVALUATED_BATCHES = 4  # Loaders read a batch ahead, and growth shows from the second on.
GENERATED_TOKENS = 8
_MAX_FILLED = 2**26  # Elements. Full logits are left as they are.
_MAX_ACCUMULATED = 2  # Later micro-batches hold what the second does.
# Beyond the limit, before a loop that goes on is ended. An epoch that is cut short takes a step or two.
_MAX_STEPS_WITHOUT_A_LOADER = 10
_MAX_STEPS_OVER_EPOCHS = 200


class StepLimitError(BaseException):
    """The end of a script whose loop would not stop."""


class StepLimit:
    def __init__(self, gpus: VirtualGpus, limit: int | None) -> None:
        self._gpus, self._limit = gpus, limit
        self._steps: dict[int, int] = {}  # By optimizer.
        self._latest = 0  # The steps of the optimizer that stepped last.
        self._cut_a_loader = False
        self._backward_passes = 0
        self._trainer_is_stepping = False
        self.cut_short = False

    @property
    def steps(self) -> int:
        return max(self._steps.values(), default=0)

    def apply(self, patches: Patches) -> None:
        patches.enter_context(register_optimizer_step_post_hook(self._count_step))
        if self._limit is None:
            return
        patches.wrap(torch.autograd, "_engine_run_backward", self._count_backward)
        patches.wrap(DataLoader, "__iter__", self._few_batches)
        patches.wrap(transformers.Trainer, "train", self._train)
        patches.wrap(transformers.Trainer, "evaluation_loop", self._evaluate)
        if self._gpus.shape_only:
            patches.wrap(transformers.GenerationMixin, "generate", self._generate)
            patches.wrap(transformers.TrainingArguments, "__post_init__", _accumulate_a_little)

    def _count_step(self, optimizer: Any, *_: Any) -> None:
        if self._gpus.suspended:
            return
        self._steps[id(optimizer)] = self._latest = self._steps.get(id(optimizer), 0) + 1
        max_extra = _MAX_STEPS_OVER_EPOCHS if self._cut_a_loader else _MAX_STEPS_WITHOUT_A_LOADER
        if self._limit and not self._trainer_is_stepping and self.steps >= self._limit + max_extra:
            self.cut_short = True
            raise StepLimitError

    def _count_backward(self, real: Any, *args: Any, **options: Any) -> Any:
        self._backward_passes += 1
        return real(*args, **options)

    def _train(self, real: Any, trainer: Any, *args: Any, **options: Any) -> Any:
        trainer.add_callback(_Stop(self, self._limit or 0))
        self._trainer_is_stepping = True
        try:
            return real(trainer, *args, **options)
        finally:
            self._trainer_is_stepping = False
            trainer.remove_callback(_Stop)

    def _evaluate(self, real: Any, trainer: Any, dataloader: Any, *args: Any, **options: Any) -> Any:
        """Evaluate a few batches, and repeat their predictions for the rest: scripts line them up with their data."""
        count, score = len(dataloader.dataset) if isinstance(dataloader.dataset, Sized) else 0, trainer.compute_metrics

        def score_all(found: Any, **rest: Any) -> Any:
            filled = (_filled(each, count) for each in (found.predictions, found.label_ids, found.inputs))
            return score(transformers.EvalPrediction(*filled, losses=found.losses), **rest)

        scoring = overridden(trainer, "compute_metrics", score and score_all)
        with overridden(self, "_trainer_is_stepping", False), scoring:
            output = real(trainer, dataloader, *args, **options)
        return output._replace(
            predictions=_filled(output.predictions, count), label_ids=_filled(output.label_ids, count)
        )

    def _generate(self, real: Any, model: Any, *args: Any, **options: Any) -> Any:
        """Generate only a few tokens, which show how the cache grows."""
        levels: list[list[int]] = []
        settings = {**vars(options.get("generation_config") or model.generation_config), **options}

        def enough(input_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            levels.append([gpu.live_bytes for gpu in self._gpus.gpus])
            if len(levels) == GENERATED_TOKENS:
                longest = settings.get("max_length") or 0
                left = (settings.get("max_new_tokens") or longest - input_ids.shape[-1] + len(levels)) - len(levels)
                for gpu, total in self._extrapolated(levels, left):
                    gpu.generated_bytes = max(total, gpu.generated_bytes)
            return input_ids.new_full(input_ids.shape[:1], len(levels) >= GENERATED_TOKENS, dtype=torch.bool)

        criteria = transformers.StoppingCriteriaList([*(options.get("stopping_criteria") or ()), enough])
        return real(model, *args, **options | {"stopping_criteria": criteria})

    def _few_batches(self, real: Any, loader: DataLoader[Any]) -> Iterator[Any]:
        return real(loader) if self._trainer_is_stepping else self._limited(real(loader), loader)

    def _limited(self, batches: Iterator[Any], loader: DataLoader[Any]) -> Iterator[Any]:
        """Cut a loader short. It trains if a backward pass follows its batches; with only a forward, it evaluates."""
        passes, steps, levels = self._backward_passes, sum(self._steps.values()), []
        for count, batch in enumerate(batches):
            levels.append([gpu.live_bytes for gpu in self._gpus.gpus])
            trains = self._backward_passes > passes
            evaluates = not trains and self._gpus.phase in {"forward", "evaluation"}
            stepped = sum(self._steps.values()) > steps and self._latest >= (self._limit or 0)
            self._cut_a_loader |= trains and stepped
            if (trains and stepped) or (evaluates and count >= EVALUATED_BATCHES):
                self.cut_short = True
                if evaluates:
                    self._project(levels, loader)
                return
            yield batch

    def _project(self, levels: list[list[int]], loader: DataLoader[Any]) -> None:
        try:
            left = len(loader) - len(levels) + 1
        except TypeError:  # A stream has no length.
            return
        # Trainer, whose evaluation is a fixed phase, joins them with `cat` and so holds them twice.
        left += left + len(levels) if self._gpus.phase_is_fixed else 0
        for gpu, total in self._extrapolated(levels, left):
            gpu.projected_bytes = max(total, gpu.projected_bytes)

    def _extrapolated(self, levels: list[list[int]], left: int) -> Iterator[tuple[Gpu, int]]:
        for gpu, earlier, last in zip(self._gpus.gpus, levels[-3], levels[-1], strict=True):
            if (growth := (last - earlier) // 2) > 0:
                yield gpu, last + growth * left


class _Stop(transformers.TrainerCallback):
    def __init__(self, step_limit: StepLimit, limit: int) -> None:
        self._step_limit, self._left = step_limit, limit

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._left -= 1
        if self._left == 0 and not control.should_training_stop:
            self._step_limit.cut_short = control.should_training_stop = True
            control.should_evaluate |= args.eval_strategy == "steps"  # By epoch, both follow the stop anyway.
            control.should_save |= args.save_strategy == "steps"


def _accumulate_a_little(real: Any, arguments: Any) -> None:
    arguments.gradient_accumulation_steps = min(arguments.gradient_accumulation_steps, _MAX_ACCUMULATED)
    real(arguments)


def _filled(rows: Any, count: int) -> Any:
    if isinstance(rows, tuple):
        return tuple(_filled(each, count) for each in rows)
    if not isinstance(rows, np.ndarray) or not 0 < len(rows) < count or rows[0].size * count > _MAX_FILLED:
        return rows
    return np.resize(rows, (count, *rows.shape[1:]))
