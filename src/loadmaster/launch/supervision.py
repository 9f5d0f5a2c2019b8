"""Running torchrun's agent for a user's script: its signals, its status, its log, and whatever it leaves behind."""

import contextlib
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator

from loadmaster.diagnose.explaining import Explanation, LogReader
from loadmaster.launch.descendants import adopt_orphans, end_descendants
from loadmaster.launch.scripts import Start

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (*STOPPING, signal.SIGUSR1, signal.SIGUSR2)
_POLL_SECONDS = 0.1


def supervise(start: Start) -> tuple[int, Explanation | None]:
    """The script's exit status, and an explanation if it failed by itself. This ends every child of this process."""
    adopt_orphans()
    listener = start.listener.fileno() if start.listener else -1
    # The agent holds the claims too, since it outlives a parent that is killed outright.
    kept = [each.fileno() for each in (start.listener, *start.claims) if each]
    command = [
        sys.executable,
        "-P",
        "-m",
        "loadmaster.launch.agent",
        str(os.getpid()),
        str(listener),
        *start.arguments,
    ]
    reader = LogReader()
    # In a session of its own, it hears a terminal's Ctrl-C once, from here.
    agent = subprocess.Popen(
        command, env=os.environ | start.variables, stderr=subprocess.PIPE, pass_fds=kept, start_new_session=True
    )
    with agent, _passing_signals(agent) as received:
        assert agent.stderr is not None
        log = agent.stderr.fileno()
        try:
            while agent.poll() is None:
                if not _relay(log, reader):
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        agent.wait(_POLL_SECONDS)
        finally:
            end_descendants()
        while _relay(log, reader):
            pass
    status = agent.returncode if agent.returncode >= 0 else 128 - agent.returncode
    stopped = any(number in STOPPING for number in received)
    return status, reader.finish() if status and not stopped else None


def _relay(log: int, reader: LogReader) -> bool:
    """Whether there was anything to pass on."""
    data = os.read(log, 2**16) if select.select([log], [], [], _POLL_SECONDS)[0] else b""
    reader.feed(data)
    with contextlib.suppress(OSError):  # A closed terminal must not end the run.
        sys.stderr.buffer.write(data)
        sys.stderr.buffer.flush()
    return bool(data)


@contextlib.contextmanager
def _passing_signals(agent: "subprocess.Popen[bytes]") -> Iterator[list[int]]:
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        impatient = number == signal.SIGINT and number in received
        received.append(number)
        agent.send_signal(signal.SIGKILL if impatient else number)

    # Under nohup, a hang-up stays ignored.
    heard = [each for each in _PASSED_ON if each != signal.SIGHUP or signal.getsignal(each) is not signal.SIG_IGN]
    before = {number: signal.signal(number, pass_on) for number in heard}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
