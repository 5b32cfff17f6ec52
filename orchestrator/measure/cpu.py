"""The meter of a CPU, which has no allocator to ask: it follows each tensor storage from birth to death."""

import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from .cpu_origins import CpuOriginLog
from .meter import History, MemoryMeter, Reading
from .oom import count_raised, message_of
from .sharding import local


class CpuMeter(MemoryMeter):
    sees_timed_steps = False

    def __init__(self, cap: int | None) -> None:
        self.device = torch.device("cpu")
        self.origins: CpuOriginLog = CpuOriginLog(self.address)
        self._cap = cap
        self._ooms = count_raised(torch.OutOfMemoryError)
        self._refusal: str | None = None  # not the exception, whose traceback would keep tensors alive
        self._live: dict[int, tuple[int, weakref.ref[torch.UntypedStorage]]] = {}
        self._allocated = self._peak = self._count = 0
        self._events: list[tuple[int, int]] | None = None
        self._watcher = _StorageWatcher(self)
        self._watching = False
        self._follow_resizing()
        self.watch(True)

    def _follow_resizing(self) -> None:
        """FSDP frees and regains its gathered weights with a storage's `resize_`, which is no operator."""
        resize = torch.UntypedStorage.resize_

        def resize_and_count(storage: torch.UntypedStorage, size: int) -> Any:
            resized = resize(storage, size)
            if storage.device.type == "cpu" and (self._watching or not size):
                self._count_storage(storage)
            return resized

        torch.UntypedStorage.resize_ = resize_and_count  # type: ignore[method-assign, assignment]

    def watch(self, on: bool) -> None:
        # Pushed and popped by hand: a timed step may begin inside a hook, where no `with` block can.
        if on and not self._watching:
            _push_mode(self._watcher)
        elif self._watching and not on:
            _pop_mode()
        self._watching = on

    def read_and_reset(self) -> Reading:
        reading = Reading(self._allocated, self._peak, None)
        self._peak = self._allocated
        return reading

    def allocations(self) -> int:
        return self._count

    def ooms(self) -> int:
        return self._ooms()

    def record(self, on: bool) -> None:
        self._events = [] if on else None

    def history(self) -> History:
        return History(list(self._events or ()), {key: size for key, (size, _) in list(self._live.items())})

    def address(self, tensor: torch.Tensor) -> int | None:
        storage = _storage(tensor)
        return storage._cdata if storage is not None and storage.nbytes() else None

    def adopt(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            if isinstance(tensor, list | tuple):
                self.adopt(tensor)
            elif isinstance(tensor, torch.Tensor) and (storage := _storage(tensor)) is not None:
                self._count_storage(storage, tensor)

    def _count_storage(self, storage: torch.UntypedStorage, tensor: torch.Tensor | None = None) -> None:
        key, size = storage._cdata, storage.nbytes()
        if key in self._live:
            if self._live[key][0] == size:
                return
            self._forget(key)  # resized in place
        if not size:
            return
        self.admit(size)
        self._live[key] = (size, weakref.ref(storage, lambda _: self._forget(key)))
        self._allocated += size
        self._peak = max(self._peak, self._allocated)
        self._count += 1
        self.origins.add(key, size, tensor)
        if self._events is not None:
            self._events.append((key, size))

    def _forget(self, key: int) -> None:
        size, _ = self._live.pop(key)
        self._allocated -= size
        self.origins.remove(key)
        if self._events is not None:
            self._events.append((key, -size))

    def admit(self, size: int) -> None:
        if self._cap is not None and self._allocated + size > self._cap:
            self._refusal = (
                f"Out of memory. Tried to allocate {size} bytes with {self._allocated} in use and {self._cap} allowed."
            )
            self.origins.note_oom()
            raise torch.OutOfMemoryError(self._refusal)

    def real_cause(self, error: BaseException) -> BaseException:
        """If the cap is hit while torch wraps a checkpoint's mapped storage, torch replaces our OOM with this error."""
        if self._refusal and "could not determine the shape of object type" in message_of(error):
            return torch.OutOfMemoryError(self._refusal)
        return error


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    tensor = local(tensor)
    if not tensor.is_cpu or tensor.layout != torch.strided:
        return None
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # a wrapper's storage holds nothing
        return None
    return tensor.untyped_storage()


_FACTORIES = {getattr(torch.ops.aten, name) for name in ("empty", "zeros", "ones", "full", "rand", "randn")}


class _StorageWatcher(TorchDispatchMode):
    def __init__(self, meter: CpuMeter) -> None:
        super().__init__()
        self._meter = meter

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(hasattr(kind, "_local_tensor") for kind in types):
            return NotImplemented  # a DTensor calls operators on its local part, and those come back here
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # it is only working out shapes
            return func(*args, **kwargs)
        if func.overloadpacket in _FACTORIES and "out" not in kwargs and str(kwargs.get("device") or "cpu") == "cpu":
            # Refused before it is filled: it may be larger than the host.
            self._meter.admit(math.prod(args[0]) * (kwargs.get("dtype") or torch.get_default_dtype()).itemsize)
        self._meter.adopt(args)  # weights mapped from a file and arrays from NumPy were made by no operator
        result = func(*args, **kwargs)
        self._meter.adopt((result,))
        return result
