"""Tells out-of-memory, in each of its spellings, from other failures."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from ..protocol.messages import storable
from ..protocol.status import Status

_DEVICE = re.compile(
    r"CUDA out of memory|HIP out of memory|CUDA (driver )?error: out of memory|CUDA_ERROR_OUT_OF_MEMORY"
    r"|cudaErrorMemoryAllocation|\[CUDA\]: out of memory|CU(BLAS|DNN|SPARSE|SOLVER)_STATUS_\w*ALLOC(ATION)?_FAILED"
    r"|Error out of memory at line \d+ in file"  # bitsandbytes prints this and exits, with no exception
    # On MIG and Jetson, the allocator fails to list the card's processes while it words its out-of-memory message.
    r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED at \S*CUDACachingAllocator\.cpp"
)
_HOST = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc|Cannot allocate memory"
    r"|CUDNN_STATUS_\w*HOST_ALLOCATION_FAILED"
)
# These have other causes too, and mean out-of-memory only on a card that is full.
_SUSPECT = re.compile(r"CU(BLAS|DNN)_STATUS_(NOT_INITIALIZED|INTERNAL_ERROR|EXECUTION_FAILED)|mha_graph\S*execute")
_REQUEST = re.compile(r"[Tt]ried to allocate (\d+(?:\.\d+)?) ?(bytes|[KMGT]iB)")
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


def status_of_text(text: str) -> Status | None:
    """`oom` or `host_oom` if the text says so."""
    if _HOST.search(text):
        return Status.HOST_OOM
    return Status.OOM if _DEVICE.search(text) else None


def is_suspect(text: str) -> bool:
    return bool(_SUSPECT.search(text))


def requested_bytes(text: str) -> int | None:
    """The size of the refused request. CUDA's message rounds it to two decimals of its unit."""
    match = _REQUEST.search(text)
    return min(round(float(match[1]) * _UNITS[match[2]]), 2**63 - 1) if match else None


def chain(error: BaseException) -> Iterator[BaseException]:
    """An exception and all that it wraps, outermost first."""
    queue, seen = [error], set()
    for link in queue:
        if id(link) not in seen:
            seen.add(id(link))
            yield link
            wrapped = (
                link.__cause__,
                link.__context__,
                *(link.exceptions if isinstance(link, BaseExceptionGroup) else ()),
            )
            queue.extend(inner for inner in wrapped if inner is not None)


def find(error: BaseException) -> tuple[Status, BaseException] | None:
    """The status and the exception, if out-of-memory is anywhere in the chain."""
    for link in chain(error):
        kind = type(link)
        status = status_of_text(message_of(link))
        if status is None and kind.__name__ == "OutOfMemoryError":
            status = Status.HOST_OOM if kind.__module__.startswith("ray") else Status.OOM
        if status is None and kind.__name__ == "AcceleratorError" and getattr(link, "error_code", None) == 2:
            status = Status.OOM
        if status is None and isinstance(link, MemoryError):
            status = Status.HOST_OOM
        if status:
            return status, link
    return None


def count_raised(kind: type[BaseException], tell: Callable[[BaseException], None] | None = None) -> Callable[[], int]:
    """A way to ask how many errors of this class have reached Python since now. `tell` is given each.

    The allocator's own `num_ooms` also counts those that never leave C++: cuDNN asks for the workspace of one plan
    after another, and catches each refusal (ATen/native/cudnn/Conv_v8.cpp). Those are never made into Python objects.
    """
    count, initialise = 0, kind.__init__

    def count_and_initialise(error: BaseException, *args: Any) -> None:
        nonlocal count
        count += 1
        initialise(error, *args)
        if tell:
            tell(error)

    kind.__init__ = count_and_initialise  # type: ignore[method-assign, assignment]
    return lambda: count


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message cannot be printed)"


def describe_whole(error: BaseException) -> str:
    """Its type and its message. A row's `error` is shortened only once its secrets have been hidden."""
    return storable(f"{type(error).__name__}: {message_of(error).strip()}".removesuffix(": "))
