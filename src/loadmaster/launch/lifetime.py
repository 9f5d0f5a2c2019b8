"""The worker's side: it ends with its parent, and reports why it failed."""

import contextlib
import multiprocessing
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from loadmaster.config.errors import LoadmasterError
from loadmaster.launch.environment import PARENT_PID
from loadmaster.launch.failures import write_report

_WATCH_SECONDS = 0.25


def serve(work: Callable[[Path, int], None]) -> NoReturn:
    """Call `work` with the folder that the parent gave, and this worker's rank."""
    _fork_by_default()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    status = 1
    try:
        work(folder, rank)
        status = 0
    except BaseException as error:
        write_report(folder, rank, error)
        traceback.print_exc()
    finally:
        os._exit(status)  # An ordinary exit can wait for ever on a collective that a peer has left.


@contextlib.contextmanager
def deadline(seconds: float, error: LoadmasterError) -> Iterator[None]:
    """Past it, the worker ends with `error`. A collective that hangs cannot be interrupted."""

    def give_up() -> None:
        write_report(Path(sys.argv[1]), int(os.environ["RANK"]), error)
        os._exit(1)

    timer = threading.Timer(seconds, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _fork_by_default() -> None:
    """Make fork the start method, unless a rehearsed script sets its own, which `set_start_method` here would forbid.

    Only a forked DataLoader worker sees the files that a rehearsal keeps aside. And under Python's default, a progress
    bar's lock alone starts a resource tracker, which outlives a worker and then reports a leak into its log.
    """
    default: Any = multiprocessing.context._default_context
    default._default_context = multiprocessing.get_context("fork")


def _end_with_parent() -> None:
    """A parent that is killed outright cannot stop its workers."""
    parent = int(os.environ[PARENT_PID])
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)
