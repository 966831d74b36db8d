"""Against a stand-in, as Apex needs a GPU. test_gpu.py has the tests for the real one."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, run_here
from torch import nn

from ignite_bench import ConfigError, DeviceError
from ignite_bench.cli.main import main
from ignite_bench.machine import apex_install

pytestmark = pytest.mark.skipif(importlib.util.find_spec("apex") is not None, reason="a real apex is installed")


@pytest.fixture(autouse=True)
def _forget_apex():
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "apex"]:
        del sys.modules[name]


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/stand_ins")
    monkeypatch.setattr(apex_install, "_will_use_cuda", lambda config: True)


def small_model():
    return nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 10))


@pytest.fixture
def measure(tiny_cifar, stand_in):
    """In this process, which the stand-in does not harm."""
    quick = {"dataset_path": tiny_cifar, "model": small_model, "batch_size": 8, "max_epochs": 2, "device": "cpu"}
    return lambda **options: run_here(quiet=True, momentum=0.9, **quick | options)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "NVIDIA Apex is not installed"),
        (["apex/README.md"], "NVIDIA Apex is not installed"),
        (["apex/__init__.py"], "not NVIDIA's"),
        (["apex/__init__.py", "apex/optimizers/__init__.py"], "without apex.amp"),
        (["apex/__init__.py", "apex/optimizers/__init__.py", "apex/amp/__init__.py"], "only on a CUDA device"),
    ],
)
def test_each_obstacle_has_its_message_and_offers_the_counterpart(files, message, monkeypatch, capsys):
    for name in files:
        Path("site", name).parent.mkdir(parents=True, exist_ok=True)
        Path("site", name).write_text("raise SystemExit('imported too early')")
    monkeypatch.syspath_prepend(Path("site").absolute())
    assert main(["apex", "--opt", "O2", "--device", "cpu", "--backend", "nccl"]) == 2
    errors = capsys.readouterr().err
    assert message in errors
    assert "run --precision amp-o2" in errors
    assert not Path("runs").exists()


def test_apex_sgd_needs_the_extension_but_not_amp(stand_in, run, monkeypatch):
    monkeypatch.setattr(apex_install, "apex_state", lambda: apex_install.ApexState.WITHOUT_AMP)
    monkeypatch.setattr(apex_install, "has_cuda_extensions", lambda: False)
    with pytest.raises(DeviceError, match=r"(?s)amp_C.*--optimizer sgd"):
        run(optimizer="apex_sgd")


@pytest.mark.learning
@pytest.mark.parametrize(("level", "counterpart"), list(enumerate(["fp32", "amp-fp16", "amp-o2", "amp-o3"])))
@pytest.mark.parametrize("optimizer", ["sgd", "apex_sgd"])
def test_each_level_learns_as_its_counterpart_does(level, counterpart, optimizer, seed, measure):
    apex = measure(precision=f"apex-o{level}", optimizer=optimizer, seed=seed)
    native = measure(precision=counterpart, seed=seed)
    assert apex.step_losses == pytest.approx(native.step_losses, rel=0.01)
    assert apex.skipped_steps == native.skipped_steps
    assert (apex.config["precision"], apex.emulated) == (f"apex-o{level}", False)


@pytest.mark.learning
def test_warm_up_is_undone_and_skipped_steps_are_counted(seed, measure, monkeypatch):
    monkeypatch.setattr(
        "ignite_bench.workloads.vision.classifiers.cross_entropy",
        lambda *args, **options: 20 * nn.functional.cross_entropy(*args, **options),
    )
    cold, warm = (measure(precision="apex-o2", warmup_steps=steps, lr=1e-3, seed=seed) for steps in (0, 9))
    assert (warm.step_losses, warm.skipped_steps) == (cold.step_losses, cold.skipped_steps)
    assert 0 < warm.skipped_steps < 9


def test_o1_survives_the_steps_that_do_not_end_in_scale_loss(measure, monkeypatch):
    monkeypatch.setattr("ignite_bench.runner.diagnosis.SECONDS_PER_PART", 0.01)
    result = measure(precision="apex-o1", diagnose=True, trace="trace.json", max_epochs=1)
    assert result.diagnosis["flops_per_step"] > 0
    assert Path("trace.json").stat().st_size > 0


@pytest.mark.parametrize(
    ("options", "cuda", "said", "unsaid"),
    [
        ({"precision": "apex-o1"}, "13.0", "needs no compiled extension", "--cuda_ext"),
        ({"optimizer": "apex_sgd"}, "13.0", "--cuda_ext", "25.04"),
        ({"precision": "apex-o1", "optimizer": "apex_sgd"}, "12.8", "25.04", "compute_70"),
        ({"precision": "apex-o1", "optimizer": "apex_sgd"}, "13.0", "compute_70", "no compiled"),
    ],
)
def test_the_advice_builds_with_this_cuda(options, cuda, said, unsaid, run, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(DeviceError, match=said) as raised:
        run(**options)
    assert unsaid not in str(raised.value)


def test_options_that_apex_cannot_take_are_refused(measure):
    with pytest.raises(ConfigError, match=r"--compile .* run --precision amp-fp16"):
        measure(precision="apex-o1", compile=True)


def test_apex_runs_in_a_child_process(stand_in, run):
    class DefinedInANotebook(nn.Linear):
        def forward(self, images):
            assert images.dtype == torch.float16 or "apex" not in sys.modules
            return super().forward(images.flatten(1))

    result = run(precision="apex-o2", model=lambda num_classes: DefinedInANotebook(3072, num_classes))
    assert (result.status, result.world_size, result.config["backend"]) == ("completed", 1, None)
    assert "apex" not in sys.modules
