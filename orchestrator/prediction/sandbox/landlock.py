"""Restricts where this process and all its descendants may write, with Linux's Landlock. It needs no privilege.

The constants are those of linux/landlock.h.
"""

import ctypes
import errno
import os
import posix
import stat
import struct
import sys
from collections.abc import Iterable

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # system call numbers, the same on x86-64 and Arm
_CREATE_RULESET_VERSION = 1
_RULE_PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
_MIN_ABI_VERSION = 3  # Linux 6.2. Earlier versions cannot deny truncation.

_FILE_WRITE_ACCESS = 1 << 1 | 1 << 14  # WRITE_FILE and TRUNCATE
_DIRECTORY_WRITE_ACCESS = sum(1 << bit for bit in range(4, 14))  # REMOVE_DIR to MAKE_SYM, and REFER
_WRITE_ACCESS = _FILE_WRITE_ACCESS | _DIRECTORY_WRITE_ACCESS


def restrict_writes(writable_paths: Iterable[str]) -> bool:
    """Deny writing, creating, renaming and deleting outside `writable_paths`. It cannot be undone.

    It applies to the calling thread, and to the threads and processes that this starts later. Returns False, with
    nothing restricted, if the kernel lacks Landlock or has it disabled.
    """
    if sys.platform != "linux" or _call_kernel(_CREATE_RULESET, None, 0, _CREATE_RULESET_VERSION) < _MIN_ABI_VERSION:
        return False
    attributes = struct.pack("=Q", _WRITE_ACCESS)
    ruleset = _check(_call_kernel(_CREATE_RULESET, attributes, len(attributes), 0))
    try:
        for path in writable_paths:
            if posix.access(path, os.F_OK):
                _allow_writes(ruleset, path)
        _check(ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
        _check(_call_kernel(_RESTRICT_SELF, ruleset, 0))
    finally:
        os.close(ruleset)
    return True


def _allow_writes(ruleset: int, path: str) -> None:
    descriptor = posix.open(path, os.O_PATH)
    try:
        access = _WRITE_ACCESS if stat.S_ISDIR(os.fstat(descriptor).st_mode) else _FILE_WRITE_ACCESS
        _check(_call_kernel(_ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", access, descriptor), 0))
    finally:
        os.close(descriptor)


def _call_kernel(number: int, *arguments: int | bytes | None) -> int:
    converted = [ctypes.c_long(value) if isinstance(value, int) else value for value in (number, *arguments)]
    return int(ctypes.CDLL(None, use_errno=True).syscall(*converted))


def _check(result: int) -> int:
    if result < 0:
        raise OSError(f"Landlock could not restrict the prediction's writes: {errno.errorcode[ctypes.get_errno()]}")
    return result
