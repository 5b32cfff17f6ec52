"""Integer arithmetic that rounds up."""


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
