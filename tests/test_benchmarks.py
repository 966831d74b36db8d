import importlib
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT

from ignite_bench import RunConfig


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_the_published_tables_come_from_the_stored_figures(script):
    tables = script("tables")
    pages = [page.read_text() for page in tables.PAGES]
    assert [tables.regenerated(page) for page in pages] == pages
    assert set(re.findall(r"<!-- (\w+) -->", pages[0])) == {*tables.TABLES, "end"}


def test_a_paired_ratio_worked_out_on_paper(script):
    # Logarithms of 1 and 1.2: the mean is 1.1, its standard error 0.1, and Student's factor 12.706.
    assert script("tables").paired_ratio([math.e, 5 * math.e**1.2], [1, 5]) == "3.00 (0.84 to 10.70)"


def test_an_operators_time_leaves_out_those_that_it_calls(script):
    spans = [("aten::mm", 20, 30), ("aten::copy_", 20, 10), ("aten::linear", 0, 60), ("aten::add_", 60, 5)]
    events = [{"cat": "cpu_op", "name": name, "ts": start * 1e6, "dur": length * 1e6} for name, start, length in spans]
    seconds = script("operators").seconds_by_kind([*events, {"name": "process_name"}])
    assert list(seconds.values()) == [20, 0, 5, 10, 30]


def test_the_gpu_suite_plans_every_precision_and_count_with_options_that_we_take(script, monkeypatch):
    suite = script("gpu_suite")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(suite, "has_tf32", lambda _: True)
    monkeypatch.setattr(suite, "has_half_hardware", lambda *_: True)
    sides = suite.plan(torch.device("cuda", 0), short=False)
    configs = [RunConfig(**side.options) for side in sides.values() if isinstance(side, suite.Ours)]
    assert len(sides) == 2 * (4 * 4 + 8)
    assert {config.precision for config in configs} == {"fp32", "tf32", "amp-fp16", "amp-bf16"}
    assert {config.nproc_per_node for config in configs} == {None, *range(1, 9)}


@pytest.mark.slow
def test_the_short_gpu_suite_runs_and_makes_its_table(script):
    line = [sys.executable, ROOT / "benchmarks/gpu_suite.py", "--short", "--rounds=1", "--output=gpu.json"]
    subprocess.run(line, check=True, timeout=900)
    rows = script("tables").gpu(json.loads(Path("gpu.json").read_text())).splitlines()[2:]
    assert len(rows) >= 4
    assert all(re.fullmatch(r"\| squeezenet1_1, fp32: .* \| 1 \| [\d,]+ \| [\d.]* \| [\d,]+ \|", row) for row in rows)
