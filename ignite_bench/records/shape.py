"""The types within a result file, so that a damaged one is refused on loading and not in the middle of a report.

A shape is a test of a value, a list with the shape of every item, or a dict of shapes by key. A key that ends in "?"
may be absent or null, and "*" stands for every key. Other keys are free.
"""

import math
from collections.abc import Callable
from typing import Any

from ignite_bench.records.config import OPTIONS

LARGEST = 1e18  # beyond any time, count or rate, and small enough to multiply
LARGEST_LOSS = 1e300
STATUSES = ("running", "completed", "interrupted", "diverged", "out_of_memory", "failed")

Test = Callable[[Any], bool]


def first_misfit(value: Any, shape: Any) -> str | None:
    """The path to the first value that does not fit, such as ".epochs[0].seconds"."""
    if isinstance(shape, dict):
        return _misfit_in_record(value, shape) if isinstance(value, dict) else ""
    if not isinstance(shape, list):
        return None if shape(value) else ""
    if not isinstance(value, list):
        return ""
    if callable(shape[0]) and _are_finite_floats(value) and shape[0](min(value)) and shape[0](max(value)):
        return None  # quick, as a run may have a million steps
    for index, item in enumerate(value):
        if (misfit := first_misfit(item, shape[0])) is not None:
            return f"[{index}]{misfit}"
    return None


def _are_finite_floats(values: list[Any]) -> bool:
    return set(map(type, values)) == {float} and math.isfinite(sum(values))


def _misfit_in_record(record: dict[str, Any], shape: dict[str, Any]) -> str | None:
    for key, inner in shape.items():
        for name in record if key == "*" else [key.removesuffix("?")]:
            if key.endswith("?") and record.get(name) is None:
                continue
            if (misfit := first_misfit(record.get(name), inner)) is not None:
                return f".{name}{misfit}"
    return None


def _text(value: Any) -> bool:
    return isinstance(value, str)


def _switch(value: Any) -> bool:
    return isinstance(value, bool)


def _scalar(value: Any) -> bool:
    return not isinstance(value, list | dict)


def _label(value: Any) -> bool:
    """Earlier releases stored a false one as it was given."""
    return _text(value) or value == 0


def _amount(value: Any) -> bool:
    return type(value) in (float, int) and 0 <= value < LARGEST


def _positive(value: Any) -> bool:
    return _amount(value) and value > 1 / LARGEST


def _rate(value: Any) -> bool:
    """A large cluster does more than LARGEST operations a second."""
    return type(value) in (float, int) and 0 <= value < LARGEST**2


def _count(value: Any) -> bool:
    return type(value) is int and 0 < value < LARGEST


def _loss(value: Any) -> bool:
    return value is None or (type(value) in (float, int) and -LARGEST_LOSS < value < LARGEST_LOSS)


def _all_optional(test: Test, *names: str) -> dict[str, Test]:
    return {f"{name}?": test for name in names}


# Users of `attach` fill in scores and settings of their own.
_SCORES = {"loss": _loss} | _all_optional(_amount, "accuracy", "top5", "samples")
_CONFIG = _all_optional(_scalar, *OPTIONS) | _all_optional(_label, "model", "precision") | {"device?": _text}
_CONFIG |= _all_optional(_amount, "batch_size", "global_batch_size", "target_accuracy")

RESULT_SHAPE = {
    "status": lambda value: value in STATUSES,
    "started_at": _text,
    **_all_optional(_text, "error", "run_id", "process_id"),
    "restarts?": [{}],
    "sweep?": {"id": _text, "position": _amount, "repeat": _amount, "repeats": _count, "setting": {"*": _scalar}},
    "given_options?": {"*": _scalar},
    "config": _CONFIG,
    "environment": {
        "devices?": [{"name": _text, "capability?": _text, "half_types?": [_text]}],
        "versions?": {"*": _scalar},
        "variables?": {"*": _scalar},
        "cores?": _count,
    },
    "dataset": {"fingerprint?": _text, "name?": _text, "synthetic?": _switch},
    "world_size": _count,
    "ranks?": [{"host": _text}],
    "parameters?": _amount,
    "arithmetic?": {"flops_per_sample": _amount, "peak_flops_per_second": _rate, "number_type": _text},
    "emulated": _switch,
    "warmup_seconds": _amount,
    "warnings": [_text],
    "summary": {
        "samples_per_second?": lambda value: value == 0 or _positive(value),
        "mean_epoch_seconds?": _positive,
        **_all_optional(_amount, "peak_memory_bytes", "seconds_to_accuracy"),
        "model_flops_per_second?": _rate,
        "mfu?": _amount,
        "limited_by?": _text,
        "shortened?": _switch,
    },
    "metrics": {"*": _SCORES},
    "phases?": {"*": _amount},
    "diagnosis?": {"verdict": _text, "findings": [_text]},
    "telemetry?": [{}],
    "skipped_steps": _amount,
    "epochs": [
        {
            "seconds": _amount,
            "samples": _amount,
            "complete": _switch,
            "loss": _loss,
            "accuracy?": _amount,
            "test?": _SCORES,
        }
    ],
    "step_seconds": [_amount],
    "step_losses": [_loss],
}
