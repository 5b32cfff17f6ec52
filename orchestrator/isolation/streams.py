"""The two pipes out of a trial."""

import io
import pickle
import pkgutil
import struct
from collections.abc import Iterator
from typing import Any

from ..protocol.messages import Message
from ..redaction import Redactor
from ..units import KIB, show_bytes

_HEAD_BYTES = 128 * KIB
_TAIL_BYTES = 512 * KIB
_LENGTH = struct.Struct("<Q")


class _Pickler(pickle.Pickler):
    """Names our classes without importing them: a script may have a module of its own under our package's name."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, type) and thing.__module__.startswith("orchestrator."):
            return pkgutil.resolve_name, (f"{thing.__module__}:{thing.__qualname__}",)
        return NotImplemented


def frame(message: Message) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(message)
    return _LENGTH.pack(buffer.tell()) + buffer.getvalue()


class MessageReader:
    """Puts whole messages together from the pieces that a pipe delivers."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Message]:
        self._buffer += data
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                return
            yield pickle.loads(self._buffer[_LENGTH.size : end])
            del self._buffer[:end]


class Log:
    """The beginning and the end of the output, however much there is."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._kept = bytearray()
        self._dropped = 0

    def feed(self, data: bytes) -> None:
        self._kept += data
        if (excess := len(self._kept) - _HEAD_BYTES - _TAIL_BYTES) > 0:
            del self._kept[_HEAD_BYTES : _HEAD_BYTES + excess]
            self._dropped += excess

    def text(self) -> bytes:
        if not self._dropped:
            return bytes(self._kept)
        # Cut at the ends of lines: half a secret would not be recognised, and so not hidden.
        head, tail = self._kept[:_HEAD_BYTES].rpartition(b"\n")[0], self._kept[_HEAD_BYTES:].partition(b"\n")[2]
        note = f"\n[{show_bytes(self._dropped)} of output left out]\n".encode()
        return bytes(head + note + (tail or self._cut_last_line()))

    def _cut_last_line(self) -> bytes:
        """Return the end of a line that fills the tail, starting outside any secret."""
        line, index = bytes(self._kept[_HEAD_BYTES:]), _TAIL_BYTES // 2
        return line[next((end for start, end in self._redactor.find_spans(line) if start < index < end), index) :]
