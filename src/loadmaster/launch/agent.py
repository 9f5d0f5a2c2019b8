"""torchrun, for `loadmaster launch`: on loopback, with the script's own exit status, and ending with its parent.

Its arguments are the descriptor of a bound socket or -1, and then torchrun's.
"""

import contextlib
import signal
import socket
import sys

import psutil

from loadmaster.launch.lifetime import adopt_orphans, end_descendants, end_with_parent


def _to_the_workers(number: int, _: object) -> None:
    """Forward a signal with which schedulers ask for a checkpoint. The run goes on."""
    for worker in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            worker.send_signal(number)


def _run(descriptor: int, arguments: list[str]) -> int:
    from torch.distributed import TCPStore, run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    if descriptor >= 0:
        # torchrun's own store would listen on every address. It shares a server that is already on its port.
        listener = socket.socket(fileno=descriptor)
        host, port = listener.getsockname()
        _server = TCPStore(
            host, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
        )
    try:
        run.run(run.parse_args(arguments))
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as error:
        # The others were stopped by torchrun, or lost their peer and ended with 1.
        statuses = [each.exitcode for each in sorted(error.failures.values(), key=lambda each: each.timestamp)]
        status = min(statuses, key=lambda each: (each == -signal.SIGTERM, each == 1))
        return status if status > 0 else 128 - status
    return 0


def main() -> None:
    descriptor, *arguments = sys.argv[1:]
    adopt_orphans()
    end_with_parent(end_descendants)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Until torchrun takes it over.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, _to_the_workers)
    try:
        status = _run(int(descriptor), arguments)
    finally:
        end_descendants()
    sys.exit(status)


if __name__ == "__main__":
    main()
