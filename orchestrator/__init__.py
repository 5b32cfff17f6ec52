"""vramsweep: does it fit, what fills the memory, and how fast does it run?

The names in `__all__` and the module `orchestrator.params` are public. Everything else is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = ["InputError", "Trial", "compare", "fit", "load", "plan", "predict", "report", "run"]

if TYPE_CHECKING:
    from .errors import InputError
    from .library import compare, fit, load, plan, predict, report, run
    from .measure.trial import Trial

# Resolved on first use: a task imports Trial, and must not pull polars or Ray into the warm server.
_HOMES = {
    "InputError": "errors",
    "Trial": "measure.trial",
    **dict.fromkeys(("compare", "fit", "load", "plan", "predict", "report", "run"), "library"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name] == "library":
        importlib.import_module(".errors", __name__).refuse_windows()
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
