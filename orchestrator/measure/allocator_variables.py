"""Follows a task that sets PYTORCH_ALLOC_CONF itself, as scripts often do in their first lines.

Under `python` that comes before CUDA starts, and so counts. In a trial the device is open by then.
"""

import os
from typing import Any

from ..machine import hardware
from ..protocol.columns import Columns
from ..protocol.messages import RowWarning, Send
from .meter import MemoryMeter

_NAMES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # the first that is set counts


def settings() -> dict[str, str]:
    return {name: os.environ[name] for name in _NAMES if name in os.environ}


def follow(meter: MemoryMeter, send: Send, at_start: dict[str, str]) -> None:
    """`at_start` are the `settings` from before the task's module was imported."""
    put = os.putenv

    def apply(now: dict[str, str]) -> None:
        if meter.allocations():  # then it is too late under `python` too
            return
        name = next(name for name in _NAMES if name in now)
        if meter.configure(now[name]):
            others = {key: value for key, value in os.environ.items() if key not in _NAMES}
            send(Columns(allocator_config=hardware.format_fingerprint_variables(others | {name: now[name]})))
        else:
            send(RowWarning(f"the task set {name} too late for a trial; give it as the parameter env.{name}"))

    def put_and_apply(name: Any, value: Any) -> None:
        put(name, value)
        if (key := os.fsdecode(name)) in _NAMES and os.environ.get(key) != os.fsdecode(value):
            apply(settings() | {key: os.fsdecode(value)})

    os.putenv = put_and_apply
    if settings() not in (at_start, {}):
        apply(settings())
