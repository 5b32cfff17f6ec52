"""The work of collectives, as rings over the card's link."""

from torch import Tensor

from .work import COLLECTIVE, Kernel, Work, touched

_LAUNCHES = 4.0


def collective(tensors: list[Tensor], ranks: int, rounds: int) -> Work:
    """`tensors` are the whole: a gather's output, or a reduction's input. An all-reduce goes round twice."""
    if ranks == 1:
        return Work((), _LAUNCHES)
    sent = rounds * touched(*tensors) * (ranks - 1) / ranks
    return Work((Kernel(COLLECTIVE, (rounds * (ranks - 1),), bytes=sent),), _LAUNCHES)
