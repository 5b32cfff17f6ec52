"""Which of the settings that fit is the largest, where several sizes vary."""

from collections.abc import Sequence

from .settings import PEAK, Setting

_LENGTHS = ("seq_len", "new_tokens")


def unbeaten(settings: Sequence[Setting], sizes: Sequence[str]) -> list[Setting]:
    """A setting for each size that no other reaches in every way, the largest first.

    Of variants at one size it is the one that needs most memory, since that one has given up least to fit.
    """
    heaviest_first = sorted(settings, key=lambda each: (each.size(sizes), each.figure(PEAK) or 0), reverse=True)
    found: list[Setting] = []
    for setting in heaviest_first:
        if not any(other.is_at_least(setting, sizes) for other in found):
            found.append(setting)
    return sorted(found, key=lambda each: (tokens_in(each, sizes) or 0, each.figure(PEAK) or 0), reverse=True)


def tokens_in(setting: Setting, sizes: Sequence[str]) -> int | None:
    """The tokens of a batch: its prompts and its answers. None unless they are all that the sizes change."""
    batch, *lengths = (setting.values.get(name) or 0 for name in ("batch_size", *_LENGTHS))
    if set(sizes) <= {"batch_size", *_LENGTHS} and all(type(value) is int for value in (batch, *lengths)):
        return (batch or 1) * sum(lengths) or None
    return None
