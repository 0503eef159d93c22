"""The error for a user's mistake, and the argument checks that raise it."""

import math
from collections.abc import Collection
from numbers import Real
from typing import Any


class UsageError(ValueError):
    """A mistake that the user can fix. The command line prints it without a traceback."""


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """Return ``value`` as a float, if it is a finite number in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise UsageError(f"`{name}` must be a finite number, but is {value!r}.")
    if not low <= float(value) <= high:
        raise UsageError(f"`{name}` must be in [{low:g}, {high:g}], but is {value!r}.")
    return float(value)


def fraction(name: str, value: Any) -> float:
    return number(name, value, 0.0, 1.0)


def positive(name: str, value: Any) -> float:
    if number(name, value) <= 0:
        raise UsageError(f"`{name}` must be above 0, but is {value!r}.")
    return float(value)


def count(name: str, value: Any, low: int = 1) -> int:
    """Return ``value`` as an int. A config may deliver 2 as 2.0."""
    if number(name, value) < low or value != int(value):
        raise UsageError(f"`{name}` must be a whole number from {low} up, but is {value!r}.")
    return int(value)


def choice(name: str, value: Any, valid: Collection[str]) -> str:
    """Return the entry of ``valid`` that ``value`` spells, in any letter case and with "-" or " " for "_"."""
    spelled = str(value).strip().lower().replace("-", "_").replace(" ", "_")
    if spelled not in valid:
        raise UsageError(f"Unknown {name} {value!r}. Choose one of: {', '.join(valid)}.")
    return spelled
