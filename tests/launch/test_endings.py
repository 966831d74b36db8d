"""Runs that end badly, with real processes, signals and limits."""

import gc
import os
import re
import resource
import signal
import threading
import time
import weakref
from functools import partial
from multiprocessing.synchronize import SemLock
from pathlib import Path

import psutil
import pytest
import torch
from small_models import hungry, scripted, tiny
from support import is_alive, wait_until, write_photos

from ignite_bench import BenchError, DataError, OutOfMemory, RunError, compare, load
from ignite_bench.cli.main import main
from ignite_bench.common.errors import smaller_batch
from ignite_bench.common.signals import ECHO_SECONDS
from ignite_bench.launch.failures import Failure, blame

# After 2 steps of warm-up and one epoch, and a few more steps that each fill a log window.
IN_EPOCH_2 = {
    "AT_STEP_7": "time.sleep(3)",
    "AT_STEP_8": "time.sleep(1)",
    "AT_STEP_10": "Path('there').touch(); time.sleep(10_000)",
}
TWO_RANKS = ["--backend=gloo", "--nproc_per_node=2"]
WORKERS = ["--resident_data=false", "--num_workers=1"]
slow = pytest.mark.slow


def family_of(process):
    assert wait_until(Path("there").exists, seconds=200), process.communicate()
    return [child.pid for child in psutil.Process(process.pid).children(recursive=True)]


@pytest.mark.parametrize(
    ("sent", "flags"),
    [
        (signal.SIGINT, WORKERS),
        pytest.param(signal.SIGTERM, [*TWO_RANKS, *WORKERS], marks=slow),
    ],
)
def test_a_signal_ends_everything_and_keeps_what_was_measured(sent, flags, launch):
    process = launch(*flags, variables=IN_EPOCH_2)
    family = family_of(process)
    os.killpg(process.pid, sent)
    printed, errors = process.communicate(timeout=60)
    result = load("result.json")
    assert (process.returncode, result.status) == (130, "interrupted")
    assert [(epoch["steps"], epoch["complete"]) for epoch in result.epochs] == [(5, True), (2, False)]
    assert result.summary["mean_epoch_seconds"] == result.epochs[0]["seconds"]
    assert "INTERRUPTED" in printed
    assert "images/s" in printed
    assert "Traceback" not in errors
    assert wait_until(lambda: not any(map(is_alive, family)), seconds=10)


def test_a_second_ctrl_c_ends_a_run_that_is_stuck_in_a_library(launch):
    # Locking a mutex twice blocks for good, and no signal interrupts it.
    lock = "import ctypes; mutex = ctypes.create_string_buffer(64); lock = ctypes.CDLL(None).pthread_mutex_lock"
    process = launch(variables={"AT_STEP_8": f"{lock}; lock(mutex); Path('there').touch(); lock(mutex)"})
    family_of(process)
    for _ in range(2):
        time.sleep(0.5)
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
    assert process.wait(timeout=30) == 130
    assert (load("result.json").status, len(load("result.json").epochs)) == ("running", 1)


@slow
@pytest.mark.parametrize(
    ("action", "status", "message"),
    [
        ("os.kill(os.getpid(), 9)", "failed", "Rank 1 on .*killed by signal 9"),
        ("torch.empty(2**50)", "out_of_memory", "Try --global_batch_size 4"),
        ("torch.nn.functional.dropout = lambda x, *_: x * float('nan')", "diverged", "not finite at step 6"),
    ],
)
def test_trouble_on_one_rank_stops_all_and_keeps_the_epochs_before(action, status, message, run, monkeypatch):
    monkeypatch.setenv("AT_STEP_8", f"if os.environ['RANK'] == '1': {action}")
    options = {"batch_size": None, "global_batch_size": 8, "warmup_steps": 2, "max_epochs": 9, "backend": "gloo"}
    with pytest.raises(RunError, match=message):
        run(model=scripted, output="result.json", **options)
    result = load("result.json")
    assert (result.status, result.epochs[0]["complete"]) == (status, True)
    assert re.search(message, result.error)
    assert len(result.epochs) <= 2
    assert compare(result).to_dicts()[0]["samples_per_second"] is None


def test_a_rank_that_the_kernel_killed_for_memory_is_called_that():
    error = blame([Failure.died(1, "host", -signal.SIGKILL, False, smaller_batch(64, None))], 2, 60)
    assert error.status == "out_of_memory"
    assert "Rank 1 on host" in str(error)
    assert "Try --batch_size 32" in str(error)


def test_running_out_of_memory_under_a_real_limit(launch):
    limit = partial(resource.setrlimit, resource.RLIMIT_DATA, (4 * 2**30, 4 * 2**30))
    process = launch(variables={"AT_STEP_1": "torch.empty(2**30)"}, preexec_fn=limit)
    _, errors = process.communicate(timeout=200)
    result = load("result.json")
    assert (process.returncode, result.status, result.config["batch_size"]) == (1, "out_of_memory", 8)
    assert errors.splitlines()[-1].startswith(
        "Error: The run ran out of memory on the host. Try --global_batch_size 4."
    )


def test_a_run_whose_scaler_skips_many_steps_carries_a_warning(run):
    options = {"model": tiny, "precision": "amp-fp16", "emulate": True}
    assert any("skipped 5 of 5 steps" in warning for warning in run(loss_scale=1e20, **options).warnings)
    assert not any("skipped" in warning for warning in run(loss_scale=8, **options).warnings)


def test_a_run_that_was_stopped_for_a_while_names_the_stall_and_its_cost(launch):
    process = launch("--max_epochs=3", variables={"AT_STEP_8": "os.kill(os.getpid(), 19)"})
    assert wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED, seconds=200)
    time.sleep(2)
    process.send_signal(signal.SIGCONT)
    printed, _ = process.communicate(timeout=200)
    result = load("result.json")
    [stall] = [each["figures"] for each in result.notices if each["code"] == "stall"]
    assert 1.5 < stall["seconds"] < sum(result.step_seconds)
    assert stall["rate_without"] == pytest.approx(120 / (sum(result.step_seconds) - stall["seconds"]))
    assert "Stalls cost" in printed


@pytest.mark.parametrize("delay", [0, pytest.param(0.5, marks=slow)])
def test_a_killed_loader_worker_is_called_that(delay, run, monkeypatch):
    newest = "max(multiprocessing.active_children(), key=lambda child: child._identity)"  # not a rank of the pool
    monkeypatch.setenv("AT_STEP_3", f"import multiprocessing; time.sleep({delay}); {newest}.kill()")
    with pytest.raises(RunError, match="A loader worker was killed by signal 9"):
        run(model=scripted, resident_data=False, num_workers=1, max_epochs=9)


@pytest.mark.parametrize("files", [5, pytest.param(14, marks=slow)])
def test_a_low_limit_on_open_files_gets_the_remedy(files, launch):
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (files, files))
    process = launch(*WORKERS, *TWO_RANKS, preexec_fn=limit)
    _, errors = process.communicate(timeout=200)
    assert (process.returncode in (1, 2), "ulimit -n" in errors, "Traceback" in errors) == (True, True, False), errors


def test_a_trace_that_cannot_be_written_fails_the_command_but_not_the_result(tiny_cifar, monkeypatch, capsys):
    monkeypatch.setenv("AT_STEP_3", "Path('folder').touch()")
    flags = ["--model=small_models:scripted", "--device=cpu", "--trace=folder/trace.json", "--output=result.json"]
    assert (main(["fp32", str(tiny_cifar), "8", "1", *flags]), load("result.json").status) == (1, "completed")
    assert "The trace was not written" in capsys.readouterr().err


def test_a_closed_output_does_not_cost_the_file(launch):
    reader, writer = os.pipe()
    os.close(reader)
    process = launch("--max_epochs=2", stdout=writer, stderr=writer)
    os.close(writer)
    assert (process.wait(timeout=200), load("result.json").status) == (0, "completed")


def test_a_disk_that_fills_up_costs_neither_the_summary_nor_the_last_checkpoint(launch):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    process = launch("--max_epochs=3", "--checkpoint_dir=saved", variables={"AT_STEP_8": limit})
    printed, errors = process.communicate(timeout=200)
    assert process.returncode == 1
    assert "over 3 epochs" in printed
    assert "checkpoint could not be written to saved: File too large" in printed
    assert errors.splitlines()[-1].startswith("Error: Cannot write result.json")
    assert sorted(map(str, Path().rglob("*"))) == ["result.json", "saved", "saved/epoch-1.pt"]
    assert (load("result.json").status, len(load("result.json").epochs)) == ("running", 1)


def test_an_unreadable_image_in_mid_run_keeps_the_epochs_before(run, monkeypatch):
    photos = write_photos(Path("photos"))
    monkeypatch.setenv("AT_STEP_3", "Path('photos/cat/0.jpg').write_text('spoiled')")
    with pytest.raises(DataError, match=r"0\.jpg"):
        run(dataset_path=photos, model=scripted, max_epochs=5, num_workers=0, output="result.json")
    assert (load("result.json").status, len(load("result.json").epochs)) == ("failed", 2)


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGHUP])
def test_python_gets_the_result_with_the_interruption(sent, run, monkeypatch):
    time.sleep(ECHO_SECONDS)
    monkeypatch.setenv("AT_STEP_8", f"os.kill(os.getpid(), {sent.value}); time.sleep(100)")
    with pytest.raises(KeyboardInterrupt) as raised:
        run(model=scripted, max_epochs=3)
    assert (raised.value.result.status, raised.value.result.epochs[0]["steps"]) == ("interrupted", 5)
    assert raised.type is KeyboardInterrupt  # only then does a script that does not catch it exit 130


def test_a_signal_that_a_library_swallows_still_ends_the_run(run, monkeypatch):
    time.sleep(ECHO_SECONDS)
    monkeypatch.setenv("AT_STEP_3", "try: os.kill(os.getpid(), 15); time.sleep(100)\nexcept KeyboardInterrupt: pass")
    with pytest.raises(KeyboardInterrupt) as raised:
        run(model=scripted, max_epochs=3)
    assert (raised.value.result.status, len(raised.value.result.epochs)) == ("interrupted", 1)


def test_a_failure_in_the_extra_steps_leaves_the_run_completed(run, monkeypatch):
    monkeypatch.setenv("AT_STEP_7", "torch.empty(2**50)")
    with pytest.raises(OutOfMemory):
        run(model=scripted, trace="trace.json", output="result.json")
    assert load("result.json").status == "completed"
    assert "after its measurement" in load("result.json").warnings[0]


def test_an_error_that_is_kept_does_not_keep_the_model(run):
    models = weakref.WeakSet()

    def build(num_classes):
        models.add(model := hungry(num_classes))
        return model

    with pytest.raises(OutOfMemory) as raised:
        run(model=build)
    gc.collect()
    assert (raised.value.result, len(models)) == (None, 0)


def test_a_failed_run_leaves_the_callers_own_error_alone(run):
    try:
        int("mine")
    except ValueError as own:
        with pytest.raises(OutOfMemory):
            run(model=hungry)
        assert own.__traceback__  # noqa: PT017


def test_a_run_that_measured_nothing_does_not_block_the_next_try(run):
    with pytest.raises(OutOfMemory):
        run(model=hungry, output="result.json")
    assert load("result.json").status == "out_of_memory"
    assert run(model=tiny, output="result.json") == load("result.json")
    assert [path.name for path in Path().iterdir()] == ["result.json"]


@slow
def test_workers_free_their_semaphores_without_the_garbage_collector(run):
    def semaphores():
        return sum(issubclass(type(each), SemLock) for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = semaphores()
        run(resident_data=False, num_workers=1)
        assert semaphores() == before
    finally:
        gc.enable()


@slow
def test_ten_runs_leave_nothing_behind(run, monkeypatch):
    def state():
        gc.collect()
        children = [c for c in psutil.Process().children(recursive=True) if "resource_tracker" not in str(c.cmdline())]
        return {
            "processes": children,
            "threads": {thread.name for thread in threading.enumerate()} - {"QueueFeederThread"},
            "signals": [signal.getsignal(number) for number in signal.valid_signals()],
            "hooks": [dict(hooks) for name, hooks in vars(torch.nn.modules.module).items() if name.endswith("_hooks")],
            "settings": (torch.get_num_threads(), torch.is_grad_enabled(), resource.getrlimit(resource.RLIMIT_AS)),
            "random": torch.get_rng_state().tolist(),
            "variables": dict(os.environ),
            "tensors": sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects()),
        }

    monkeypatch.setenv("AT_STEP_4", "raise KeyboardInterrupt")
    good = [{"checkpoint_dir": "saved", "resume": True}, {"stock": True, "num_workers": 1}, {"tensorboard": "curves"}]
    good += [{"precision": "amp-o2", "phases": True}, {"threads": 1}]
    bad = [{"model": hungry}, {"lr": 1e29, "momentum": 0.9}, {"batch_size": 99}, {"model": scripted}, {"model": "none"}]
    run(model=tiny, tensorboard="curves")  # whose imports may leave things for good
    before = state()
    for fine, failing in zip(good, bad, strict=True):
        assert run(model=tiny, **fine).status == "completed"
        with pytest.raises((BenchError, KeyboardInterrupt)):
            run(**failing)
    assert state() == before
