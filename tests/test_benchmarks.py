import json
import math
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from support import ROOT

from ignite_bench import RunConfig, load


def test_the_published_tables_come_from_the_stored_figures(script):
    tables = script("tables")
    pages = [page.read_text() for page in tables.PAGES]
    assert [tables.regenerated(page) for page in pages] == pages
    assert set(re.findall(r"<!-- (\w+) -->", "".join(pages))) == {*tables.TABLES, "end"}


def test_a_paired_ratio_worked_out_on_paper(script):
    # Logarithms of 1 and 1.2: the mean is 1.1, its standard error 0.1, and Student's factor 12.706.
    assert script("tables").paired_ratio([math.e, 5 * math.e**1.2], [1, 5]) == "3.00 (0.84 to 10.70)"


def test_an_operators_time_leaves_out_those_that_it_calls(script):
    spans = [("aten::mm", 20, 30), ("aten::copy_", 20, 10), ("aten::linear", 0, 60), ("aten::add_", 60, 5)]
    events = [{"cat": "cpu_op", "name": name, "ts": start * 1e6, "dur": length * 1e6} for name, start, length in spans]
    seconds = script("operators").seconds_by_kind([*events, {"name": "process_name"}])
    assert list(seconds.values()) == [20, 0, 5, 10, 30]


def test_the_gpu_races_have_every_side_and_only_options_that_we_take(script, monkeypatch):
    races = script("gpu_races")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 6)
    monkeypatch.setattr(races, "has_tf32", lambda _: True)
    monkeypatch.setattr(races, "has_half_hardware", lambda *_: True)
    planned = {name: race(torch.device("cuda", 0), False) for name, race in races.RACES.items()}
    ours = [side for sides in planned.values() for side in sides.values() if isinstance(side, races.Ours)]
    configs = [RunConfig(**side.options) for side in ours]
    assert tuple(planned) == script("gpu_suite").RACES
    assert {config.precision for config in configs} == {None, "fp32", "tf32", "amp", "amp-fp16", "amp-bf16", "amp-o2"}
    assert {config.nproc_per_node for config in configs} == {None, 1, 2, 4, 6}
    wanted = {"plain loop in tf32", "plain loop, channels-last", "timm's way", "--stock", "--compile", "--cuda_graph"}
    for race in ("cifar", "resnet50"):
        assert wanted < {name.partition(": ")[2] for name in planned[race]}


def test_gpu_ratios_are_against_timms_best_and_only_from_rounds_that_both_completed(script):
    def runs(*rates):
        done = {"status": "completed", "peak_memory_bytes": 2**20}
        return [done | {"samples_per_second": rate} if rate else {"status": "out of time"} for rate in rates]

    sides = {"default": runs(600, 9000), "timm's way": runs(300, 300), "timm's way, compiled": runs(400, None)}
    sides["--compile"] = runs(None, None)
    Path("gpu-a.json").write_text(json.dumps({"runs": {f"work: {name}": side for name, side in sides.items()}}))
    assert [row.split(" | ")[1:4] for row in script("tables").gpu(Path()).splitlines()[2:]] == [
        ["2", "4,800", "1.50 times timm's way, compiled"],
        ["2", "300", "0.75 times timm's way, compiled"],
        ["1", "400", ""],
        ["0", "out of time", ""],
    ]


def test_a_part_that_fails_or_hangs_does_not_stop_the_next(script):
    parts = {
        "fails": [["-c", "raise SystemExit(3)"], ["-c", "print('second command')"]],
        "hangs": [["-c", "import subprocess; subprocess.run(['sleep', '600'])"]],
        "passes": [["-c", "print('last part')"]],
    }
    with Path("log").open("w") as log:
        assert not script("gpu_suite").run_parts(parts, {"PATH": "/usr/bin:/bin"}, 0.05, log)
    expected = "second command.*last part.*fails: failed.*hangs: ran out of time.*passes: passed"
    assert re.search(expected, Path("log").read_text(), re.DOTALL)


def test_packed_wheels_are_unpacked_only_for_their_python(script):
    Path("pack/wheels").mkdir(parents=True)
    with zipfile.ZipFile("pack/wheels/small-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("small.py", "")
    Path("pack/python-version").write_text("3.1\n")
    with pytest.raises(SystemExit, match=r"is for Python 3\.1, .* make gpu-pack NODE_PYTHON=3\.1\d"):
        script("gpu_suite").unpack_wheels(Path("pack"), Path("site"))
    Path("pack/python-version").write_text("{}.{}\n".format(*sys.version_info))
    script("gpu_suite").unpack_wheels(Path("pack"), Path("site"))
    assert Path("site/small.py").exists()


@pytest.mark.slow
def test_the_short_gpu_suite_runs_and_makes_its_table(script):
    line = [sys.executable, ROOT / "benchmarks/gpu_suite.py", "--short", "--rounds=1", "--pack=none"]
    subprocess.run([*line, "--parts=smoke,tests,cifar"], check=True, timeout=900)
    assert load("gpu-results/smoke-amp.json").summary["mfu"] > 0
    assert "skipped" in Path("gpu-results/log.txt").read_text() or torch.cuda.is_available()
    rows = script("tables").gpu(Path("gpu-results")).splitlines()[2:]
    assert len(rows) >= 5
    assert all(re.match(r"\| resnet18 at 32 px, .* \| 1 \| [\d,]+ \|", row) for row in rows)
