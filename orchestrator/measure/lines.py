"""Picks the line of a stack that an allocation is put down to: the model's or the user's, and never PyTorch's."""

import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from functools import cache
from importlib import resources
from types import FrameType

from ..protocol.allocations import Kind
from ..reads.scope import installed_folders
from .origins import Line

_OURS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_TASKS = os.path.join(str(resources.files("orchestrator.tasks")), "")
_RUNNER = os.path.join(os.path.dirname(__file__), "runner.py")
_PYTHONS = os.path.join(sysconfig.get_path("stdlib"), "")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*)")
_KERNEL_LIBRARIES = ("torch/", "bitsandbytes/", "triton/", "wrapt/")
# A task that records memory itself has C and C++ frames in the allocator's stacks, some with no known file.
_NATIVE = re.compile(r"\?*|.*\.(c|cc|cpp|cu|cuh|h|hpp|tcc|S|o|so(\.\d+)*)")
_DDP = "torch/nn/parallel/distributed.py"


class _Code(Enum):
    USERS = auto()
    LIBRARY = auto()  # such as transformers, or a built-in task
    PLUMBING = auto()
    DDP = auto()  # what it allocates itself are its buckets, which no tensor in Python holds
    RUNNER = auto()  # the task's own frames end here


def running() -> Iterator[Line]:
    """The stack, innermost first, without its plumbing."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if _code_in(path := frame.f_code.co_filename) is not _Code.PLUMBING:
            yield path, frame.f_lineno
        frame = frame.f_back


def task_frames() -> Iterator[FrameType]:
    """The running frames of the task and of the libraries that it has called."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (code := _code_in(frame.f_code.co_filename)) is not _Code.RUNNER:
        if code is not _Code.PLUMBING:
            yield frame
        frame = frame.f_back


def find(stack: Iterable[Line], in_module: bool) -> tuple[Line | None, Kind | None]:
    """The line, and the block's kind if the stack shows it.

    In a module's forward it is the innermost line, which is the model's. Elsewhere the user's own says more.
    """
    library, kind = None, None
    for line in stack:
        code = _code_in(line[0])
        if code is _Code.USERS or (code is _Code.LIBRARY and in_module):
            return line, kind
        if code is _Code.RUNNER:
            break
        if code is _Code.LIBRARY:
            library = library or line
        elif code is _Code.DDP and not library:
            kind = Kind.COMMUNICATION
    return library, kind


def show(line: Line) -> str:
    """PATH:NUMBER. A library's path starts at its package, and the user's at the working folder if it is in there."""
    path = line[0]
    return f"{_in_package(path) or path.removeprefix(os.path.join(os.getcwd(), ''))}:{line[1]}"


@cache
def _code_in(path: str) -> _Code:
    if path == _RUNNER:
        return _Code.RUNNER
    if path.startswith(_TASKS):
        return _Code.LIBRARY
    if path.startswith(("<", _OURS)) or _NATIVE.fullmatch(path):
        return _Code.PLUMBING
    if installed := _in_package(path):
        if installed == _DDP:
            return _Code.DDP
        return _Code.PLUMBING if installed.startswith(_KERNEL_LIBRARIES) else _Code.LIBRARY
    return _Code.PLUMBING if path.startswith(_PYTHONS) else _Code.USERS


@cache
def _in_package(path: str) -> str | None:
    if path.startswith(_TASKS):
        return f"orchestrator/tasks/{path.removeprefix(_TASKS)}"
    if match := _INSTALLED.match(path):
        return match[1]
    # A folder on PYTHONPATH that was filled by `pip install --target`.
    working = os.path.join(os.getcwd(), "")
    targets = (each for each in installed_folders() if each != working and not each.startswith(_PYTHONS))
    return next((path.removeprefix(each) for each in targets if path.startswith(each)), None)
