"""The command that runs a set of options."""

import shlex
from collections.abc import Mapping
from typing import Any


def command_line(options: Mapping[str, Any], command: str = "run") -> str:
    rest = dict(options)
    words = ["python", "-m", "ignite_bench"]
    words.append(rest.pop("precision") if command == "run" and rest.get("precision") in ("fp32", "amp") else command)
    if not str(rest.get("dataset_path", "-")).startswith("-"):
        words.append(str(rest.pop("dataset_path")))
    words += [f"--{name}={as_typed(value)}" for name, value in rest.items()]
    return shlex.join(words)


def as_typed(value: object) -> str:
    return str(value).lower() if isinstance(value, bool | None) else str(value)
