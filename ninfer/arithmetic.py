"""Integer arithmetic that every layer uses."""


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
