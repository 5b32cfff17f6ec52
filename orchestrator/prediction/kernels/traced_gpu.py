"""The GPU that a trace is for, and the others for which it would be the same trace."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

from ...protocol.cards import GpuSpec


class TracedGpu:
    """Every fact about the GPU is read through `ask`, so that nothing depends on one unnoticed."""

    def __init__(self, gpu: GpuSpec, others: Iterable[GpuSpec] = ()) -> None:
        self._gpu, self._others = gpu, set(others) - {gpu}

    @property
    def alike(self) -> frozenset[GpuSpec]:
        """This GPU, and the others that have given the same answer to every question."""
        return frozenset({self._gpu, *self._others})

    @property
    def candidates(self) -> list[GpuSpec]:
        """The same as `alike`, with this GPU first."""
        return [self._gpu, *self._others]

    def ask[Answer](self, question: Callable[[GpuSpec], Answer]) -> Answer:
        """The question is put to the other GPUs too, so it must change nothing."""
        others, self._others = self._others, set()  # none is left if it raises
        answer = question(self._gpu)
        self._others = {gpu for gpu in others if _answers(gpu, question, answer)}
        return answer

    @contextlib.contextmanager
    def unnoticed(self) -> Iterator[None]:
        """Questions inside rule out no GPU. The caller must afterwards ask what could have come of their answers."""
        others, self._others = self._others, set()
        yield
        self._others = others


def _answers[Answer](gpu: GpuSpec, question: Callable[[GpuSpec], Answer], answer: Answer) -> bool:
    try:
        return question(gpu) == answer
    except Exception:  # such as a kernel that this GPU lacks; its own trace will say so
        return False
