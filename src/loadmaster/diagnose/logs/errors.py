"""Errors that the catalogue does not know, told apart from those that only pass another's on."""

import re

from loadmaster.diagnose.logs.excerpt import LINE_CHARACTERS, split_prefix

CUES = (
    b"Error: ",
    b"Error\n",
    b"Exception: ",
    b"Exception\n",
    b"rror: ",
    b"Interrupt\n",
    b"Segmentation fault",
    b"SIGSEGV",
)
_EXCEPTION = re.compile(r"\s{0,8}(?:what\(\): +)?[\w.]{0,200}(?:Error|Exception|Interrupt|StopIteration)(?:: |\s*$)")
_PASSED_ON = re.compile(
    r"ChildFailedError|CalledProcessError|SignalException|ProcessRaisedException|ProcessExitedException"
    r"|Rendezvous\w*Error|DistBackendError|DistNetworkError|DistStoreError|NCCL (communicator|error|Error)|nccl\w+Error"
    r"|(closed|reset) by (remote )?peer|remote process exited|Broken ?[Pp]ipe|gloo[/\\]transport|Socket Timeout"
    r"|srun: error|Exited with exit code|monitoredBarrier"
)
_HARMLESS = re.compile(r"Exception ignored|--- Logging error|Retrying")


def importance(line: str) -> int:
    """0 for an exception of the run's own, 1 for another line that reports an error, and 2 for a wrapper."""
    return 2 if _PASSED_ON.search(line) else 0 if _EXCEPTION.match(line) else 1


def has_own_exception(text: str) -> bool:
    """Whether a traceback in `text` ends in an exception that is no wrapper."""
    traced = False
    previous = ""
    for line in text.split("\n"):
        line = split_prefix(line[:LINE_CHARACTERS])[2]
        if "Traceback (most recent call last)" in line:
            traced = not _HARMLESS.search(previous)
        elif traced and importance(line) == 0:
            return True
        previous = line or previous
    return False
