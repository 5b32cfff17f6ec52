"""bitsandbytes on the meta device.

Its CUDA kernels allocate in Python, and then call a C library. They run as they are, with that library left out.
"""

import contextlib
import importlib
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from wrapt import register_post_import_hook

from ..errors import Untraceable
from ..timing.bitsandbytes_work import finding_outliers, library_work
from ..tracing.call_memo import CallMemo
from ..tracing.fake_device import without_fake_device
from ..tracing.storage import GPU, StorageRecord, attach
from ..tracing.tracer import Tracer
from .patching import has_kernel, missing, replace, replaced, trace_inside, when_imported

_CUDA_OPS = "bitsandbytes.backends.cuda.ops"
_QUANTIZE_ROWS = "bitsandbytes::int8_vectorwise_quant"

# LLM.int8() multiplies the columns that hold a large activation separately. Trained models have a few in most layers,
# and how many hardly matters: having any costs a copy of the output.
_OUTLIER_COLUMNS = 4


class _NoLibrary:
    """A C library whose every function does nothing, and reports success."""

    called: ClassVar[list[str]] = []

    def __getattr__(self, name: str) -> Any:
        def function(*_: Any) -> int:
            self.called.append(name)
            return 0

        return function


def prepare() -> None:
    """Have the warm server collect the kernels once, if it ever imports the library."""

    def collect(_: object) -> None:
        # A trial that uses the library will meet the same failure, and report it. Other trials must not.
        earlier = len(Untraceable.raised)
        with contextlib.suppress(Exception, Untraceable):
            _prepare_import()
            _kernels()
        del Untraceable.raised[earlier:]

    register_post_import_hook(collect, "bitsandbytes")


def install(tracer: Tracer, memo: CallMemo) -> None:
    when_imported("bitsandbytes.cuda_specs", _prepare_import)
    when_imported("bitsandbytes", partial(_patch, tracer, memo))


def _prepare_import() -> None:
    """When the task is the first to import bitsandbytes, this runs in the middle of that, with the fake GPU in view."""
    # It then loads its CPU library, as it does in the warm server, where no GPU is visible.
    replace("bitsandbytes.cuda_specs:get_cuda_specs", lambda: None)
    # Its CUDA kernels look this up as they are imported. Only a build of torch with CUDA has it.
    replace("torch._C:_cuda_getCurrentRawStream", lambda device: 0, required=torch._C._has_cuda)


def _patch(tracer: Tracer, memo: CallMemo) -> None:
    own_kernels, composites = _kernels()
    kernels = dict(own_kernels)
    if _QUANTIZE_ROWS not in kernels:
        raise missing(f"{_CUDA_OPS}'s kernel for {_QUANTIZE_ROWS}")
    kernels[_QUANTIZE_ROWS] = partial(_quantize_rows, tracer)
    for name, kernel in kernels.items():
        trace_inside(name, partial(_run, memo, partial(_timed, tracer, name, kernel)))
    for name in composites:
        trace_inside(name)
    # A paged optimizer's state lies in managed memory, which the allocator never sees.
    replace("bitsandbytes.functional:get_paged", _paged)
    replace("bitsandbytes.functional:fill", lambda *_, **__: None)
    replace("bitsandbytes.functional:prefetch_tensor", lambda *_, **__: None)


def _timed(tracer: Tracer, operator: str, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _NoLibrary.called.clear()
    made = kernel(*args, **kwargs)
    if _NoLibrary.called or operator == _QUANTIZE_ROWS:
        tracer.timeline.add(library_work(operator, _NoLibrary.called, args, made))
    return made


def _run(memo: CallMemo, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return without_fake_device(memo.call, kernel, args, kwargs)


@cache
def _kernels() -> tuple[dict[str, Callable[..., Any]], list[str]]:
    """The CUDA kernels, and the other operators that have one kernel for all devices."""
    kernels = _cuda_kernels()
    others = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("bitsandbytes::"))
    return kernels, [name for name in others if name not in kernels and has_kernel(name, "CompositeExplicitAutograd")]


def _cuda_kernels() -> dict[str, Callable[..., Any]]:
    """By operator. They have no names in their module, so it is run again, and what it registers is collected."""
    kernels: dict[str, Callable[..., Any]] = {}

    def collect(name: str, device: str) -> Callable[[Any], Any]:
        return lambda kernel: kernels.setdefault(name, kernel)

    with replaced("bitsandbytes._ops:register_kernel", collect), replaced("bitsandbytes.cextension:lib", _NoLibrary()):
        importlib.reload(importlib.import_module(_CUDA_OPS))
    replace(f"{_CUDA_OPS}:CUBLAS_Context", SimpleNamespace(get_instance=_NoLibrary))
    return kernels


def _quantize_rows(tracer: Tracer, x: torch.Tensor, threshold: float = 0.0) -> tuple[Any, ...]:
    """Stands in for the one kernel that looks at values, which it does to find the outliers."""
    scales = x.new_empty(x.numel() // x.shape[-1], dtype=torch.float32)
    rows = x.new_empty(x.shape, dtype=torch.int8)
    if not threshold:
        return rows, scales, None
    tracer.warn("int8 depends on values: every layer is taken to have a few outliers, as in trained models")
    large = x.abs() >= threshold
    columns = large.any(dim=0).new_empty(min(_OUTLIER_COLUMNS, x.shape[-1]), dtype=torch.long)
    tracer.warn("the time of int8 depends on the outliers too: with none, or with many, it may be off by 75%")
    tracer.timeline.add(finding_outliers(large))
    tracer.timeline.log.append(None)  # the real one reads which columns they are
    return rows, scales, columns


def _paged(*shape: int, dtype: torch.dtype = torch.float32, device: Any = None) -> torch.Tensor:
    tensor: Any = torch.empty(shape, dtype=dtype, device="meta")
    attach(tensor, StorageRecord(GPU, tensor.nbytes, 0, []))
    tensor.is_paged, tensor.page_deviceid = True, 0
    return tensor
