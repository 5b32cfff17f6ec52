"""Which CUDA stream the task is working on. The allocator keeps a cache for each."""

from bisect import bisect_right

import torch

from ..allocator.ledger import SYNCHRONIZE, Ledger, stream_entry
from ..timing.timeline import Switch, Timeline

DEFAULT_STREAM = 0
_STREAMS_OF_A_PRIORITY = 32  # c10/cuda/CUDAStream.cpp, kStreamsPerPool: after these, the first is handed out again
_NO_SEQUENCE_NUMBER = 2**64 - 1  # that of a node that adds up a parameter's gradient


class Streams:
    def __init__(self, ledger: Ledger, timeline: Timeline) -> None:
        self._ledger, self._timeline = ledger, timeline
        self.current = DEFAULT_STREAM
        self.has_switched = False
        self._handed_out: dict[int, int] = {}  # by priority
        # Autograd numbers its nodes as it makes them. From each of these numbers on, they were made on that stream.
        self._first_nodes, self._streams_of_nodes = [0], [DEFAULT_STREAM]
        self._running_node: int | None = None

    def new(self, priority: int) -> int:
        pool = max(-priority, 0)
        self._handed_out[pool] = count = self._handed_out.get(pool, -1) + 1
        return 1 + pool * _STREAMS_OF_A_PRIORITY + count % _STREAMS_OF_A_PRIORITY

    def switch(self, stream: int) -> None:
        if stream != self.current:
            self.current, self.has_switched = stream, True
            self._ledger.apply(*stream_entry(stream))
            self._timeline.log.append(Switch(stream))
            self._first_nodes.append(torch._C._autograd._get_sequence_nr())
            self._streams_of_nodes.append(stream)

    def follow_backward(self) -> None:
        """Autograd runs each node on the stream that its forward operator ran on."""
        node = torch._C._current_autograd_node()
        if node is not None and (number := node._sequence_nr()) not in (self._running_node, _NO_SEQUENCE_NUMBER):
            self._running_node = number
            self.switch(self._streams_of_nodes[bisect_right(self._first_nodes, number) - 1])

    def is_adding_up_gradient(self) -> bool:
        node = torch._C._current_autograd_node()
        return node is not None and node._sequence_nr() == _NO_SEQUENCE_NUMBER

    def after_backward(self, stream: int) -> None:
        """`stream` is the one from which backward was called."""
        self._running_node = None
        self.switch(stream)
        self._timeline.join(stream)

    def synchronize(self) -> None:
        """The host waits for the GPU, so whatever was queued on a stream is done."""
        self._timeline.log.append(None)
        self.release_awaited()

    def release_awaited(self) -> None:
        if self._ledger.allocator.awaited:
            self._ledger.apply(*SYNCHRONIZE)
