"""The worker's side: it ends with its parent, and reports why it failed."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from loadmaster.launching.environment import PARENT_PID
from loadmaster.launching.failures import write_report

_WATCH_SECONDS = 0.25


def serve(work: Callable[[Path, int], None]) -> NoReturn:
    """Call `work` with the folder that the parent gave, and this worker's rank."""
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


def _end_with_parent() -> None:
    """A parent that is killed outright cannot stop its workers."""
    parent = int(os.environ[PARENT_PID])
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)
