"""Having Linux refuse every write outside a few folders, whoever makes it: native code and child processes too."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

# From linux/landlock.h and linux/prctl.h. These calls have the same numbers on every processor.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _RULE_PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38
_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_MOVE_BETWEEN_FOLDERS, _TRUNCATE = 1 << 13, 1 << 14
_FIRST_VERSION_WITH_ALL = 3


def confine_writes(writable: Iterable[Path]) -> bool:
    """Confine this thread and all that it starts, for good. Return False where the kernel has no Landlock."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)
    if libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_VERSION) < _FIRST_VERSION_WITH_ALL:
        return False
    rights = _WRITE_FILE | _REMOVE_AND_MAKE | _MOVE_BETWEEN_FOLDERS | _TRUNCATE
    ruleset = libc.syscall(_CREATE_RULESET, struct.pack("Q", rights), ctypes.c_size_t(8), 0)
    if ruleset < 0:
        return False
    for folder in filter(Path.is_dir, writable):
        descriptor = os.open(folder, os.O_PATH)
        libc.syscall(_ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    flags = map(ctypes.c_ulong, (1, 0, 0, 0))
    confined = libc.prctl(_NO_NEW_PRIVILEGES, *flags) == 0 and libc.syscall(_RESTRICT_SELF, ruleset, 0) == 0
    os.close(ruleset)
    return confined
