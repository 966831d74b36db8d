import pytest
from made_up import result
from support import ROOT

import ignite_bench
from ignite_bench import compare, load


def test_a_printed_result_is_its_summary_on_one_screen(run):
    made = run(model="small_models:tiny", max_epochs=2, evaluate="end")
    summary = str(made).partition("\n\nWarning: ")[0].splitlines()
    assert summary[0].startswith("small_models:tiny, fp32, batch 8")
    assert any(line.split()[:1] == ["Throughput"] for line in summary)
    assert len(summary) <= 24
    assert max(map(len, summary)) <= 100
    assert "cifar100" not in str(made)  # the default recipe's name, though the data is CIFAR-10


@pytest.mark.parametrize("name", ["interrupted", "own-engine", "ranks"])
def test_a_released_result_prints(name):
    stored = load(ROOT / f"tests/fixtures/release-0.1.0/{name}.json")
    assert "Throughput" in str(stored)
    assert "None" not in str(stored)


def test_the_result_of_ones_own_loop_prints():
    recorder = ignite_bench.record([[1, 2, 3]] * 20, "cpu", batch_size=len, tags={"version": "old"})
    for _ in recorder:
        pass
    text = str(recorder.result())
    assert text.startswith("Your own loop")
    assert "version=old" in text
    assert "None" not in text


@pytest.mark.parametrize(
    ("kind", "path", "name"),
    [("folders", "/d/birds", "birds"), ("folders", "/d/birds/train", "birds/train"), ("cifar10", "/d/x", "cifar10")],
)
def test_a_dataset_goes_by_its_name_and_not_by_its_format(kind, path, name):
    assert f", on {name}, " in compare(result(100, dataset=kind, dataset_path=path)).title()
