import re
from itertools import combinations, product
from pathlib import Path

import ignite.distributed as idist
import pytest
import torch
from support import write_photos

from ignite_bench import RunConfig, load
from ignite_bench.cli.main import main
from ignite_bench.experiments.doctor import qualification, rates
from ignite_bench.experiments.doctor.links import judge_links, round_robin
from ignite_bench.experiments.doctor.qualification import bus_bandwidth, qualify
from ignite_bench.machine import peak_rates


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


def test_what_it_stores_compares_across_a_fleet(monkeypatch, capsys):
    monkeypatch.setattr(rates, "COPY_BYTES", 2**16)
    monkeypatch.setenv("IGNITE_BENCH_HOST", "node0")
    assert main(["doctor", str(write_photos(Path("data"))), "--device=cpu", "--output=fleet/"]) == 0
    [stored] = map(load, Path("fleet").iterdir())
    names = [figure["name"] for figure in stored.examination["figures"]]
    assert {"matrix products in fp32", "memory bandwidth"} < set(names)
    assert names[-1].startswith("reading the dataset")
    for number in range(1, 6):
        other = load(stored.path)
        other.run_id = other.host = f"node{number}"
        other.examination["facts"] = {
            other.host: stored.examination["facts"]["node0"] | {"cores": 99}
            if number == 5
            else stored.examination["facts"]["node0"]
        }
        for figure in other.examination["figures"]:
            factor = 0.5 if (number, figure["name"]) == (5, "memory bandwidth") else 1 + number / 1000
            figure.update(host=other.host, value=figure["value"] * factor)
        other.save(f"fleet/{number}.json")
    assert main(["compare", "fleet", "--by=host", "--fail_if_slower=5"]) == 3
    assert re.search(
        r"node5 is 50.\d% slower than its peers \(memory bandwidth.*cores 99", " ".join(capsys.readouterr().out.split())
    )
    assert main(["compare", "fleet"]) == 2


@pytest.mark.parametrize("count", [2, 3, 4, 7])
def test_in_a_round_robin_everyone_meets_everyone_once(count):
    rounds = list(round_robin(count))
    assert sorted(pair for pairs in rounds for pair in pairs) == list(combinations(range(count), 2))
    assert all(len({node for pair in pairs for node in pair}) == 2 * len(pairs) for pairs in rounds)


def test_a_slow_node_is_told_from_a_slow_path():
    def faults(is_slow):
        pairs = combinations(range(4), 2)
        return judge_links({pair: 10 if is_slow(pair) else 100 for pair in pairs}, "abcd", "cuda").faults

    assert faults(lambda pair: False) == []
    assert [fault[:28] for fault in faults(lambda pair: 2 in pair)] == ["c is slow with every partner"]
    assert [fault[:24] for fault in faults(lambda pair: pair == (1, 3))] == ["The path between b and d"]


def as_a_node(monkeypatch):
    monkeypatch.setenv("IGNITE_BENCH_HOST", f"node{idist.get_rank()}")
    monkeypatch.setattr(rates, "COPY_BYTES", 2**16)
    monkeypatch.setitem(peak_rates.MATRIX_SIDES, "cpu", (64, 64))
    monkeypatch.setattr(qualification, "SECONDS_PER_REPEAT", 0.001)
    return qualify(RunConfig(backend="gloo", device="cpu", output="doctor.json" if idist.get_rank() == 0 else None))


def test_two_nodes_measure_themselves_and_their_link(two_ranks):
    [sections, _] = two_ranks(as_a_node)
    figures = {(each["host"], each["name"]) for section in sections for each in section.figures if each["value"] > 0}
    assert figures >= set(product(("node0", "node1"), ("memory bandwidth", "link to its best partner")))


@pytest.mark.gpu
def test_each_gpu_is_measured_alone():
    main(["doctor", "--output=doctor.json"])
    figures = {(each["device"], each["name"]): each["value"] for each in load("doctor.json").examination["figures"]}
    for device in (f"cuda:{index}" for index in range(torch.cuda.device_count())):
        assert figures[device, "memory bandwidth"] > 0 < figures[device, "copies from the host"]
        assert figures[device, "matrix products in fp16"] > 0


@pytest.mark.slow
def test_two_gloo_ranks_measure_their_rates(capfd):
    exit_code = main(["doctor", "--backend", "gloo", "--nproc_per_node", "2"])
    printed = capfd.readouterr().out
    assert exit_code == ("of the others' rate" in printed)  # a busy machine may really have a slow core
    assert "wrong" not in printed
    assert [float(rate.replace(",", "")) > 0 for rate in re.findall(r"([\d.,]+) GFLOP/s", printed)] == [True] * 2
    assert [float(rate) > 0 for rate in re.findall(r"bus bandwidth (\S+) GB/s", printed)] == [True] * 3
