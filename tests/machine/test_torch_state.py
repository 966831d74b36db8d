"""A run uses its own settings, and leaves the caller's as it found them."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from ignite_bench import RunError

PROBE = """
import torch
from ignite_bench import RunConfig
from ignite_bench.machine.torch_state import torch_state

backends = torch.backends
GETTERS = [
    "backends.cuda.matmul.allow_tf32", "backends.cudnn.allow_tf32", "torch.get_float32_matmul_precision()",
    "backends.fp32_precision", "backends.cuda.matmul.fp32_precision", "backends.cudnn.fp32_precision",
    "backends.cudnn.conv.fp32_precision", "backends.cudnn.rnn.fp32_precision", "backends.mkldnn.matmul.fp32_precision",
]

def read(getter):
    try:
        return eval(getter)
    except RuntimeError:
        return "raises"

for setting in [
    "pass",
    "torch.set_float32_matmul_precision('medium')",
    "backends.cudnn.allow_tf32 = False",
    "backends.cudnn.conv.fp32_precision = 'tf32'",
    "backends.cuda.matmul.fp32_precision = 'ieee'",
    "backends.fp32_precision = 'tf32'",
]:
    exec(setting)
    before = list(map(read, GETTERS))
    for precision in ("fp32", "tf32"):
        on = precision == "tf32"
        with torch_state(RunConfig(threads=1), torch.device("cpu"), tf32=on):
            assert (backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32) == (on, on), setting
            assert (backends.cudnn.conv.fp32_precision == "tf32") == on, setting
            assert backends.mkldnn.matmul.fp32_precision in ("none", "ieee"), setting
        assert list(map(read, GETTERS)) == before, (setting, before, list(map(read, GETTERS)))
"""


def test_tf32_follows_the_precision_whichever_switches_the_caller_used():
    # In a process of its own: torch offers no way back from a mix of the two sets of switches.
    done = subprocess.run([sys.executable, "-c", PROBE], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_fp32_is_recorded_with_tf32_off(run):
    assert run(epoch_length=1).environment["tf32"] == {"matmul": False, "cudnn": False}


def test_threads_and_random_state_come_back_even_after_a_failure(run):
    threads, random_state = torch.get_num_threads(), torch.get_rng_state()
    with pytest.raises(RunError) as raised:
        run(threads=threads + 1, lr=1e29)
    assert raised.value.result.environment["threads"] == threads + 1
    assert torch.get_num_threads() == threads
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("precision", ["fp32", "amp-bf16"])
def test_the_callers_modes_do_not_reach_the_run(mode, precision, run):
    options = {
        "model": lambda: nn.Sequential(nn.Flatten(), nn.Linear(3072, 10)),
        "precision": precision,
        "emulate": False,
    }
    with mode():
        inside = run(**options)
    assert inside.step_losses == run(**options).step_losses
