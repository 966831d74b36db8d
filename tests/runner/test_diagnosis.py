"""--diagnose, --trace, --tensorboard and --target_accuracy."""

import json
import time
from pathlib import Path

import pytest
import torch
import torchvision
from small_models import pause, tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from ignite_bench import ConfigError, ResultFileError
from ignite_bench.kernels.lowering import lowered_conv2d
from ignite_bench.options.config import StoredOptions
from ignite_bench.reports.summary import format_summary
from ignite_bench.results.diagnosis import Means, Parts, diagnose
from ignite_bench.runner import diagnosis
from ignite_bench.training.flops import FlopCounter
from ignite_bench.workloads.vision.pipelines.resident import ResidentPipeline


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(diagnosis, "SECONDS_PER_PART", 0.5)


def flops_of(function, *tensors):
    with FlopCounter(torch.nn.Identity()) as counter:
        function(*(tensor.requires_grad_() for tensor in tensors)).sum().backward()
    return counter.flops.hardware


def test_a_plain_resnet_is_counted_as_torch_counts_it():
    model, images = torchvision.models.resnet18(), torch.zeros(2, 3, 32, 32)
    with FlopCounterMode(display=False) as reference:
        model(images).sum().backward()
    assert flops_of(lambda: model(images)) == reference.get_total_flops()


def test_only_what_is_executed_is_counted():
    def lowered(pixels, weight):
        return lowered_conv2d(pixels, weight, None, (1, 1), (1, 1))

    # Forward and two gradients, at 2 operations per multiplication. On one pixel, only the middle tap works.
    assert flops_of(lowered, torch.ones(5, 7, 1, 1), torch.ones(11, 7, 3, 3)) == 3 * 2 * 5 * 7 * 11
    depthwise = flops_of(lambda x, w: functional.conv2d(x, w, groups=8), torch.ones(1, 8, 5, 5), torch.ones(8, 1, 3, 3))
    assert depthwise == 3 * 2 * 8 * 9 * 9
    assert flops_of(functional.scaled_dot_product_attention, *torch.ones(3, 1, 2, 5, 8)) == 7 * 2 * 2 * 5 * 5 * 8


@pytest.mark.parametrize(
    ("seconds", "verdict", "predicted_seconds", "flag"),
    [
        ((4, 3.9, 1, 1), "input-bound", 1, "--num_workers 4"),
        ((4, 0.1, 4, 1), "communication-bound", 1, "--sync fp16"),
        ((4, 3, 4, 1), "communication-bound", 3, "--sync fp16"),  # then the loader is the limit
        ((1, 0.1, 1, 1), "compute-bound", 0.5, "--precision amp"),
        ((1, 0.1, 1, 1, 0.2), "compute-bound", 0.5, "--precision amp"),
        ((1, 0.1, 1, 1, 0.4), "wait-bound", 0.6, "--profile"),
        ((4, 3.9, 1, 1, 0.4), "input-bound", 1, "--num_workers 4"),
        (
            (1.5, 0.01, 1, 1),
            "compute-bound",
            1.5 * 0.51 / 1.01,
            "--precision amp",
        ),  # the machine slowed, not the loader
    ],
)
def test_verdicts(seconds, verdict, predicted_seconds, flag):
    names = "run_seconds", "loader_seconds", "resident_seconds", "solo_seconds", "blocked_seconds"
    named = dict(zip(names, seconds, strict=False))
    config = dict.fromkeys(("emulate", "stock", "resident_data", "sync_bn"))
    config |= {"global_batch_size": 12, "backend": "nccl", "sync": "allreduce", "num_workers": 2, "precision": "fp32"}
    means = Means(cores=8, has_half_hardware=True, data_can_be_resident=False)
    found = diagnose(Parts(**named, flops_per_step=50, matrix_flops_per_second=100), StoredOptions(config), means)
    assert (found["verdict"], found["share_of_matrix_rate"]) == (verdict, 0.5)
    assert found["predicted_samples_per_second"] == pytest.approx(12 / predicted_seconds)
    assert found["next"].startswith(flag)


@pytest.mark.parametrize(("loader_seconds", "matrix_rate"), [(1.5, 100), (0.1, 25)])
def test_no_ceiling_is_below_what_was_measured(loader_seconds, matrix_rate):
    times = {"run_seconds": 1, "loader_seconds": loader_seconds, "resident_seconds": 1, "solo_seconds": 1}
    config = dict.fromkeys(("emulate", "backend", "stock"), True) | {"global_batch_size": 12, "sync_bn": False}
    means = Means(cores=8, has_half_hardware=True, data_can_be_resident=True)
    found = diagnose(
        Parts(**times, flops_per_step=50, matrix_flops_per_second=matrix_rate), StoredOptions(config), means
    )
    assert found["predicted_samples_per_second"] >= 12
    assert found["matrix_flops_per_second"] >= found["achieved_flops_per_second"]


def sleepy(num_classes):
    model = tiny(num_classes)
    model.register_forward_hook(lambda *_: pause(0.05))
    return model


@pytest.mark.alone
def test_a_slow_loader_is_found_and_the_run_is_unchanged(run, monkeypatch):
    plain = run(model=sleepy, diagnose=True, evaluate="end")
    finish = ResidentPipeline._resize
    monkeypatch.setattr(ResidentPipeline, "_resize", lambda *args: time.sleep(0.15) or finish(*args))
    slowed, undiagnosed = run(model=sleepy, diagnose=True), run(model=tiny, evaluate="end")
    assert (plain.diagnosis["verdict"], slowed.diagnosis["verdict"]) == ("wait-bound", "input-bound")
    assert plain.diagnosis["blocked_seconds"] >= 0.045
    assert slowed.diagnosis["loader_seconds"] >= 0.15
    assert slowed.diagnosis["resident_seconds"] >= 0.05
    assert (plain.step_losses, plain.metrics) == (undiagnosed.step_losses, undiagnosed.metrics)
    assert "Diagnosis: input-bound" in format_summary(slowed)


def test_a_step_that_computes_is_not_called_waiting(run):
    assert run(model="resnet18", threads=1, diagnose=True).diagnosis["verdict"] == "compute-bound"


def test_the_loader_alone_is_timed_on_new_images_also_with_short_epochs(run, monkeypatch):
    seen, batches = [], ResidentPipeline.batches
    monkeypatch.setattr(ResidentPipeline, "batches", lambda self, plan: seen.append(repr(plan)) or batches(self, plan))
    run(model=sleepy, diagnose=True, epoch_length=1, warmup_steps=0)
    assert len(set(seen)) >= 1 + diagnosis.ROUNDS


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
def test_resume_replaces_only_the_jobs_own_trace(name, run):
    job = {"model": tiny, "trace": name, "checkpoint_dir": "saved", "resume": True}
    Path(name).write_text("mine")
    with pytest.raises(ResultFileError, match="Choose another --trace"):
        run(**job)
    Path(name).unlink()
    run(**job)
    first = Path(name).read_bytes()
    with pytest.raises(ResultFileError, match="Choose another --trace"):
        run(**job | {"checkpoint_dir": "another"})
    assert run(max_epochs=2, **job).warnings == []
    assert Path(name).read_bytes() != first


def test_the_trace_holds_extra_steps_that_are_not_in_the_result(run):
    result = run(model=tiny, trace="deep/trace.json")
    names = [event.get("name", "") for event in json.loads(Path("deep/trace.json").read_text())["traceEvents"]]
    assert (names.count("aten::nll_loss_forward"), len(result.step_seconds)) == (3, 5)
    assert "Trace deep/trace.json" in " ".join(str(result).split())
    with pytest.raises(ResultFileError, match="Choose another --trace"):
        run(model=tiny, trace="deep/trace.json")


@pytest.mark.parametrize("evaluate", ["epoch", "end"])
def test_tensorboard_reads_back_the_results_figures(evaluate, run):
    result = run(model=tiny, max_epochs=2, evaluate=evaluate, tensorboard="curves")
    events = EventAccumulator("curves").Reload()
    for tag, expected in {
        "speed/epoch_seconds": [epoch["seconds"] for epoch in result.epochs],
        "test/loss": [epoch["test"]["loss"] for epoch in result.epochs if "test" in epoch],
    }.items():
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(expected)
    assert events.Scalars("train/loss")[0].value == pytest.approx(result.step_losses[0])


def test_the_run_stops_at_the_first_evaluation_that_reaches_the_target(run):
    options = {"model": tiny, "dataset_path": None, "num_classes": 4, "epoch_length": 8, "max_epochs": 5, "lr": 0.1}
    accuracies = [epoch["test"]["accuracy"] for epoch in run(evaluate="epoch", **options).epochs]
    target = max(accuracies[:3])
    epochs = accuracies.index(target) + 1
    reached = run(target_accuracy=target, evaluate=None, **options)
    assert (reached.status, len(reached.epochs), reached.summary["epochs_to_accuracy"]) == ("completed", epochs, epochs)
    assert reached.summary["seconds_to_accuracy"] == pytest.approx(sum(reached.step_seconds))
    assert "reached after" in format_summary(reached)


def test_a_target_that_is_not_reached_or_cannot_be(run):
    missed = run(model=tiny, target_accuracy=1, evaluate=None)
    assert missed.summary["seconds_to_accuracy"] is None
    assert "not reached" in format_summary(missed)
    assert "--evaluate epoch" in run(model=tiny, target_accuracy=0.01, evaluate="end").warnings[0]
    with pytest.raises(ConfigError, match=r"write 0\.75"):
        run(target_accuracy=75)
