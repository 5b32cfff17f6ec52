"""As sitecustomize, this hides from vramsweep what only Linux has. Libraries see the real system, which they need."""

import multiprocessing.reduction
import os
import resource
import select
import signal
import socket
import sys
import time

ONLY_LINUX = {
    os: "sched_getaffinity sched_setaffinity pidfd_open memfd_create eventfd pipe2 O_TMPFILE O_PATH O_DIRECT fdatasync"
    " posix_fadvise posix_fallocate copy_file_range splice getxattr setxattr listxattr removexattr getrandom waitid",
    select: "epoll",
    signal: "pidfd_send_signal sigwaitinfo sigtimedwait SIGPWR SIGRTMIN SIGRTMAX",
    socket: "SO_PEERCRED SOCK_CLOEXEC SOCK_NONBLOCK",
    resource: "prlimit RUSAGE_THREAD",
    time: "CLOCK_BOOTTIME",
}


def is_ours(frame):
    return str(frame.f_globals.get("__package__")).partition(".")[0] == "orchestrator"


def called_by_vramsweep():
    return is_ours(sys._getframe(2))


def asked_by_vramsweep():
    """Also through the standard library."""
    frame = sys._getframe(2)
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    return is_ours(frame)


class Platform(str):
    __hash__ = str.__hash__

    def __eq__(self, other):
        return other == ("darwin" if called_by_vramsweep() else "linux")

    def __ne__(self, other):
        return other != ("darwin" if called_by_vramsweep() else "linux")


def hide(module, names):
    hidden = {name: vars(module).pop(name) for name in names.split() if name in vars(module)}

    def find(name):
        if name not in hidden or called_by_vramsweep():
            raise AttributeError(name)
        return hidden[name]

    module.__getattr__ = find


def refuse(event, args):
    if event in ("open", "os.scandir", "os.listdir") and str(args[0]).startswith(("/proc", "/sys", "/dev/shm")):
        if asked_by_vramsweep():
            raise FileNotFoundError(args[0])
    elif event == "ctypes.dlsym" and args[1] == "prctl":
        raise AttributeError("prctl")


for linux_module, linux_names in ONLY_LINUX.items():
    hide(linux_module, linux_names)
os.process_cpu_count = os.cpu_count  # as Python 3.13 defines it where there is no sched_getaffinity
sys.platform = Platform("linux")
multiprocessing.reduction.ACKNOWLEDGE = True  # on macOS, whoever sends a descriptor waits for a reply
sys.addaudithook(refuse)
