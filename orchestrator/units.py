"""Sizes and times as people read them. Stored values are never rounded."""

import re
from decimal import Decimal

KIB, MIB, GIB = 2**10, 2**20, 2**30
SECONDS_IN: dict[str, Decimal | int] = {
    "us": Decimal("1e-6"),
    "ms": Decimal("1e-3"),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_TIME = rf"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{{1,2}})?) *({'|'.join(SECONDS_IN)})(?![a-z]) *"
# PyTorch words its sizes itself. These are the host allocator's, and those of a cap on a CPU or in a prediction.
_RAW_SIZE = re.compile(r"\b(\d+) bytes\b|\b(\d{4,})(?= (?:allocated|reserved|allowed|in use)\b)")


def unit_of(name: str) -> str | None:
    """`bytes` or `seconds`, where a column's name says so."""
    if name.endswith("_bytes") or name == "memory_limit":
        return "bytes"
    return "seconds" if name == "seconds" or (name.endswith("_s") and not name.endswith("_per_s")) else None


def is_timed(name: str) -> bool:
    """Whether a figure's name says that it is a time, or a rate."""
    return name.endswith(("_s", "_ms", "_us", "_ns", "seconds"))


def parse_share(text: str) -> float | None:
    """5% or 0.05. None for anything else, and for a bare 1 or more, which is likely a percentage without its sign."""
    match = re.fullmatch(r"(\d*\.?\d+) *(%?)", text)
    if not match or (not match[2] and float(match[1]) >= 1):
        return None
    return float(match[1]) / (100 if match[2] else 1)


def parse_seconds(text: str) -> float | None:
    """A time with its units, such as 250ms, 5m, 2 hours or 1h30m. None for anything else."""
    if not re.fullmatch(f"(?:{_TIME})+", text := text.strip().lower()):
        return None
    return float(sum(Decimal(number) * SECONDS_IN[unit] for number, unit in re.findall(_TIME, text)))


def show_bytes(size: float) -> str:
    for unit, name in ((2**40, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if abs(size) >= unit:
            return f"{size / unit:.{2 if unit >= GIB else 1}f} {name}"
    return f"{size:.0f} B"


def readable(error: str) -> str:
    """With its counts of bytes in GiB, or in the unit that suits them."""
    return _RAW_SIZE.sub(
        lambda found: show_bytes(int(size)) if 3 < len(size := found[1] or found[2]) < 30 else found[0], error
    )


def show_seconds(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    if seconds >= 0.0009995:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} us"
