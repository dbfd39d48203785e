"""Printing a bound so that it stays a bound."""

from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal


def rounded_up(bound: float) -> str:
    """An upper bound to four decimals, and still an upper bound."""
    return str(Decimal(repr(float(bound))).quantize(Decimal("0.0001"), ROUND_CEILING))


def rounded_down(bound: float) -> str:
    """A lower bound to four decimals, and still a lower bound."""
    return str(Decimal(repr(float(bound))).quantize(Decimal("0.0001"), ROUND_FLOOR))
