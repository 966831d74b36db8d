import re
from pathlib import Path

import pytest
import torch
from support import write_photos

from ignite_bench.cli.main import main
from ignite_bench.experiments.doctor.qualification import bus_bandwidth

pytestmark = pytest.mark.alone


def test_the_machine_and_a_dataset_are_described(tiny_cifar, capsys):
    assert main(["doctor", str(tiny_cifar), "--device", "cpu"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    for expected in (f"torch {torch.__version__}", "Shared memory", "Apex", "fp32 in hardware", "tf32 no:"):
        assert expected in printed
    for expected in ("gloo available", "cifar10, Python pickles", "Train 40 images", "Test 13 images"):
        assert expected in printed
    assert "FAULT" not in printed


def test_deep_finds_every_broken_image(capsys):
    root = write_photos(Path("data"), per_class=20)
    for name in ("cat/1.jpg", "dog/1.jpg"):
        (root / name).write_bytes((root / name).read_bytes()[:900])
    assert main(["doctor", "data", "--deep"]) == 2
    assert re.findall(r"FAULT +Cannot read (\S+): .*truncated", capsys.readouterr().out) == [
        "data/cat/1.jpg",
        "data/dog/1.jpg",
    ]


def test_the_doctor_downloads_nothing(capsys):
    assert main(["doctor", "cifar100"]) == 2
    assert "cifar100 does not exist" in capsys.readouterr().out
    assert list(Path().iterdir()) == []


def test_nccl_without_a_gpu_offers_the_doctor_on_gloo(capsys):
    assert main(["doctor", "--backend", "nccl", "--device", "cpu"]) == 2
    assert "ignite_bench doctor --backend=gloo" in capsys.readouterr().err


def test_bus_bandwidth_is_nccl_tests():
    assert bus_bandwidth(10**9, seconds=0.5, ranks=8) == 3.5e9
    assert bus_bandwidth(10**9, seconds=0.5, ranks=2) == 2e9


@pytest.mark.slow
def test_two_gloo_ranks_measure_their_rates(capfd):
    exit_code = main(["doctor", "--backend", "gloo", "--nproc_per_node", "2"])
    printed = capfd.readouterr().out
    assert exit_code == ("of the others' rate" in printed)  # a busy machine may really have a slow core
    assert "wrong" not in printed
    assert [float(rate.replace(",", "")) > 0 for rate in re.findall(r"([\d.,]+) GFLOP/s", printed)] == [True] * 2
    assert [float(rate) > 0 for rate in re.findall(r"bus bandwidth (\S+) GB/s", printed)] == [True] * 3
