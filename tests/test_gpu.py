"""What only a CUDA device can show."""

import gc
import os
import time
from pathlib import Path

import pytest
import torch
import torchvision
from ignite.engine import Engine
from small_models import tiny
from small_workloads import plain_loop, tagging
from support import command, epoch_of, feed_for, learner_for, resolved, write_photos

import ignite_bench
from ignite_bench import OutOfMemory, load
from ignite_bench.cli.main import main
from ignite_bench.handlers import EpochTimer
from ignite_bench.machine.apex_install import ApexState, apex_state, has_cuda_extensions
from ignite_bench.options.precisions import PRECISIONS

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


def test_the_timer_counts_the_work_not_its_launch():
    engine = Engine(lambda engine, batch: torch.cuda._sleep(200_000_000))  # cycles: at least 50 ms
    timer = EpochTimer(CUDA).attach(engine)
    start = time.perf_counter()
    engine.run([([0], [0])] * 4)
    assert min(timer.step_seconds) > 0.05
    assert timer.epochs[0].seconds < time.perf_counter() - start


@pytest.mark.parametrize("precision", ["fp32", "tf32", "amp-fp16", "amp-bf16", "amp-o2"])
def test_each_precision_starts_from_the_cpus_loss(precision, run):
    if precision == "tf32" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("no TF32 before Ampere")
    result = run(model="resnet18", device="cuda", precision=precision, evaluate="end")
    expected = run(model="resnet18", epoch_length=1).step_losses[0]
    assert result.step_losses[0] == pytest.approx(expected, rel=1e-4 if precision == "fp32" else 0.05)
    assert result.environment["tf32"]["cudnn"] == (precision == "tf32")
    assert result.summary["peak_memory_bytes"] > 2 * 4 * 11e6  # weights and gradients


@pytest.mark.parametrize("stock", [True, False])
def test_batches_equal_the_cpus(stock, tiny_cifar):
    on_gpu, on_cpu = (
        epoch_of(feed_for(device, dataset_path=tiny_cifar, batch_size=8, stock=stock, num_workers=0), 1)
        for device in (CUDA, torch.device("cpu"))
    )
    torch.testing.assert_close(on_gpu, on_cpu, check_device=False)


@pytest.mark.parametrize("precision", ["fp32", "amp-fp16", "amp-o2"])
def test_a_tuned_step_never_waits_for_the_device(precision, tiny_cifar):
    options = {"dataset_path": tiny_cifar, "model": "resnet18", "batch_size": 8, "precision": precision}
    config, workload = resolved(CUDA, **options)
    step = learner_for(workload.model(), config, CUDA).step
    batches = iter(feed_for(CUDA, **options))
    step(None, next(batches))
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [step(None, batch)["loss"] for batch in batches]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses).isfinite().all()


@pytest.mark.parametrize("sync", ["allreduce", "fp16", "powersgd", "partial"])
def test_nccl_uses_every_gpu(sync, run):
    options = {"dataset_path": None, "model": "resnet18", "epoch_length": 4, "warmup_steps": 3, "evaluate": "end"}
    result = run(backend="nccl", device=None, precision="amp", sync=sync, phases=True, **options)
    assert [rank["device"] for rank in result.ranks] == [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    assert result.metrics["test"]["samples"] == 10_000
    assert sum(result.phases.values()) == pytest.approx(sum(result.step_seconds) / 4, rel=0.25)


def test_sync_bn_gives_the_loss_of_one_device_at_the_global_batch(run):
    options = {"dataset_path": None, "model": "resnet18", "epoch_length": 1, "batch_size": None}
    options["global_batch_size"] = 8 * torch.cuda.device_count()
    together = run(backend="nccl", device=None, sync_bn=True, **options)
    assert together.step_losses == pytest.approx(run(device="cuda", **options).step_losses, rel=1e-3)


def test_photographs_copied_beside_compute_arrive_whole(tmp_path):
    options = {"dataset_path": write_photos(tmp_path / "photos", per_class=16), "batch_size": 4, "num_workers": 0}
    on_gpu = []
    for [counted] in feed_for(CUDA, **options):
        on_gpu.append(counted.batch)
        torch.cuda._sleep(200_000_000)  # so that the next copy runs ahead
    torch.testing.assert_close(on_gpu, epoch_of(feed_for(**options)), check_device=False)


@pytest.mark.parametrize("level", range(4))
@pytest.mark.parametrize("optimizer", ["sgd", "apex_sgd"])
def test_real_apex_follows_its_counterpart(level, optimizer, run):
    if apex_state() is not ApexState.WITH_AMP or (optimizer == "apex_sgd" and not has_cuda_extensions()):
        pytest.skip("needs NVIDIA Apex with amp")
    options = {"model": "resnet18", "device": "cuda", "epoch_length": 3, "lr": 0.001}
    options |= {"loss_scale": 128} if level in (1, 2) else {}
    native = run(precision=PRECISIONS[f"apex-o{level}"].counterpart, **options)
    apex = run(precision=f"apex-o{level}", optimizer=optimizer, **options)
    assert apex.step_losses == pytest.approx(native.step_losses, rel=0.1)


def test_nvml_finds_the_gpu(run):
    pytest.importorskip("pynvml")
    [gpu] = run(dataset_path=None, device="cuda", max_epochs=100, max_time=3).telemetry
    assert min(gpu["samples"]["sm_clock_mhz"]) > 0
    assert "throttle_bits" in gpu["samples"]
    assert gpu["energy_from"] == "energy counter"


@pytest.mark.parametrize("precision", ["fp32", "amp-fp16", "amp-o2"])
def test_a_resumed_run_follows_the_unbroken_one(precision, run):
    options = {"model": "small_models:tiny", "device": "cuda", "precision": precision, "momentum": 0.9}
    run(checkpoint_dir="saved", **options)
    resumed = run(checkpoint_dir="saved", resume=True, max_epochs=2, **options)
    assert resumed.step_losses == pytest.approx(run(max_epochs=2, **options).step_losses, rel=1e-2)


def test_a_full_gpu_is_reported_and_emptied(run):
    def greedy(num_classes):
        """A large batch would not do: some kernels refuse 2^31 elements before a large GPU is full."""
        model, held = torchvision.models.resnet50(num_classes=num_classes), []

        def take_everything(module, inputs, logits):
            while logits.is_cuda:
                held.append(torch.empty(2**30, dtype=torch.uint8, device=logits.device))

        model.register_forward_hook(take_everything)
        return model

    before = torch.cuda.memory_allocated()
    with pytest.raises(OutOfMemory, match="on the GPU") as raised:
        run(model=greedy, device="cuda")
    gc.collect()
    assert raised.value.status == "out_of_memory"
    assert torch.cuda.memory_allocated() < before + 2**27  # cuBLAS keeps its workspaces


def test_diagnosis_and_trace_see_the_gpu(run):
    options = {
        "recipe": "synthetic-resnet50",
        "model": None,
        "dataset_path": None,
        "batch_size": 256,  # enough that no GPU waits for launches
        "epoch_length": 20,
    }
    found = run(device="cuda", precision="amp", warmup_steps=5, diagnose=True, trace="trace.json", **options).diagnosis
    assert (found["verdict"], found["flops_per_step"]) == ("compute-bound", pytest.approx(256 * 24.3e9, rel=0.01))
    assert 0 < found["share_of_matrix_rate"] < 1
    assert '"kernel"' in Path("trace.json").read_text()


def test_the_doctor_passes_the_gpus(capfd):
    assert main(["doctor", "--backend", "nccl"]) == 0
    assert capfd.readouterr().out.count("GFLOP/s") == 2 * torch.cuda.device_count()


def test_the_backlog_tells_a_busy_gpu_from_one_that_waits_for_launches(run):
    def slowed(delay):
        def factory(num_classes):
            model = tiny(num_classes)
            model.register_forward_hook(lambda module, inputs, logits: delay() if logits.is_cuda else None)
            return model

        return run(model=factory, dataset_path=None, device="cuda", epoch_length=40).summary["limited_by"]

    assert slowed(lambda: torch.cuda._sleep(50_000_000)) == "device"
    assert slowed(lambda: time.sleep(0.02)) == "launches"


def test_mfu_is_against_a_peak_that_matrix_products_come_near(run):
    result = run(model="resnet18", device="cuda", precision="amp", diagnose=True)
    assert 0.3 < result.diagnosis["matrix_flops_per_second"] / result.arithmetic["peak_flops_per_second"] < 1.1
    assert 0 < result.summary["mfu"] < 1


@pytest.mark.parametrize("options", [{}, {"sync": "fp16"}, {"sync_bn": True}], ids=str)
def test_a_graph_holds_nccls_messages(options, run):
    options = options | {"backend": "nccl", "device": None, "dataset_path": None, "epoch_length": 6, "timeout": 60}
    options |= {"model": "resnet18", "lr": 1e-4, "diagnose": True, "trace": "trace.json", "overwrite": True}
    assert run(cuda_graph=True, **options).step_losses == pytest.approx(run(**options).step_losses, rel=1e-2)


@pytest.mark.parametrize("options", [{}, pytest.param({"compile": True}, marks=pytest.mark.slow)], ids=str)
def test_a_captured_steps_memory_is_counted_and_given_back(options, run):
    options = options | {"model": "resnet18", "device": "cuda", "lr": 1e-4, "image_size": 448}
    eager = run(**options)
    gc.collect()
    before = torch.cuda.memory_allocated()
    graphed = run(cuda_graph=True, **options)
    gc.collect()
    assert graphed.step_losses == pytest.approx(eager.step_losses, rel=1e-2)
    assert graphed.summary["peak_memory_bytes"] > 0.6 * eager.summary["peak_memory_bytes"]
    assert torch.cuda.memory_allocated() < before + 2**27  # cuBLAS keeps a workspace for each stream


def test_the_asynchronous_allocator_has_a_peak_too(tiny_cifar):
    variables = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    done = command("fp32", tiny_cifar, "8", "1", "--model=resnet18", "--output=result.json", env=variables)
    assert done.returncode == 0, done.stderr
    assert load("result.json").summary["peak_memory_bytes"] > 2 * 4 * 11e6


@pytest.mark.slow
def test_cuda_graphs_keep_every_steps_loss_and_their_memory_is_counted(run):
    options = {"model": "resnet18", "device": "cuda", "lr": 0, "warmup_steps": 4}
    options |= {"image_size": 448}  # so that activations are most of the memory
    graphed, eager = run(compile="reduce-overhead", **options), run(**options)
    assert graphed.step_losses == pytest.approx(eager.step_losses, rel=1e-3)
    assert graphed.summary["peak_memory_bytes"] > 0.6 * eager.summary["peak_memory_bytes"]


@pytest.mark.parametrize("precision", ["fp32", "amp-bf16"])
def test_a_users_workload_learns_what_a_plain_loop_does_on_the_cpu(precision):
    result = ignite_bench.run(
        workload=tagging, batch_size=2, accumulate=2, precision=precision, device="cuda", quiet=True
    )
    assert result.step_losses == pytest.approx(plain_loop(tagging, 4), rel=1e-4 if precision == "fp32" else 0.05)


def test_record_and_latency_count_the_work_not_its_launch():
    def work(model=None, batch=None):
        torch.cuda._sleep(200_000_000)  # cycles: at least 50 ms

    recorder = ignite_bench.record([torch.ones(1)] * 4, "cuda", warmup_steps=1)
    for _ in recorder:
        work()
    assert recorder.result().phases["step"] > 0.05
    workload = ignite_bench.Workload(torch.nn.Linear(1, 1), [torch.ones(1)] * 4, work)
    result = ignite_bench.run(workload=workload, inference=True, batch_size=1, device="cuda", quiet=True)
    assert result.summary["latency_seconds"]["p50"] > 0.05
