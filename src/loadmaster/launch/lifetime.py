"""The life of a child process: it ends with its parent, reports why it failed, and leaves no process behind."""

import contextlib
import ctypes
import multiprocessing
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import psutil

from loadmaster.config.errors import LoadmasterError
from loadmaster.launch.failures import write_report

PARENT_PID = "LOADMASTER_PARENT_PID"
_WATCH_SECONDS = 0.25


def serve(work: Callable[[Path, int], None]) -> NoReturn:
    """Call `work` with the folder that the parent gave, and this worker's rank."""
    _fork_by_default()
    end_with_parent()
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
    """End the worker with `error` if the block takes longer, since a collective that hangs cannot be interrupted."""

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


def end_with_parent(before_exit: Callable[[], None] = lambda: None) -> None:
    """End this process when its supervisor has gone, since one that is killed outright cannot stop it."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(_WATCH_SECONDS)
        before_exit()
        os._exit(1)

    threading.Thread(target=watch, args=(int(os.environ.pop(PARENT_PID)),), daemon=True).start()


_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 3


def adopt_orphans() -> None:
    """Make each later orphan among this process's descendants its child, and not init's."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_descendants() -> None:
    for end in (psutil.Process.terminate, psutil.Process.kill):
        left = psutil.Process().children(recursive=True)
        for process in left:
            with contextlib.suppress(psutil.Error):
                end(process)
        psutil.wait_procs(left, _GRACE_SECONDS)
