"""What the scripts share: the order of their runs, and the file of raw figures that tables.py reads."""

import json
from collections.abc import Iterable, Iterator
from datetime import date
from pathlib import Path
from typing import Any


def in_turn(names: Iterable[str], rounds: int) -> Iterator[tuple[int, str]]:
    """Every other round goes backwards, so that a steady drift touches all sides alike."""
    order = list(names)
    return ((number, name) for number in range(rounds) for name in order[:: -1 if number % 2 else 1])


def store(output: str | None, figures: dict[str, Any], on_cpu: bool = False) -> None:
    if output is None:
        return
    import torch

    from ignite_bench.environment import describe_environment

    device = torch.device("cuda", 0) if torch.cuda.is_available() and not on_cpu else torch.device("cpu")
    environment = describe_environment(device)
    machine = {name: environment[name] for name in ("devices", "driver", "cpu", "cores", "versions")}
    Path(output).parent.mkdir(parents=True, exist_ok=True)
    Path(output).write_text(json.dumps({"date": str(date.today()), "machine": machine} | figures, indent=1) + "\n")
