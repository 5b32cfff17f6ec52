"""Holds a task's predicted settings against its measured ones. Where both speak, the measurement stands."""

from collections.abc import Sequence

from ..protocol.cards import known_card
from ..protocol.task import FOR_TORCH, LAUNCH_S, PEERS
from .settings import FOLDER, HARDWARE, Family, Setting

# Two rows that differ only in these are about the same job. The card and the limit are matched apart.
_NOT_THE_JOB = (FOLDER, *HARDWARE, "source", "card", "memory_limit", "gpu_type", "seed", FOR_TORCH, LAUNCH_S, PEERS)


def cross_check(family: Family) -> None:
    """Sets `measured_as` and `overruled_by` on the predicted settings."""
    if "source" not in family.keys:
        return
    variant_keys = [name for name in family.varying if name not in (*_NOT_THE_JOB, *family.sizes)]
    measured: dict[tuple[str | None, str], list[Setting]] = {}
    # A GPU's word counts before a CPU's, and a real card's before an emulated one's.
    for setting in sorted(family.settings, key=lambda each: (each.own.device == "cpu", each.emulated)):
        if not setting.predicted:
            card = setting.values.get("card")
            for name in {card, card or known_card(setting.own.gpu_name, setting.own.gpu_total_bytes)}:
                measured.setdefault((name, setting.key(variant_keys)), []).append(setting)
    for setting in family.settings:
        if setting.predicted:
            _hold(setting, measured.get((setting.values.get("card"), setting.key(variant_keys)), []), family.sizes)


def _hold(predicted: Setting, line: list[Setting], sizes: Sequence[str]) -> None:
    """`line` has the measurements of the same job at any size, and under any limit, such as a search's headroom sets.

    What ran out does so at a larger size too, and with less memory.
    """
    own_size = predicted.size(sizes)
    twins = [each for each in line if each.size(sizes) == own_size and each.has_limit_of(predicted)]
    predicted.measured_as = twin = min(twins, key=lambda each: not (each.fits or each.too_large), default=None)
    witnesses = [twin] if twin and (twin.fits or twin.too_large) else line
    for each in witnesses:
        if _cannot_both_hold(predicted, each, sizes) or _cannot_both_hold(each, predicted, sizes):
            predicted.overruled_by = each
            return


def _cannot_both_hold(fitted: Setting, ran_out: Setting, sizes: Sequence[str]) -> bool:
    has_no_more_room = fitted.has_limit_of(ran_out) or 0 < (fitted.limit or 0) <= (ran_out.limit or 0)
    return fitted.fits and ran_out.too_large and has_no_more_room and fitted.is_at_least(ran_out, sizes)
