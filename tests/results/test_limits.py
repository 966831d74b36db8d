"""MFU, and whether the host kept a GPU busy. The GPU is simulated, so each figure can be worked out on paper."""

from functools import partial

import made_up
import pytest
import torch
import torchvision
import zoo
from queueing_device import QueueingDevice
from small_models import tiny
from support import texts, write_cifar
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import ignite_bench
from ignite_bench import compare, load
from ignite_bench.handlers import timers
from ignite_bench.machine import peak_rates
from ignite_bench.machine.peak_rates import published_peak
from ignite_bench.reports.summary import format_summary
from ignite_bench.results.faults import find_stragglers, straggler_notices
from ignite_bench.training.flops import FlopCounter
from ignite_bench.training.observation import HostWaits
from ignite_bench.workloads import worker_pool
from ignite_bench.workloads.vision.pipelines.transforms import PadAndCrop

H100 = "NVIDIA H100 80GB HBM3"


@pytest.fixture
def simulated(run, monkeypatch, tmp_path):
    """A run whose steps take `launching` seconds of the host, in 100 kernels that take `computing` of the GPU."""
    data = write_cifar(tmp_path, "cifar10", train=30 * 8).folder

    def simulated(launching, computing, loading=0.0, hook=None, **options):
        gpu = QueueingDevice()

        def step(*_):
            for _ in range(100):
                gpu.sleep(launching / 100)
                gpu.launch(computing / 100)

        def model(num_classes):
            layers = tiny(num_classes)
            for action in filter(None, (step, hook)):
                layers.register_forward_hook(action)
            return layers

        crop = PadAndCrop.__call__
        monkeypatch.setattr(PadAndCrop, "__call__", lambda *args: gpu.sleep(loading / 8) or crop(*args))
        monkeypatch.setattr(worker_pool, "perf_counter", lambda: gpu.host_time)
        monkeypatch.setattr(timers, "clock_for", lambda _: gpu)
        monkeypatch.setattr(peak_rates, "matrix_rate", lambda *_: 1e9)
        return run(model=model, dataset_path=data, **options)

    return simulated


@pytest.mark.parametrize(
    ("launching", "computing", "loading", "limit"),
    [
        (0.012, 0.004, 0, "launches"),
        (0.012, 0.011, 0, "launches"),
        (0.012, 0.013, 0, "device"),
        (0.012, 2, 0, "device"),
        (0.002, 0.004, 0.01, "input"),
        (0.002, 0.02, 0.01, "device"),  # the host waits for batches for half of the time, but the GPU does not
        (0.012, 0.004, 0.001, "launches"),
    ],
)
def test_the_limit_is_named(launching, computing, loading, limit, simulated):
    result = simulated(launching, computing, loading, resident_data=not loading, output="result.json")
    assert load("result.json").summary["limited_by"] == limit
    assert result.summary["median_step_seconds"] == pytest.approx(max(launching + loading, computing), rel=0.02)
    assert result.epochs[0]["loader_wait_seconds"] == pytest.approx(30 * loading)


def test_waiting_for_launches_comes_with_the_remedy(simulated, monkeypatch):
    monkeypatch.setattr("ignite_bench.runner.diagnosis.MOST_STEPS", 6)
    result = simulated(0.012, 0.004, diagnose=True)
    assert "the host: the GPU waited for kernel launches\n                 Try --cuda_graph" in format_summary(result)
    assert (result.diagnosis["verdict"], result.diagnosis["next"][:12]) == ("launch-bound", "--cuda_graph")
    assert "Try --batch_size 16" in format_summary(simulated(0.012, 0.004, fused_optimizer=False))
    assert simulated(0.004, 0.012, diagnose=True).diagnosis["verdict"] == "compute-bound"


@pytest.mark.parametrize(
    "options",
    [{"precision": "amp-fp16", "fused_optimizer": False}, {"hook": lambda _, inputs, y: (y.sum().item(), None)[1]}],
    ids=["stock fp16", "a model that reads a value"],
)
def test_steps_that_wait_for_the_gpu_give_no_verdict(options, simulated):
    result = simulated(0.012, 0.004, **options)
    assert result.summary["limited_by"] is None
    assert "cannot tell" in format_summary(result)


@pytest.mark.parametrize(
    ("operation", "waits"),
    [
        (lambda y: y[y > 0], True),
        (lambda y: y.clone().__setitem__(y > 0, 0), False),
        (lambda y: y.clone().index_put_((y[:, 0] > 0,), y[0]), True),
        (lambda y: y.argmax(1).unique(), True),
        (lambda y: y.argmax(1).bincount(), True),
        (lambda y: y.repeat_interleave(torch.ones(len(y), dtype=torch.long), 0), True),
        (lambda y: y.repeat_interleave(torch.ones(len(y), dtype=torch.long), 0, output_size=len(y)), False),
        (lambda y: y[y.argmax(0)], False),
        (lambda y: y.where(y > 0, 0).masked_fill(y > 1, 1), False),
    ],
    ids=["mask", "masked fill", "masked assignment", "unique", "bincount", "repeats", "sized", "numbers", "where"],
)
def test_an_operator_that_must_count_on_the_host_leaves_the_limit_open(operation, waits, simulated):
    result = simulated(0.012, 0.004, hook=lambda _, inputs, y: (operation(y.detach()), None)[1], epoch_length=8)
    assert result.summary["limited_by"] == (None if waits else "launches")


@pytest.mark.skipif(torch.__version__ < "2.11", reason="fake CUDA tensors need a driver there")
@pytest.mark.parametrize(
    ("operation", "waits"),
    [
        (lambda x: x.cpu(), True),
        (lambda x: x.copy_(torch.ones(4)), True),
        (lambda x: x.copy_(torch.ones(4), non_blocking=True), False),
        (lambda x: torch.ones(4).to(x.device, non_blocking=True), False),
        (lambda x: x.half() * torch.ones(()), False),
        (lambda x: torch.ones(4).sum(), False),
    ],
)
def test_copies_that_block_are_told_from_those_that_do_not(operation, waits):
    with FakeTensorMode(), HostWaits((on_gpu := torch.empty(4, device="cuda:0")).device) as found:
        operation(on_gpu)
    assert bool(found.for_values) == waits


def test_an_optimizer_that_reads_values_counts_too():
    def reads(optimizer):
        make = zoo.case(optimizer=optimizer).make
        return ignite_bench.run(workload=make, batch_size=8, device="cpu", quiet=True).arithmetic["model_reads_values"]

    assert reads(partial(zoo.Custom, zoo.with_history))
    assert not reads(torch.optim.SGD)


def test_a_cpu_has_no_such_verdict(run):
    result = run(model=tiny)
    assert "limited_by" not in result.summary
    assert "Limited by" not in format_summary(result)


def test_a_rank_whose_gpu_waited_for_its_host_is_no_straggler():
    def rank(seconds, backlog):
        return {"device": "cuda:0", "host": "a", "solo_step_seconds": [seconds] * 5, "solo_backlog_seconds": backlog}

    ranks = [rank(0.01, 0.015)] * 3 + [rank(0.02, 0.0002), rank(0.02, 0.03)]
    assert find_stragglers(ranks) == [4]
    no_sync, slow = texts(straggler_notices(ranks))
    assert "Rank 3 (cuda:0 on a) is held back by its host, not by its GPU" in no_sync
    assert "Rank 4 (cuda:0 on a) is a straggler" in slow


@pytest.mark.parametrize("warmup_steps", [0, 1])
def test_mfu_is_torchs_count_times_the_throughput_over_the_published_peak(warmup_steps, run, monkeypatch):
    monkeypatch.setattr(peak_rates, "device_name", lambda device: H100)
    result = run(model="resnet18", stock=True, warmup_steps=warmup_steps, epoch_length=2)
    with FlopCounterMode(display=False) as reference:
        torchvision.models.resnet18(num_classes=10)(torch.zeros(8, 3, 32, 32)).sum().backward()
    rate = 2 * reference.get_total_flops() / sum(result.step_seconds)
    assert (result.summary["model_flops_per_second"], result.summary["mfu"]) == pytest.approx((rate, rate / 67e12))
    assert "of 67.0 TFLOP/s, the H100 SXM's published fp32 peak" in format_summary(result)


def test_arithmetic_that_lowering_skips_is_not_counted_to_hfu(run):
    def on_one_pixel():
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(3, 10, 3, padding=1), nn.Flatten())

    plain, lowered = (
        run(model=on_one_pixel, lower_convs=on).arithmetic["hardware_flops_per_sample"] for on in (False, True)
    )
    # The library computes the output and the weight's gradient for nine taps. Lowering computes those and the input's
    # gradient, for the one tap that meets the pixel.
    assert (plain, lowered) == (2 * 2 * 3 * 10 * 9, 3 * 2 * 3 * 10)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "amp-bf16", "emulate": False}, "the bf16 matrix rate measured here"),
        ({"precision": "amp-bf16", "emulate": True}, "the fp32 matrix rate measured here"),
    ],
)
def test_a_device_that_is_not_in_the_table_gets_a_measured_rate_and_says_so(options, words, run):
    assert words in format_summary(run(model=tiny, **options))


def test_the_measured_rate_is_the_products_operations_over_its_time(run, monkeypatch):
    gpu = QueueingDevice()
    monkeypatch.setattr(peak_rates, "clock_for", lambda _: gpu)
    monkeypatch.setattr(torch, "mm", lambda *_: gpu.launch(4))
    monkeypatch.setattr(nn.functional, "conv2d", lambda *_: gpu.launch(2))
    assert peak_rates.matrix_rate("fp32", torch.device("cpu")) == 2 * 64**3 / 2


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")  # in the first look at the model
@pytest.mark.parametrize("use_reentrant", [None, False, True])
def test_recomputed_activations_are_not_counted(use_reentrant, run):
    class Checkpointed(nn.Sequential):
        def forward(self, rows):
            if use_reentrant is None:
                return super().forward(rows)
            return torch.utils.checkpoint.checkpoint(super().forward, rows, use_reentrant=use_reentrant)

    model = nn.Sequential(nn.Flatten(), nn.Linear(3072, 5), Checkpointed(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 10)))
    assert run(model=model).arithmetic["flops_per_sample"] == 2 * (2 * 3072 * 5 + 3 * 5 * 7 + 3 * 7 * 10)


@pytest.mark.parametrize(
    ("name", "words"),
    [("flex attention", "flex_attention"), ("cond", "count"), ("LBFGS", "computes the loss several times")],
)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_step_that_cannot_be_counted_in_full_gets_no_mfu_and_the_reason(name, words):
    result = ignite_bench.run(workload=zoo.CASES[name].make, batch_size=8, device="cpu", quiet=True)
    assert result.summary["mfu"] is None
    assert any("no MFU" in text and words in text for text in result.warnings)


def test_a_run_survives_a_count_that_does_not_fit(run, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(FlopCounter, "__torch_dispatch__", too_large)
    monkeypatch.setattr("ignite_bench.runner.diagnosis.MOST_STEPS", 6)
    result = run(model=tiny, diagnose=True)
    assert (result.status, result.summary["mfu"]) == ("completed", None)
    assert result.warnings == ["There is no MFU, as an uncompiled step does not fit in memory."]
    assert (result.diagnosis["share_of_matrix_rate"], "FLOP/s" in format_summary(result)) == (None, False)


@pytest.mark.parametrize(
    ("name", "number_type"),
    [(f"{H100} MIG 1g.10gb", "fp16"), ("NVIDIA H100 NVL", "fp16"), ("NVIDIA L40", "fp16"), ("Tesla T4", "bf16")],
)
def test_a_similar_name_or_a_missing_type_gets_no_published_peak(name, number_type):
    assert published_peak(name, number_type) is None


def amp_against(full="fp32", speeds=(104, 105, 106), half_types=("float16",), summary=None, **options):
    machine = {"devices": [{"name": "GPU", "half_types": list(half_types)}]}
    halves = made_up.repeats(*speeds, environment=machine, precision="amp-fp16", loss_scale="dynamic", **options)
    for result in halves:
        result.summary |= summary or {}
    return compare(made_up.repeats(99, 100, 101, environment=machine, precision=full), halves).verdict


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ({"summary": {"limited_by": "launches"}}, "waited for the host to launch"),
        ({"summary": {"limited_by": "input"}}, "waited for input"),
        ({"fields": {"diagnosis": {"verdict": "input-bound", "findings": []}}}, "waited for input"),
        ({"full": "tf32"}, "TF32 already uses"),
        ({"half_types": ()}, "has no float16 hardware"),
        ({"summary": {"limited_by": "device"}}, "do not show why"),
    ],
)
def test_little_gain_from_amp_gets_the_cause_that_the_data_support(case, cause):
    causes = ["to launch", "for input", "TF32", "hardware", "do not show why"]
    verdict = amp_against(**case)
    assert cause in verdict
    assert sum(words in verdict for words in causes) == 1


@pytest.mark.parametrize(
    "case",
    [
        {"speeds": (190, 200, 210), "summary": {"limited_by": "launches"}},
        {"batch_size": 3, "summary": {"limited_by": "launches"}},
        {"speeds": (60, 105, 170)},
    ],
    ids=["a large gain", "other work", "only noise"],
)
def test_nothing_is_explained_where_no_small_gain_was_shown(case):
    assert " gain over " not in amp_against(**case)


def test_a_gain_that_was_shown_is_not_called_none():
    assert "only a small gain" in amp_against(speeds=(111, 112, 113))
    assert "little or no gain" in amp_against(speeds=(99, 100, 101))
