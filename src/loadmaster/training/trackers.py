"""TensorBoard and Weights & Biases. They run in the driver, and only when asked for."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict

from loadmaster.config.errors import InputError, first_line, require_package
from loadmaster.training.events import Evaluation, Event, Finished, Prepared, Step

LogMetrics = Callable[[int, dict[str, float]], None]


@contextmanager
def _tensorboard(prepared: Prepared) -> Iterator[LogMetrics]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(prepared.folder / "tensorboard")) as writer:

        def log(step: int, metrics: dict[str, float]) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)

        yield log


@contextmanager
def _wandb(prepared: Prepared) -> Iterator[LogMetrics]:
    import wandb

    settings = {"model": prepared.model, **asdict(prepared.job), "plan": prepared.plan.to_dict()}
    try:
        project = os.environ.get("WANDB_PROJECT", "loadmaster")
        run = wandb.init(project=project, dir=str(prepared.folder), config=settings)
    except wandb.Error as error:
        raise InputError(
            f"Weights & Biases did not start: {first_line(error)}",
            "run `wandb login`, or set WANDB_MODE=offline.",
        ) from None
    with run:
        yield lambda step, metrics: run.log(metrics, step=step)


_TRACKERS: dict[str, Callable[[Prepared], AbstractContextManager[LogMetrics]]] = {
    "tensorboard": _tensorboard,
    "wandb": _wandb,
}


class Trackers(ExitStack):
    def __init__(self, names: tuple[str, ...]) -> None:
        super().__init__()
        self._names = [name for name in _TRACKERS if name in names]
        self._logs: list[LogMetrics] = []
        for name in self._names:
            require_package(name, f"--report-to {name}")

    def __call__(self, event: Event) -> None:
        match event:
            case Prepared():
                self._logs = [self.enter_context(_TRACKERS[name](event)) for name in self._names]
            case Step():
                metrics = {name: value for name, value in asdict(event).items() if name != "step"}
                self._log(event.step, metrics | {"tokens_per_second": event.tokens / event.seconds})
            case Evaluation():
                self._log(event.step, event.metrics())
            case Finished():
                self.close()

    def _log(self, step: int, metrics: dict[str, float]) -> None:
        for log in self._logs:
            log(step, metrics)
