"""CUDA's streams and events. They decide which cache serves a tensor, when it gets it back, and what waits for what."""

import itertools
from typing import Any, Self

import torch
from torch import Tensor

from ..timing.timeline import Record, Wait
from ..tracing.fake_device import CUDA
from ..tracing.made_up_numbers import MadeUpFloat
from ..tracing.storage import record_of
from ..tracing.streams import DEFAULT_STREAM
from ..tracing.tracer import Tracer
from .patching import distinct, replace


def install(tracer: Tracer) -> None:
    streams, ledger, log = tracer.streams, tracer.ledger, tracer.timeline.log
    event_numbers = itertools.count()

    def synchronize(*_: Any, **__: Any) -> None:
        tracer.flush()
        streams.synchronize()

    class Event:
        """A task may time itself. Its times mean nothing here, and are not kept."""

        device = CUDA

        def __init__(self, *_: Any, **__: Any) -> None:
            self._number = next(event_numbers)

        def record(self, stream: "Stream | None" = None) -> None:
            log.append(Record(self._number, (stream or current_stream()).stream_id))

        def wait(self, stream: "Stream | None" = None) -> None:
            log.append(Wait(self._number, (stream or current_stream()).stream_id))

        def synchronize(self) -> None:
            tracer.flush()
            log.append(Wait(self._number, None))
            streams.release_awaited()

        def query(self) -> bool:
            return True

        def elapsed_time(self, end: Any) -> float:
            return MadeUpFloat(1.0)

    class Stream:
        device, device_index, device_type = CUDA, 0, 1

        def __init__(self, device: Any = None, priority: int = 0, *, stream_id: int | None = None, **_: Any) -> None:
            self.priority = priority
            self.stream_id = self.cuda_stream = streams.new(priority) if stream_id is None else stream_id
            self._outer: list[Stream] = []

        def __eq__(self, other: object) -> bool:
            return isinstance(other, Stream) and other.stream_id == self.stream_id

        def __hash__(self) -> int:
            return self.stream_id

        def __enter__(self) -> Self:
            self._outer.append(current_stream())
            set_stream(self)
            return self

        def __exit__(self, *_: object) -> None:
            set_stream(self._outer.pop())

        def record_event(self, event: Event | None = None) -> Event:
            (event := event or Event()).record(self)
            return event

        def wait_event(self, event: Event) -> None:
            event.wait(self)

        def wait_stream(self, stream: "Stream") -> None:
            stream.record_event().wait(self)

        def synchronize(self) -> None:
            synchronize()

        def query(self) -> bool:
            return True

        def is_capturing(self) -> bool:
            return False

    def current_stream(device: Any = None) -> Stream:
        tracer.flush()
        return Stream(stream_id=streams.current)

    def set_stream(stream: Stream | None) -> None:
        if stream is not None:
            tracer.flush()
            streams.switch(stream.stream_id)

    def record_stream(tensor: Tensor, stream: Stream) -> None:
        tracer.flush()
        with torch._C.DisableTorchFunction():
            record = record_of(tensor)
        if record and ledger.record_stream(record.allocation_id, stream.stream_id):
            tracer.warn(
                "a tensor that another stream has used is taken to hold its block until the host next waits for the "
                "GPU; a real run may get it back sooner, and reserve less"
            )

    for module in ("torch", "torch.cuda", "torch.cuda.streams"):
        replace(f"{module}:Stream", Stream)
        replace(f"{module}:Event", Event)
    for module in ("torch.cuda", "torch.accelerator"):
        replace(f"{module}:current_stream", distinct(current_stream))
        replace(f"{module}:set_stream", distinct(set_stream))
        replace(f"{module}:synchronize", distinct(synchronize))
    replace("torch.cuda:default_stream", lambda device=None: Stream(stream_id=DEFAULT_STREAM))
    replace("torch:Tensor.record_stream", record_stream)
