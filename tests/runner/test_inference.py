import time

import numpy as np
import pytest
import torch
from small_models import tiny
from torch import nn

import ignite_bench
from ignite_bench import ConfigError, Workload, compare


def test_it_runs_the_forward_pass_alone_in_evaluation_mode_even_at_batch_1(run, capsys):
    calls, model = [], nn.Sequential(nn.Flatten(), nn.Linear(3072, 10), nn.BatchNorm1d(10))
    model.register_forward_hook(lambda own, _, output: calls.append((own.training, output.requires_grad)))
    job = {"model": model, "batch_size": 1, "max_epochs": 2, "phases": True, "evaluate": "epoch", "log_every": 20}
    result = run(inference=True, quiet=False, output="r.json", **job)
    assert (set(calls), result.config["lower_convs"]) == ({(False, False)}, False)
    assert result.epochs[0]["test"] == result.epochs[1]["test"]
    assert (result.step_losses, list(result.phases), result.status) == ([], ["data", "forward"], "completed")
    assert result.arithmetic["flops_per_sample"] == 2 * 3072 * 10
    latencies = [seconds for epoch in result.epochs for seconds in epoch["latency_seconds"]]
    assert len(latencies) == 80
    assert result.summary["latency_seconds"]["p99"] == pytest.approx(np.percentile(latencies, 99))
    assert "Latency        p50" in capsys.readouterr().out
    assert ignite_bench.load("r.json") == result
    assert ignite_bench.run(**result.config | {"model": model, "output": None}).status == "completed"


@pytest.mark.alone
def test_latency_leaves_out_the_wait_for_data_and_throughput_does_not():
    slow_data = lambda samples: time.sleep(0.1) or torch.stack(samples)  # noqa: E731
    predict = lambda model, batch: time.sleep(0.01) or model(batch)  # noqa: E731
    workload = Workload(nn.Linear(2, 2), [torch.ones(2)] * 5, predict, collate=slow_data, predict=predict)
    result = ignite_bench.run(workload=workload, inference=True, batch_size=1, warmup_steps=0, device="cpu", quiet=True)
    assert 0.01 <= result.summary["latency_seconds"]["p50"] < 0.1
    assert result.summary["samples_per_second"] < 1 / 0.11


def test_it_compares_with_its_latency_and_is_other_work_than_training(run):
    training, inference = run(model=tiny), run(model=tiny, inference=True, precision="amp-o2", diagnose=True)
    comparison = compare(training, inference)
    assert "latency p99" in str(comparison)
    assert "inference against training" in comparison.check(fail_if_slower=5).reasons[0]
    ignite_bench.report(comparison, output="report.html")


@pytest.mark.parametrize("option", [{"lr": 0.1}, {"accumulate": 2}, {"target_accuracy": 0.5}, {"sync": "fp16"}])
def test_training_options_are_refused(option, run):
    with pytest.raises(ConfigError, match=f"--{next(iter(option))} applies to training, not to --inference"):
        run(inference=True, **option)
