"""Libraries that only some features need."""

import importlib
from typing import Any

from ignite_bench.common.errors import DeviceError


def import_extra(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise DeviceError(f"{purpose} needs {package}. Run: pip install {package}") from error
