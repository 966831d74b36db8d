"""predict, against cases worked out on paper."""

import json

import numpy as np
import pytest
from made_up import folder_of, result
from torch import nn

from ignite_bench import ConfigError, predict
from ignite_bench.cli.main import main
from ignite_bench.comparison.step_model import Bucket, Conditions, StepModel, buckets_of, expected_largest
from ignite_bench.runner import diagnosis

MB = 10**6
IDEAL = Conditions(link_share=1, inner_bytes_per_second=10**9, hop_seconds=0, overlaps=True, waiting=1)
TWO_BUCKETS = StepModel(
    alone_seconds=1, buckets=[Bucket(50 * MB, 0.5), Bucket(50 * MB, 0.9)], jitter_seconds=0, ranks_per_node=1
)


@pytest.mark.parametrize(
    ("ranks", "link_gbps", "seconds"),
    [
        (1, 1, 1),
        (2, 4, 1.1),
        (2, 0.4, 2.6),
        (4, 4, 1.15),
    ],  # only the last bucket shows; both queue; 1.5 times the bytes
)
def test_communication_hides_behind_the_backward_pass(ranks, link_gbps, seconds):
    assert TWO_BUCKETS.seconds(ranks, link_gbps, IDEAL) == pytest.approx(seconds)


def test_within_a_node_the_link_does_not_count():
    model = StepModel(**vars(TWO_BUCKETS) | {"ranks_per_node": 2})
    assert (model.seconds(2, 1e-3, IDEAL), model.seconds(4, 0.4, IDEAL)) == pytest.approx((1.05, 3.6))


def test_the_link_for_an_efficiency():
    assert TWO_BUCKETS.link_for(0.9, 2, IDEAL) == pytest.approx(0.4 * 9, rel=2e-3)
    assert StepModel(**vars(TWO_BUCKETS) | {"jitter_seconds": 0.1}).link_for(0.9, 64, IDEAL) is None


@pytest.mark.parametrize("count", [2, 8, 1024])
def test_the_wait_for_the_slowest_matches_a_simulation(count):
    largest = np.random.default_rng(0).normal(size=(2000, count)).max(1)
    assert expected_largest(count) == pytest.approx(largest.mean(), abs=0.06)


def test_buckets_fill_as_ddps_do():
    sizes, ready = [2**19, 2**19, 20 * 2**20, 10 * 2**20, 4], [0.4, 0.5, 0.6, 0.7, 0.8]
    assert buckets_of(sizes, ready, None) == [(2**20, 0.5), (30 * 2**20, 0.7), (4, 0.8)]
    assert buckets_of(sizes, ready, 100) == [(sum(sizes), 0.8)]


def measured(ranks, step_seconds, sync="allreduce", **options):
    fields = {"world_size": ranks, "gradients": {"bytes": [100 * MB], "ready": [0.9]} if ranks == 1 else None}
    fields |= {
        "ranks": [{"host": str(rank // 8)} for rank in range(ranks)] * (ranks > 1),
        "step_seconds": [step_seconds] * 4,
    }
    fields["epochs"] = [{"samples": 400 * ranks, "seconds": 4 * step_seconds}]
    made = result(
        100 * ranks / step_seconds, fields=fields, device="cuda:0", sync=sync if ranks > 1 else None, **options
    )
    made.summary["sync_bytes_per_step"] = MB
    return made


def test_measured_rows_are_called_that_and_their_loss_carries_over():
    alone, with_node = (predict(runs, ranks="1,8,64") for runs in (measured(1, 1), [measured(1, 1), measured(8, 1.1)]))
    assert [[row["measured"] for row in page.to_dicts()] for page in (alone, with_node)] == [
        [True, False, False],
        [True, True, False],
    ]
    node, cluster = with_node.to_dicts()[1:]
    assert cluster["efficiency"] < node["efficiency"] == pytest.approx(1 / 1.1)
    assert cluster["samples_per_second_low"] < cluster["samples_per_second"] < cluster["samples_per_second_high"]
    assert alone.to_dicts()[2]["efficiency"] > 0.95
    assert "No link gives 90%" in with_node.verdict


def test_compression_shortens_the_exchange():
    def lost(*runs, **options):
        return (
            1
            / predict(measured(1, 1), *runs, ranks=2, ranks_per_node=1, link_gbps=1, **options).to_dicts()[0][
                "efficiency"
            ]
            - 1
        )

    assert (lost(), lost(sync="fp16")) == pytest.approx((0.8 / 0.9, 0.4 / 0.9), rel=1e-3)
    assert lost(measured(8, 1.01, "powersgd")) < 0.03
    with pytest.raises(ConfigError, match="Add a result of it on 2 ranks"):
        lost(sync="powersgd")


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        ([result(100, fields={"given_options": {"lr": 1}})], {}, r"ignite_bench run --lr=1 --diagnose"),
        ([measured(1, 1), measured(8, 1, batch_size=7)], {}, "differ in batch_size"),
        ([result(100, status="failed")], {}, "none did"),
        ([measured(1, 1)], {"ranks": "8,x"}, "whole number"),
        ([measured(1, 1)], {"link": 5}, "Did you mean --link_gbps"),
    ],
)
def test_it_says_what_is_missing(runs, options, message):
    with pytest.raises(ConfigError, match=message):
        predict(runs, **options)


def test_from_a_diagnosed_run_on_the_command_line(run, monkeypatch, capsys):
    monkeypatch.setattr(diagnosis, "MOST_STEPS", 3)
    layers = nn.Sequential(nn.Flatten(), nn.Linear(3072, 5, bias=False), nn.Linear(5, 10, bias=False))
    diagnosed = run(model=layers, diagnose=True)
    assert diagnosed.gradients["bytes"] == [4 * 5 * 10, 4 * 3072 * 5]
    assert 0 < diagnosed.gradients["ready"][0] <= diagnosed.gradients["ready"][1] <= 1
    assert main(["predict", folder_of("runs", [diagnosed]), "--ranks=1,4096", "--json", "--output=a.html"]) == 0
    one, many = json.loads(capsys.readouterr().out)["rows"]
    assert (one["samples_per_second"], many["nodes"]) == (pytest.approx(diagnosed.summary["samples_per_second"]), 4096)


def test_a_prediction_says_when_its_results_are_unsteady():
    steady, stalled = measured(1, 1), measured(1, 1)
    steady.step_seconds, stalled.step_seconds = [1] * 8, [1] * 8
    stalled.summary["stalled_seconds"] = 2
    assert predict(steady).warnings == []
    assert "Stalls took up to 25%" in str(predict(stalled))
    assert "Very short" in str(predict(measured(1, 1)))


def test_the_chart_draws_a_predicted_point_hollow_and_with_its_range():
    prediction = predict(measured(1, 1), ranks="1,64", link_gbps=10)
    [axes] = prediction.plot().axes
    assert [tuple(fill) == (1, 1, 1, 1) for fill in axes.collections[0].get_facecolors()] == [False, True]
    ends = [prediction.to_dicts()[1][f"samples_per_second_{end}"] for end in ("low", "high")]
    assert axes.lines[-1].get_ydata() == pytest.approx([100 * rate / (64 * 100) for rate in ends])


def large_model(ranks=1, step_seconds=0.3, **options):
    """6 GB of gradients, all ready at the end of the step."""
    made = measured(ranks, step_seconds, **options)
    made.gradients = {"bytes": [6000 * MB], "ready": [1.0]}
    return made


def efficiency(*runs, **options):
    return predict(runs, **options).to_dicts()[-1]["efficiency"]


def test_the_rate_within_a_node_follows_the_card_or_the_option():
    h100 = large_model(environment={"devices": [{"name": "NVIDIA H100 80GB HBM3"}]})
    assert efficiency(h100, ranks=8) == pytest.approx(0.3 / (0.3 + 1.75 * 6 / 420), rel=1e-3)
    assert efficiency(large_model(), ranks=8, bus_bandwidth=100) == pytest.approx(
        0.3 / (0.3 + 1.75 * 6 / 100), rel=1e-3
    )
    assert predict(h100, ranks=64).to_dicts()[0]["link_gbps_for_90_percent"] == pytest.approx(3200, rel=0.05)


def test_between_two_nodes_the_gradients_cross_once():
    one_crossing = 6 * 8 / 90
    found = [efficiency(large_model(), ranks=ranks, bus_bandwidth=400) for ranks in (16, 24)]
    assert found == pytest.approx([0.3 / (0.3 + factor * one_crossing) for factor in (1, 2 * 23 / 24)], rel=1e-3)


def test_a_faster_link_never_gives_less_and_a_result_on_two_nodes_shows_its_own():
    runs = [large_model(), large_model(16, 0.3 + 6 * 8 / (0.9 * 25))]
    found = [efficiency(*runs, ranks=1024, link_gbps=link, bus_bandwidth=400) for link in (25, 100, 400, 1600)]
    assert found == sorted(found)
    assert efficiency(*runs, ranks=1024, bus_bandwidth=400) == pytest.approx(found[0], rel=3e-3)
    assert "fits links of 25 Gb/s" in " ".join(str(predict(runs, bus_bandwidth=400)).split())


def test_unlike_runs_do_not_calibrate():
    with pytest.raises(ConfigError, match="differ in stock"):
        predict([measured(1, 1, stock=True), measured(8, 0.3, stock=False)])
    alone, sharing = measured(1, 1, threads=8), measured(8, 8, threads=1)
    alone.config["device"] = sharing.config["device"] = "cpu"
    assert efficiency(alone, sharing, ranks=64) == efficiency(alone, ranks=64)
    assert "result on 8 ranks is left out" in " ".join(predict([alone, sharing]).warnings)
    assert "333% of the ideal" in " ".join(predict([measured(1, 1), measured(8, 0.3)]).warnings)
