"""Finding the user's function from package.module:name."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

from ignite_bench.common.errors import ConfigError, did_you_mean
from ignite_bench.options.callables import FROM_PYTHON


@contextmanager
def current_folder_importable() -> Iterator[None]:
    """`python -m` looks there, and the installed command would not."""
    sys.path.append(here := str(Path.cwd()))
    try:
        yield
    finally:
        sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(here))


def imported(name: str, option: str) -> Callable[..., Any]:
    if name.startswith(FROM_PYTHON):
        raise ConfigError(
            f"--{option} {name} was passed from Python, and a result stores only its name. Pass it again."
        )
    module_name, _, attribute = name.partition(":")
    try:
        with current_folder_importable():
            module = importlib.import_module(module_name.removesuffix(".py").replace("/", "."))
    except Exception as error:
        raise ConfigError(
            f"Cannot import {module_name!r} for --{option}: {type(error).__name__}: {error}. "
            "Give package.module:factory, installed or in the current folder."
        ) from error
    factory = reduce(lambda owner, part: getattr(owner, part, None), attribute.split("."), module)  # type: ignore[arg-type,return-value]
    if not callable(factory):
        hint = did_you_mean(attribute, dir(module))
        raise ConfigError(f"{module_name} has no function or class {attribute!r}.{hint} Check --{option}.")
    return factory
