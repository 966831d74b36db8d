"""The examples, on random weights."""

import importlib
import os
from pathlib import Path

import pytest
import torch
from small_workloads import plain_loop
from support import ROOT, command

import ignite_bench

EXAMPLES = {"language_model": "tokens/s", "detector": "images/s", "segmenter": "images/s"}
STEPS = 3


@pytest.fixture(params=EXAMPLES)
def example(request, monkeypatch):
    if request.param == "language_model":
        pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module(request.param)


def test_it_runs_inference(example):
    options = {"batch_size": 1, "epoch_length": 2, "warmup_steps": 1, "device": "cpu", "quiet": True}
    result = ignite_bench.run(workload=example.small, inference=True, **options)
    assert (len(result.epochs[0]["latency_seconds"]), f"{result.unit}/s") == (2, EXAMPLES[example.__name__])


@pytest.mark.slow
def test_a_sweep_over_precisions_and_ranks_has_a_plain_loops_losses_and_a_report(example):
    counts = "1,2" if example.__name__ == "language_model" else "2"  # each process takes seconds to start
    flags = ["--precision=fp32,amp", "--backend=gloo", f"--nproc_per_node={counts}", "--repeats=1", "--turns=false"]
    flags += ["--batch_size=4", f"--epoch_length={STEPS}", "--warmup_steps=1", "--device=cpu", "--threads=1"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = command("sweep", f"--workload=examples.{example.__name__}:small", *flags, "--output=out", env=environment)
    assert done.returncode == 0, done.stderr
    results = ignite_bench.compare("out").results
    assert {(each.config["precision"], each.world_size) for each in results} == {
        (precision, int(ranks)) for precision in ("fp32", "amp-bf16") for ranks in counts.split(",")
    }

    def with_channels_innermost():  # dropout draws its mask in memory order
        workload = example.small()
        workload.model.to(memory_format=torch.channels_last)
        return workload

    for result in results:
        # Emulation stands in where a CPU lacks bf16, on which plain autocast would take minutes.
        is_half = result.config["precision"] != "fp32"
        half_type = torch.bfloat16 if is_half and not result.emulated else None
        expected = plain_loop(with_channels_innermost, 4, steps=STEPS, ranks=result.world_size, half_type=half_type)
        assert result.step_losses == pytest.approx(expected, rel=0.03 if is_half else 2e-3)
    ignite_bench.report("out", output="report.html")
    assert EXAMPLES[example.__name__] in Path("report.html").read_text()
