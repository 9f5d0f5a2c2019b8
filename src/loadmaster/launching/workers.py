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

from loadmaster.errors import RunError
from loadmaster.hardware.devices import Device
from loadmaster.launching.environment import worker_environment
from loadmaster.launching.failures import first_cause

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 5


def run_workers(
    module: str,
    devices: Sequence[Device],
    folder: Path,
    logs: Path | None = None,
    poll: Callable[[], None] = lambda: None,
    environment: Mapping[str, str] | None = None,
) -> None:
    """Run `python -m module folder` on each device, and call `poll` until all have ended.

    With `logs`, what the workers print is hidden, and kept there if they fail.
    """
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std, start_processes
    from torch.distributed.elastic.multiprocessing.api import SignalException

    ranks = range(len(devices))
    with _caller_left_as_found():
        workers = start_processes(
            name="loadmaster",
            entrypoint=sys.executable,
            args=dict.fromkeys(ranks, ("-u", "-m", module, str(folder))),
            envs={rank: worker_environment(rank, devices) | dict(environment or {}) for rank in ranks},
            logs_specs=DefaultLogsSpecs(log_dir=str(folder / "logs"), redirects=Std.ALL if logs else Std.NONE),
        )
        try:
            while (result := workers.wait(timeout=0)) is None:
                poll()
                time.sleep(_POLL_SECONDS)
        except SignalException as stop:
            if stop.sigval == signal.SIGINT:
                raise KeyboardInterrupt from None
            raise RunError(f"training was stopped by {stop.sigval.name}.", "run the command again.") from None
        finally:
            workers.close(timeout=_GRACE_SECONDS)
    poll()
    if result.is_failed():
        if logs:
            with contextlib.suppress(OSError):  # A full disk must not hide the cause.
                logs.mkdir(exist_ok=True)
                for rank in ranks:
                    shutil.move(result.stderrs[rank], logs / f"rank-{rank}.log")
        statuses = {rank: failure.exitcode for rank, failure in result.failures.items()}
        raise first_cause(folder, statuses, devices, logs or folder)


@contextlib.contextmanager
def _caller_left_as_found() -> Iterator[None]:
    """torchrun takes over signals for good, which would break a notebook, and logs each worker's end."""
    main = threading.current_thread() is threading.main_thread()
    taken = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT) if main else ()
    handlers = {number: signal.getsignal(number) for number in taken}
    logger = logging.getLogger("torch.distributed.elastic")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
