"""A run that makes no progress is ended and shows where it stood."""

import ctypes
import re
import signal
import time
from functools import partial

import pytest
import torch
from support import ROOT, command

import ignite_bench
from ignite_bench import RunError, Workload
from ignite_bench.launch import supervisor

QUICK = {"batch_size": 2, "device": "cpu", "threads": 1, "quiet": True}


def stands_still(how):
    if how == "in a library":  # which hears no signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
    if how == "with the interpreter's lock":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
        ctypes.PyDLL(None).sleep(1000)
    while True:
        try:  # noqa: SIM105
            time.sleep(1000)
        except Exception:
            pass


class Rows(torch.utils.data.Dataset):
    def __init__(self, hangs):
        self.hangs = hangs

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return stands_still("") if self.hangs and index > 8 else torch.ones(1)


def hanging(where: str = "", how: str = ""):
    def loss(model, batch):
        return stands_still(how) if where == "model" else model(batch).mean()

    if where == "factory":
        stands_still(how)
    return Workload(torch.nn.Linear(1, 1), Rows(where == "data"), loss)


@pytest.mark.parametrize("where", ["factory", "model", "data"])
def test_a_run_in_this_process_raises_with_its_stack(where):
    with pytest.raises(
        RunError, match=r"(?s)no progress for 0.5 s.*raise --timeout.*test_hangs.py:\d+ in stands_still"
    ):
        ignite_bench.run(workload=partial(hanging, where), timeout=0.5, **QUICK)
    assert signal.getsignal(signal.SIGURG) == signal.SIG_DFL


def test_steps_that_together_take_longer_than_the_timeout_are_progress():
    def slow(model, batch):
        time.sleep(0.1)
        return model(batch).mean()

    workload = Workload(torch.nn.Linear(1, 1), Rows(False), slow, test_data=Rows(False))
    assert ignite_bench.run(workload=workload, timeout=2, max_epochs=3, **QUICK).status == "completed"


@pytest.mark.slow
def test_a_sweep_names_the_side_that_hangs_and_goes_on(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "tests/experiments")
    sides = [{"where": "data"}, {"where": "nowhere"}]
    comparison = ignite_bench.sweep(workload="test_hangs:hanging", args=sides, timeout=3, repeats=2, **QUICK)
    assert [[run.status for run in row.side.runs] for row in comparison.rows] == [["failed"], ["completed"] * 2]
    assert re.search(r"(?s)where=data hung.*in stands_still", capsys.readouterr().err)


@pytest.mark.slow
def test_the_command_ends_a_run_that_hangs_in_a_library(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}/tests:{ROOT}/tests/experiments")
    arguments = "--args=where=model how='in a library'"
    done = command("run", "--workload=test_hangs:hanging", arguments, "--batch_size=2", "--timeout=2")
    assert (done.returncode, "in stands_still" in done.stderr) == (1, True)


@pytest.mark.slow
def test_a_supervisor_ends_a_rank_in_which_no_python_runs(monkeypatch, capfd):
    monkeypatch.syspath_prepend(ROOT / "tests/experiments")
    monkeypatch.setattr(supervisor, "GRACE_SECONDS", 0.5)
    args = {"where": "model", "how": "with the interpreter's lock"}
    with pytest.raises(RunError, match="no progress"):
        ignite_bench.run(workload="test_hangs:hanging", args=args, timeout=3, backend="gloo", nproc_per_node=1, **QUICK)
    assert "in stands_still" in capfd.readouterr().err


def test_a_factory_that_computes_for_long_is_no_hang():
    def preparing():
        end = time.monotonic() + 3.5
        while time.monotonic() < end:
            torch.ones(200, 200).sum()
        return hanging()

    assert ignite_bench.run(workload=preparing, timeout=2, **QUICK).status == "completed"
