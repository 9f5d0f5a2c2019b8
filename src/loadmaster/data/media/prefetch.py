"""Images and clips processed one pass ahead. Those of a whole step could take gigabytes of host memory."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from loadmaster.data.media.processing import Tensors

_BACKGROUND = ThreadPoolExecutor(1)


class Pending:
    """One micro-batch's media. Taking them starts on the next one's, and they can be taken again for a retry."""

    def __init__(self, process: Callable[[], list[Tensors]], following: "Pending | None") -> None:
        self._process, self._following = process, following
        self._started: Future[list[Tensors]] | None = None

    def start(self) -> "Future[list[Tensors]]":
        self._started = self._started or _BACKGROUND.submit(self._process)
        return self._started

    def take(self) -> list[Tensors]:
        started, self._started = self.start(), None
        if self._following:
            self._following.start()
        return started.result()
