"""Makes `import triton`, and every way to ask whether it is installed, find the stand-in."""

import importlib
import importlib.metadata
import sys
from collections.abc import Iterator
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from ..kernels import releases
from ..kernels.traced_gpu import TracedGpu
from ..rounding import ceil_div
from ..timing.timeline import Timeline
from ..tracing.fake_device import CUDA
from .launches import Autotuner, Config, Kernel, autotune, do_bench, heuristics, jit
from .placeholders import placeholder

_WARP_SIZE = 32


class _Constant:
    """`tl.constexpr`."""

    def __init__(self, value: Any) -> None:
        self.value = getattr(value, "value", value)

    def __eq__(self, other: object) -> Any:
        return self.value == getattr(other, "value", other)

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __index__(self) -> int:
        return int(self.value)


class _Module(ModuleType):
    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return placeholder(f"{self.__name__}.{name}")


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Name: triton\nVersion: {releases.current.triton}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return path


class _Importer(importlib.metadata.DistributionFinder, Loader):
    def __init__(self, contents: dict[str, dict[str, Any]]) -> None:
        self._contents = contents

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if _is_tritons(name) else None

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        if getattr(context, "name", None) == "triton":
            yield _Distribution()

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._contents.get(module.__name__, {}))
        for name in self._contents:  # Triton's packages import their modules
            if name.rpartition(".")[0] == module.__name__:
                importlib.import_module(name)


def install(gpu: TracedGpu, timeline: Timeline) -> None:
    Kernel.timeline = timeline
    for name in filter(_is_tritons, list(sys.modules)):  # torch imports the real one if it can
        del sys.modules[name]
    sys.meta_path.insert(0, _Importer(_contents(gpu)))


def _is_tritons(module: str) -> bool:
    return module.partition(".")[0] == "triton"


def _contents(gpu: TracedGpu) -> dict[str, dict[str, Any]]:
    """By module, the names that code uses outside its kernels."""

    def target() -> SimpleNamespace:
        major, minor = gpu.ask(lambda gpu: gpu.capability)
        return SimpleNamespace(backend="cuda", arch=10 * major + minor, warp_size=_WARP_SIZE)

    def properties(device: int) -> dict[str, int]:
        return {"multiprocessor_count": gpu.ask(lambda gpu: gpu.multiprocessors), "warpSize": _WARP_SIZE}

    active = SimpleNamespace(
        get_current_target=target,
        get_current_device=lambda: 0,
        get_active_torch_device=lambda: CUDA,
        utils=SimpleNamespace(get_device_properties=properties),
    )
    kernels = {"JITFunction": Kernel, "KernelInterface": Kernel, "Autotuner": Autotuner, "Config": Config}
    decorators = {"jit": jit, "autotune": autotune, "heuristics": heuristics}
    arithmetic = {
        "cdiv": ceil_div,
        "next_power_of_2": lambda count: 1 << (count - 1).bit_length() if count else 0,
    }
    return {
        "triton": {"__version__": releases.current.triton} | kernels | decorators | arithmetic,
        "triton.backends": {"backends": {"nvidia": placeholder("triton.backends.nvidia")}},
        "triton.language": {"constexpr": _Constant},
        "triton.runtime": kernels | decorators,
        "triton.runtime.autotuner": kernels | decorators,
        "triton.runtime.driver": {"active": active, "driver": SimpleNamespace(active=active)},
        "triton.runtime.jit": kernels | decorators,
        "triton.testing": {"do_bench": do_bench},
    }
