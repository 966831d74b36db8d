"""Quantities as people read them."""

import math
from collections.abc import Collection
from typing import Any

from ignite_bench.common.errors import ConfigError

MEMORY_PARTS = ("weights", "gradients", "optimizer", "activations", "other")


def duration(seconds: float) -> str:
    """A measured time."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.2f} s" if seconds < 100 else f"{seconds:,.1f} s"


def rough_duration(seconds: float) -> str:
    """An estimated time."""
    if seconds < 100:
        return f"{seconds:.0f} s" if seconds >= 1 else f"{seconds:.1g} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def rate(samples_per_second: float, unit: str) -> str:
    return f"{bare_rate(samples_per_second)} {unit}/s"


def bare_rate(samples_per_second: float) -> str:
    decimals = 0 if samples_per_second >= 1000 else 1 if samples_per_second >= 10 else 2
    return f"{samples_per_second:,.{decimals}f}"


def money(amount: float) -> str:
    """In the currency of --price."""
    return f"{amount:,.2f}" if amount >= 1 else f"{amount:.{2 - math.floor(math.log10(amount or 1))}f}"


def memory(size_bytes: float) -> str:
    return f"{size_bytes / 2**20:,.{0 if size_bytes >= 10 * 2**20 else 2}f} MiB"


def large_memory(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:,.1f} GiB" if size_bytes >= 10 * 2**30 else memory(size_bytes)


def whole(units: Any) -> int:
    """What the user's function has counted in a batch."""
    if (number := int(units)) != units or number < 0:
        raise ConfigError(
            f"A batch was counted as {float(units):g} units. Count whole ones, such as frames or milliseconds."
        )
    return number


def count(number: float, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def flops(per_second: float) -> str:
    return f"{per_second / 1e12:,.1f} TFLOP/s" if per_second >= 1e13 else f"{per_second / 1e9:,.1f} GFLOP/s"


def bracketed(caveats: Collection[str]) -> str:
    """What follows a figure or a title, with its leading space; empty if there is nothing to add."""
    return f" [{', '.join(caveats)}]" if caveats else ""
