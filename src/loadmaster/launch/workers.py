"""The parent's side: a process for each device, through torchrun's process API."""

import contextlib
import logging
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from loadmaster.config.devices import Device
from loadmaster.config.errors import RunError
from loadmaster.launch.environment import worker_environment
from loadmaster.launch.failures import StoppedError, first_cause

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 5
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def run_workers(
    module: str,
    devices: Sequence[Device],
    folder: Path,
    logs: Path | None = None,
    poll: Callable[[], None] = lambda: None,
    environment: Mapping[str, str] | None = None,
    ranks: Sequence[int] | None = None,
    on_stop: Callable[[], None] | None = None,
) -> None:
    """Run `python -m module folder` as each of `ranks`, and call `poll` until all have ended.

    With `logs`, what the workers print is hidden, and kept there if they fail. With `on_stop`, the first signal
    reaches them as SIGTERM and they are waited for; any other ends them.
    """
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std, start_processes

    ranks = range(len(devices)) if ranks is None else ranks
    with _caller_left_as_found() as hear_signals:
        workers: Any = start_processes(
            name="loadmaster",
            entrypoint=sys.executable,
            args=dict.fromkeys(range(len(ranks)), ("-u", "-m", module, str(folder))),
            envs={
                place: worker_environment(rank, devices, len(ranks)) | dict(environment or {})
                for place, rank in enumerate(ranks)
            },
            logs_specs=DefaultLogsSpecs(str(folder / "logs" / str(ranks[0])), Std.ALL if logs else Std.NONE),
        )
        heard = hear_signals()
        processes = {rank: workers.subprocess_handlers[place].proc for place, rank in enumerate(ranks)}
        try:
            failed = _wait(processes, poll, heard, on_stop)
        finally:
            # Those that can be asked to stop hear SIGTERM as that request.
            workers.close(signal.SIGKILL if on_stop else signal.SIGTERM, timeout=_GRACE_SECONDS)
    poll()
    if failed and not (heard and all(status == -signal.SIGTERM for status in failed.values())):
        if logs:
            with contextlib.suppress(OSError):  # A full disk must not hide the cause.
                logs.mkdir(exist_ok=True)
                for place, rank in enumerate(ranks):
                    shutil.move(workers.stderrs[place], logs / f"rank-{rank}.log")
        cause = first_cause(folder, failed, devices, logs or folder)
        raise RunError(*cause.args) if heard else cause  # After a signal, no kind of failure is tried again.
    if heard and heard[0] == signal.SIGINT:
        raise KeyboardInterrupt
    if heard:
        raise StoppedError(f"training was stopped by {heard[0].name}.", "run the same command again.")


def _wait(
    processes: Mapping[int, Any],
    poll: Callable[[], None],
    heard: list[signal.Signals],
    on_stop: Callable[[], None] | None,
) -> dict[int, int]:
    """The statuses of those that failed first."""
    asked = False
    while len(heard) <= (on_stop is not None):
        statuses = {rank: process.poll() for rank, process in processes.items()}
        if (failed := {rank: status for rank, status in statuses.items() if status}) or None not in statuses.values():
            return failed
        if heard and on_stop and not asked:
            asked = True
            on_stop()
            for process in processes.values():
                process.terminate()
        poll()
        time.sleep(_POLL_SECONDS)
    return {}


@contextlib.contextmanager
def _caller_left_as_found() -> Iterator[Callable[[], list[signal.Signals]]]:
    """torchrun takes over signals for good, which would break a notebook, and logs each worker's end.

    Gives a function that takes the signals from it, into the list that it returns.
    """
    main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in _SIGNALS if main}
    logger = logging.getLogger("torch.distributed.elastic")
    level = logger.level
    logger.setLevel(logging.CRITICAL)

    def hear_signals() -> list[signal.Signals]:
        heard: list[signal.Signals] = []
        for number, before in handlers.items():
            ignored = number == signal.SIGHUP and before == signal.SIG_IGN  # Under nohup.
            signal.signal(number, before if ignored else lambda number, _: heard.append(signal.Signals(number)))
        return heard

    try:
        yield hear_signals
    finally:
        logger.setLevel(level)
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
