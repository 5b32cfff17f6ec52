"""What must be said beside the answer of a search, in the terminal's table as in the report's."""

import polars as pl

from . import caveats
from .answers import doubts_on_memory
from .settings import Family


def doubts_on_searches(family: Family) -> dict[str, list[str]]:
    """By the id of the row at each answer."""
    return {
        row_id: doubts_on_memory(setting, family) + (caveats.on_time(setting) if setting.figure("step_s") else [])
        for setting in family.settings
        for row_id in setting.answer_rows
    }


def headroom_note(fits: pl.DataFrame) -> str:
    """Empty unless all the searches left the same share free. Shares that differ get a column."""
    if fits["headroom"].n_unique() != 1 or not (share := fits["headroom"][0]):
        return ""
    return f"With {share:.1%} of the memory left free.".replace(".0%", "%")
