"""The one supervisor of child processes: our own workers, and torchrun's agent for a user's script."""

import contextlib
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from subprocess import Popen, TimeoutExpired
from typing import Any

from loadmaster.config.devices import Device
from loadmaster.config.errors import RunError
from loadmaster.launch.environment import worker_environment
from loadmaster.launch.failures import StoppedError, first_cause
from loadmaster.launch.lifetime import PARENT_PID

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 5
STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Supervisor(contextlib.ExitStack):
    """The owner of child processes, and of this one's signals. On exit it ends them, and restores the handlers."""

    def __init__(
        self, signals: Iterable[signal.Signals], on_signal: Callable[[signal.Signals], None], ending: signal.Signals
    ) -> None:
        """Take over the `signals`. On exit the processes get `ending`, and a few seconds later they are killed."""
        super().__init__()
        self.processes: list[Popen[bytes]] = []
        for number in signals if threading.current_thread() is threading.main_thread() else ():
            before = signal.getsignal(number)
            if number != signal.SIGHUP or before != signal.SIG_IGN:  # Under nohup, a hang-up stays ignored.
                signal.signal(number, lambda number, _: on_signal(signal.Signals(number)))
                self.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
        self.callback(self._end, ending)

    def start(self, arguments: Sequence[str], variables: Mapping[str, str], **options: Any) -> Popen[bytes]:
        """Start Python with these arguments. In a session of its own, it hears a terminal's Ctrl-C only from here."""
        environment = {**os.environ, **variables, PARENT_PID: str(os.getpid())}
        process = Popen([sys.executable, *arguments], env=environment, start_new_session=True, **options)
        self.processes.append(process)
        return process

    def _end(self, ending: signal.Signals) -> None:
        for number in (ending, signal.SIGKILL):
            running, until = [each for each in self.processes if each.poll() is None], time.monotonic() + _GRACE_SECONDS
            for process in running:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, number)
            for process in running:
                with contextlib.suppress(TimeoutExpired):
                    process.wait(max(0, until - time.monotonic()))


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
    ranks, received = ranks or range(len(devices)), list[signal.Signals]()
    # Those that can be asked to stop hear SIGTERM as that request.
    with Supervisor(STOPPING, received.append, signal.SIGKILL if on_stop else signal.SIGTERM) as supervisor:
        for rank in ranks:
            log = supervisor.enter_context((folder / f"rank-{rank}.log").open("wb")) if logs else None
            variables = worker_environment(rank, devices, len(ranks)) | dict(environment or {})
            supervisor.start(["-u", "-m", module, str(folder)], variables, stdout=log, stderr=log)
        failed = _wait(dict(zip(ranks, supervisor.processes, strict=True)), poll, received, on_stop)
    poll()
    if failed and not (received and all(status == -signal.SIGTERM for status in failed.values())):
        if logs:
            with contextlib.suppress(OSError):  # A full disk must not hide the cause.
                logs.mkdir(exist_ok=True)
                for name in (f"rank-{rank}.log" for rank in ranks):
                    shutil.move(folder / name, logs / name)
        cause = first_cause(folder, failed, devices, logs or folder)
        raise RunError(cause.problem, cause.fix) if received else cause  # After a signal, no failure is tried again.
    if received and received[0] == signal.SIGINT:
        raise KeyboardInterrupt
    if received:
        raise StoppedError(f"training was stopped by {received[0].name}.", "run the same command again.")


def _wait(
    processes: Mapping[int, Any],
    poll: Callable[[], None],
    received: list[signal.Signals],
    on_stop: Callable[[], None] | None,
) -> dict[int, int]:
    """Wait for the workers, and return the statuses of those that failed first."""
    asked = False
    while len(received) <= (1 if on_stop else 0):
        statuses = {rank: process.poll() for rank, process in processes.items()}
        if (failed := {rank: status for rank, status in statuses.items() if status}) or None not in statuses.values():
            return failed
        if received and on_stop and not asked:
            asked = True
            on_stop()
            for process in processes.values():
                process.terminate()
        poll()
        time.sleep(_POLL_SECONDS)
    return {}
