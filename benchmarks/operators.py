"""Which kinds of operator a step of each workload in peers.py spends its time in, from `--trace` on a CPU.

python benchmarks/operators.py PATH/cifar-100-python --output benchmarks/results/operators.json
"""

import json
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import fire
from contestants import Ours
from peers import native_works
from stored import store

from ignite_bench.runner.trace import TRACED_STEPS

KINDS = {
    "matrix products and convolutions": r"aten::(\w*mm_?|\w*convolution\w*)|mkldnn::_linear_pointwise",
    "batch norm": r"aten::\w*batch_norm\w*",
    "ReLU and sums": r"aten::(clamp_min_?|threshold_backward|add_?)",
    "copies and fills": r"aten::(copy_|fill_|zero_)",
    "the rest": r".*",
}


def seconds_by_kind(events: list[dict[str, Any]]) -> dict[str, float]:
    """An operator's time, less that of the operators that it calls. On a CPU, one thread calls them all."""
    microseconds: Counter[str] = Counter()
    callers: list[tuple[float, str]] = []
    for event in sorted((e for e in events if e.get("cat") == "cpu_op"), key=lambda e: (e["ts"], -e["dur"])):
        while callers and callers[-1][0] <= event["ts"]:
            callers.pop()
        kind = next(kind for kind, names in KINDS.items() if re.fullmatch(names, event["name"]))
        microseconds[kind] += event["dur"]
        if callers:
            microseconds[callers[-1][1]] -= event["dur"]
        callers.append((event["ts"] + event["dur"], kind))
    return {kind: microseconds[kind] / 1e6 for kind in KINDS}


def main(path: str, output: str | None = None) -> None:
    steps = {}
    for name, work in native_works().items():
        with tempfile.TemporaryDirectory() as scratch:
            trace = Path(scratch, "trace.json")
            figures = Ours(work.ours(str(path), steps=6).options | {"trace": str(trace)}).run(seed=0)
            totals = seconds_by_kind(json.loads(trace.read_text())["traceEvents"])
        steps[name] = {"hfu": figures["hfu"], "seconds": {kind: total / TRACED_STEPS for kind, total in totals.items()}}
        print(name, steps[name], flush=True)
    store(output, {"steps": steps}, on_cpu=True)


if __name__ == "__main__":
    fire.Fire(main)
