import pytest

from ignite_bench.results.statistics import summarise


def epoch(seconds, samples, complete=True):
    return {"seconds": seconds, "samples": samples, "complete": complete}


def test_throughput_is_samples_over_time_and_only_whole_epochs_make_the_mean():
    summary = summarise([epoch(1, 100), epoch(3, 100), epoch(6, 50, complete=False)], list(range(1, 22)), 100)
    assert summary == {
        "samples_per_second": 25,
        "mean_epoch_seconds": 2,
        "stdev_epoch_seconds": pytest.approx(2**0.5),
        "median_step_seconds": 11,
        "p95_step_seconds": 20,
        "shortened": False,
        "estimated_full_epoch_seconds": None,
    }


def test_a_shortened_epoch_gets_an_estimate_for_the_full_one():
    summary = summarise([epoch(2, 100)], [2], 1000)
    assert (summary["shortened"], summary["estimated_full_epoch_seconds"]) == (True, 20)
    assert summary["stdev_epoch_seconds"] is None
