"""Limits, read from files laid out as each version of cgroups has them."""

from pathlib import Path

import pytest
from small_models import tiny

from ignite_bench.machine import cgroups


@pytest.fixture
def limit(monkeypatch):
    def limit(groups, files):
        Path("own").write_text(groups)
        for name, content in files.items():
            Path("root", name).parent.mkdir(parents=True, exist_ok=True)
            Path("root", name).write_text(content)
        monkeypatch.setattr(cgroups, "OWN_GROUPS", Path("own"))
        monkeypatch.setattr(cgroups, "HIERARCHIES", Path("root"))

    return limit


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/a/b\n", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "50000 100000\n"}, 0.5),
        ("0::/a\n", {"a/cpu.max": "max 100000\n"}, None),
        (
            "2:cpu,cpuacct:/docker/x\n",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400\n", "cpu,cpuacct/cpu.cfs_period_us": "100\n"},
            4,
        ),
        ("1:cpu:/\n0::/\n", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_the_quota_is_the_tightest_above_the_process(groups, files, quota, limit):
    limit(groups, files)
    assert cgroups.cpu_quota() == quota


def test_a_quota_is_recorded_and_decides_the_threads(limit, run):
    limit("0::/\n", {"cpu.max": "150000 100000\n"})
    result = run(model=tiny)
    assert (result.environment["cpu_quota"], result.environment["cores"], result.environment["threads"]) == (1.5, 1, 1)
    assert "too_many_threads" in [each["code"] for each in run(model=tiny, threads=2).notices]


def test_memory_is_what_the_limit_leaves_with_the_cache_given_back(limit):
    limit(
        "0::/a\n",
        {"a/memory.max": "1000\n", "a/memory.current": "900\n", "a/memory.stat": "anon 5\ninactive_file 300\n"},
    )
    assert cgroups.available_memory() == 400
