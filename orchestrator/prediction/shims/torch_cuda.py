"""`torch.cuda` and `torch.accelerator` for a card that is not there. What needs a real one is refused."""

import uuid
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from ...protocol.cards import OUTSIDE_BYTES, GpuSpec, nccl_bytes
from ..allocator.ledger import EMPTY_CACHE
from ..errors import Untraceable
from ..kernels.traced_gpu import TracedGpu
from ..tracing.made_up_numbers import MadeUpInt
from ..tracing.tracer import Tracer
from .patching import distinct, replace, wrap

_CUDA, _ACCELERATOR = ("torch.cuda",), ("torch.accelerator",)
_CUDA_MEMORY, _ACCELERATOR_MEMORY = (*_CUDA, "torch.cuda.memory"), (*_ACCELERATOR, "torch.accelerator.memory")
_CUDA_RANDOM = (*_CUDA, "torch.cuda.random")
_SENSORS = ("utilization", "memory_usage", "temperature", "power_draw", "clock_rate")
_REACHES_CUDA = "the code reaches CUDA directly: a custom kernel, another thread or a CUDA library"


_HostGenerator = torch.Generator


class _AnyGenerator(type(_HostGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, thing: Any) -> bool:
        return isinstance(thing, _HostGenerator)


class _Generator(_HostGenerator, metaclass=_AnyGenerator):
    """Makes a CPU generator whatever the device. Its metaclass keeps `isinstance(x, torch.Generator)` true."""

    def __new__(cls, device: Any = None) -> Any:
        return _HostGenerator()


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer


def _refuse(reason: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise Untraceable(reason)

    return refuse


def _refuse_making(name: str, reason: str) -> type:
    """A class, because libraries subclass the real one and put it in annotations as they are imported."""
    return type(name, (), {"__init__": _refuse(reason)})


def _properties(gpu: GpuSpec) -> SimpleNamespace:
    return SimpleNamespace(
        name=gpu.name,
        uuid=uuid.UUID(int=0),
        major=gpu.capability[0],
        minor=gpu.capability[1],
        total_memory=gpu.total_bytes,
        multi_processor_count=gpu.multiprocessors,
        # Libraries work out the bandwidth from these two. That comes out right, though neither is the card's own.
        memory_bus_width=8,
        memory_clock_rate=gpu.bandwidth_gb_per_s * 10**6 // 2,
    )


class _Properties:
    """Asks for each property only when it is read, so that the trace still holds for cards that differ in others."""

    __slots__ = ("_gpu",)

    def __init__(self, gpu: TracedGpu) -> None:
        self._gpu = gpu

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._gpu.ask(lambda gpu: getattr(_properties(gpu), name))

    def __repr__(self) -> str:
        return repr(self._gpu.ask(_properties))


def install(
    tracer: Tracer, stats: Callable[[], dict[str, int]], reset_peaks: Callable[[], None], world_size: int
) -> None:
    ask, ledger = tracer.gpu.ask, tracer.ledger
    trial_cap = ledger.allocator.cap

    def asking(question: Callable[[GpuSpec], Any]) -> Callable[..., Any]:
        return lambda *_, **__: ask(question)

    def is_bf16_supported(including_emulation: bool = True) -> bool:
        return including_emulation or not ask(lambda gpu: gpu.is_before_ampere)

    def empty_cache() -> None:
        tracer.flush()
        ledger.apply(*EMPTY_CACHE)

    def set_fraction(fraction: float, device: Any = None) -> None:
        """A task may lower its cap, but not lift it."""
        wanted = ask(lambda gpu: int(fraction * gpu.total_bytes))
        ledger.allocator.cap = wanted if trial_cap is None else min(wanted, trial_cap)

    def free_and_total(device: Any = None) -> tuple[int, int]:
        total = ask(lambda gpu: gpu.total_bytes)
        return max(total - OUTSIDE_BYTES - nccl_bytes(world_size) - stats()["reserved_bytes.all.current"], 0), total

    # For each name, what replaces it, and every module that holds a reference to the original.
    patches: dict[str, tuple[Any, tuple[str, ...]]] = {
        "is_available": (_always(True), _CUDA + _ACCELERATOR),
        "device_count": (_always(world_size), _CUDA + _ACCELERATOR),
        "current_accelerator": (_always(torch.device("cuda")), _ACCELERATOR),
        "current_device": (_always(0), _CUDA),
        "current_device_index": (_always(0), _ACCELERATOR),
        "set_device": (_nothing, _CUDA),
        "set_device_index": (_nothing, _ACCELERATOR),
        "_exchange_device": (_always(0), _CUDA),
        "_maybe_exchange_device": (_always(0), _CUDA),
        "get_device_properties": (_always(_Properties(tracer.gpu)), _CUDA),
        "get_device_capability": (asking(lambda gpu: gpu.capability), _CUDA + _ACCELERATOR),
        "get_device_name": (asking(lambda gpu: gpu.name), _CUDA),
        "is_bf16_supported": (is_bf16_supported, _CUDA),
        "get_rng_state": (lambda *_, **__: torch.get_rng_state(), _CUDA_RANDOM),
        "set_rng_state": (_nothing, _CUDA_RANDOM),
        "init": (_nothing, _CUDA),
        "ipc_collect": (_nothing, _CUDA),
        "is_current_stream_capturing": (_always(False), _CUDA),
        "empty_cache": (empty_cache, _CUDA_MEMORY + _ACCELERATOR_MEMORY),
        "mem_get_info": (free_and_total, _CUDA_MEMORY),
        "get_memory_info": (free_and_total, _ACCELERATOR_MEMORY),
        "memory_stats": (lambda device=None: stats(), _CUDA_MEMORY + _ACCELERATOR_MEMORY),
        "reset_peak_memory_stats": (lambda device=None: reset_peaks(), _CUDA_MEMORY + _ACCELERATOR_MEMORY),
        "reset_accumulated_memory_stats": (_nothing, _CUDA_MEMORY + _ACCELERATOR_MEMORY),
        "memory_summary": (
            lambda *_, **__: "\n".join(f"{name}: {size}" for name, size in stats().items()),
            _CUDA_MEMORY,
        ),
        "memory_snapshot": (lambda *_, **__: [], _CUDA_MEMORY),
        **dict.fromkeys(_SENSORS, (_always(MadeUpInt(1)), _CUDA)),
        **dict.fromkeys(
            ("range_push", "range_pop", "range_start", "range_end", "mark"), (_nothing, ("torch.cuda.nvtx",))
        ),
        "set_per_process_memory_fraction": (set_fraction, _CUDA_MEMORY),
        "CUDAGraph": (_refuse_making("CUDAGraph", "a CUDA graph has its own cache, which is not modelled"), _CUDA),
        "_lazy_init": (_refuse(_REACHES_CUDA), _CUDA_MEMORY),
    }
    for name, (replacement, modules) in patches.items():
        for module in modules:
            replace(f"{module}:{name}", distinct(replacement))
    replace("torch._C:_get_accelerator", _always(torch.device("cuda")))
    replace("torch._C:_cuda_clearCublasWorkspaces", tracer.free_workspaces, required=False)
    replace("torch:Tensor.pin_memory", lambda tensor, *_: tensor)
    replace("torch:Generator", _Generator)
    replace("torch.cuda.amp.common:amp_definitely_not_available", _always(False))
    wrap("torch._dynamo.eval_frame:_callback_from_stance", _refuse_compiling)


def _refuse_compiling(choose: Callable[[Any], Any], callback: Any) -> Any:
    """Dynamo has a callback when it is about to compile, and none under `torch.compiler.disable`."""
    if callback:
        raise Untraceable("torch.compile makes kernels and frees tensors in ways that only the compiler knows")
    return choose(callback)
