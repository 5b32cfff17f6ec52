"""Triton's decorators, and what a launch does to memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from orchestrator.tasks.signatures import get_signature

from ...units import MIB
from ..timing import work
from ..timing.timeline import Timeline
from ..timing.work import UNRULED, Work, touched
from ..tracing.fake_device import CUDA
from ..tracing.made_up_numbers import MadeUpFloat
from ..tracing.storage import record_of
from .placeholders import placeholder
from .stores import written_parameters

# Triton's third_party/nvidia/backend/driver.py, get_empty_cache_for_benchmark: it is cleared to flush the L2 cache.
_BENCHMARK_BYTES = 256 * MIB
_LAUNCHES = 2.0  # the host's share, in ordinary operators


class Config:
    def __init__(
        self, kwargs: dict[str, Any], num_warps: int = 4, num_stages: int = 3, num_ctas: int = 1, **options: Any
    ) -> None:
        self.kwargs, self.num_warps, self.num_stages, self.num_ctas = kwargs, num_warps, num_stages, num_ctas
        vars(self).update(options)


class Kernel:
    """A function under `triton.jit`. The public names are Triton's."""

    timeline: ClassVar[Timeline]

    def __init__(self, fn: Any) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.arg_names = fn, list(get_signature(fn).parameters)

    def __call__(self, *_: Any, **__: Any) -> None:
        raise RuntimeError("a Triton kernel must be launched with a grid, or called inside another kernel")

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return self.run

    def run(self, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self.arg_names, args, strict=False)) | kwargs
        self.launch(arguments)
        size = touched(*(each for each in arguments.values() if isinstance(each, Tensor)))
        Kernel.timeline.add(Work((work.Kernel(UNRULED, bytes=size),), _LAUNCHES))
        return placeholder("triton.compiler.CompiledKernel")()

    def launch(self, arguments: dict[str, Any]) -> None:
        for name in written_parameters(self.fn) & arguments.keys():
            tensor = arguments[name]
            if isinstance(tensor, Tensor) and (record := record_of(tensor)):
                record.value = record.made_up = None


class Autotuner(Kernel):
    """Before its first launch with each key, it times its configurations: runtime/autotuner.py."""

    def __init__(self, fn: Kernel, configs: Sequence[Config], key: Sequence[str], restored: Sequence[str]) -> None:
        self.fn, self.arg_names, self.configs, self.keys = fn, fn.arg_names, configs, key
        self.best_config = configs[0] if configs else Config({})
        self._restored = restored
        self._tuned: set[object] = set()

    def launch(self, arguments: dict[str, Any]) -> None:
        dtypes = [each.dtype for each in arguments.values() if isinstance(each, Tensor)]
        key = (*map(arguments.get, self.keys), *dtypes)
        if len(self.configs) > 1 and key not in self._tuned:
            self._tuned.add(key)
            self._copy_restored(arguments)  # a first run, to compile
            flushed = torch.empty(_BENCHMARK_BYTES, dtype=torch.uint8, device=CUDA)
            self._copy_restored(arguments)
            del flushed
        self.fn.launch(arguments)

    def _copy_restored(self, arguments: dict[str, Any]) -> list[Tensor]:
        return [arguments[name].clone() for name in self._restored if arguments.get(name) is not None]


def do_bench(fn: Callable[[], object], *_: Any, quantiles: Sequence[float] | None = None, **__: Any) -> Any:
    """It runs the function once, and then with the buffer that flushes the cache: testing.py."""
    fn()
    flushed = torch.empty(_BENCHMARK_BYTES, dtype=torch.uint8, device=CUDA)
    fn()
    del flushed
    return [MadeUpFloat(1.0)] * len(quantiles) if quantiles and len(quantiles) > 1 else MadeUpFloat(1.0)


def jit(fn: Any = None, **_: Any) -> Any:
    return Kernel(fn) if fn else Kernel


def autotune(
    configs: Sequence[Config],
    key: Sequence[str],
    prune_configs_by: Any = None,
    reset_to_zero: Any = None,
    restore_value: Sequence[str] | None = None,
    *_: Any,
    **__: Any,
) -> Callable[[Kernel], Kernel]:
    return lambda kernel: Autotuner(kernel, configs, key, restore_value or ())


def heuristics(values: Any) -> Callable[[Kernel], Kernel]:
    """They only choose a kernel's constants."""
    return lambda kernel: kernel
