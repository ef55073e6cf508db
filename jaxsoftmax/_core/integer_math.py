"""Integer arithmetic for launch configurations."""

KB = 1024


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, unit: int) -> int:
    return ceil_div(value, unit) * unit


def clamp_floor_power_of_two(value: int, minimum: int, maximum: int) -> int:
    """Clamps `value` to bounds that are powers of two, and rounds down to a power of two."""
    return 1 << (min(max(value, minimum), maximum).bit_length() - 1)


def ceil_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()
