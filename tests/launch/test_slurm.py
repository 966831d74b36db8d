"""Placing ranks under Slurm. The variables are those that Slurm 22.05 set for each command line.

It ran on one machine, so SECOND_NODE is derived from those by what srun's manual says of each variable.
"""

import os
import pty
import subprocess

import pytest
from support import texts

from ignite_bench import ConfigError, RunConfig
from ignite_bench.launch import placement
from ignite_bench.launch.placement import place, slurm_notices
from ignite_bench.launch.slurm import first_host

JOB = {"JOB_ID": 6, "NTASKS": 2, "CPUS_ON_NODE": 2, "NODEID": 0}
BATCH_SCRIPT = JOB | {"GTIDS": "0", "PROCID": 0, "LOCALID": 0}  # sbatch -n 2
STEP = JOB | {"STEP_ID": 0, "STEP_NODELIST": "vm", "STEP_NUM_NODES": 1, "STEP_NUM_TASKS": 2, "GTIDS": "0,1"}
FIRST_TASK, SECOND_TASK = (STEP | {"PROCID": task, "LOCALID": task} for task in (0, 1))  # srun -n 2
PTY = {"PTY_PORT": 38853}  # srun --pty
ONLY_TASK = FIRST_TASK | {"NTASKS": 1, "STEP_NUM_TASKS": 1, "GTIDS": "0"}  # srun --ntasks-per-node=1
SECOND_NODE = STEP | {"STEP_NODELIST": "n[1-2]", "STEP_NUM_NODES": 2}  # srun -N 2 --ntasks-per-node=1
SECOND_NODE |= {"NODEID": 1, "GTIDS": "1", "PROCID": 1, "LOCALID": 0}


@pytest.fixture
def placed(monkeypatch, visible_gpus):
    def placed(variables, gpus=0, **options):
        visible_gpus(gpus)
        for name in [name for name in os.environ if name.startswith("SLURM_")]:
            monkeypatch.delenv(name)
        for name, value in ({"TASK_PID": os.getpid()} | variables).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        config, where = place(RunConfig(**options))
        return config, where, " ".join(texts(slurm_notices(config, options)))

    return placed


@pytest.fixture
def task_process():
    """Starts a process, with a terminal or without, and gives its id."""
    started, (ours, theirs) = [], pty.openpty()

    def start(has_terminal):
        take_terminal = f"exec 3<>{os.ttyname(theirs)}; " * has_terminal
        line = ["sh", "-c", f"{take_terminal}echo; read never"]
        started.append(subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True))
        started[-1].stdout.readline()
        return started[-1].pid

    yield start
    for process in started:
        process.communicate()
    os.close(ours)
    os.close(theirs)


def test_each_task_is_a_rank(placed):
    _, where, warnings = placed(SECOND_TASK, gpus=2, backend="nccl")
    assert (where.world_size, where.ranks, where.first_local_rank, warnings) == (2, range(1, 2), 1, "")
    assert (where.master_addr, where.master_port) == ("vm", placed(FIRST_TASK, backend="gloo")[1].master_port)
    assert placed(SECOND_TASK, gpus=1, backend="nccl")[1].first_local_rank == 0
    with pytest.raises(ConfigError, match="differs from what torchrun or srun has started"):
        placed(SECOND_TASK, backend="gloo", nproc_per_node=3)


def test_one_task_a_node_starts_a_rank_for_each_gpu(placed):
    _, where, warnings = placed(SECOND_NODE, gpus=8, backend="nccl")
    assert (where.world_size, where.ranks, where.first_local_rank, where.master_addr) == (16, range(8, 16), 0, "n1")
    assert warnings == ""
    assert placed(ONLY_TASK, gpus=8, backend="nccl")[1].ranks == range(8)
    _, where, warnings = placed(SECOND_NODE, gpus=8, backend="nccl", nproc_per_node=1)
    assert (where.world_size, where.ranks, warnings) == (2, range(1, 2), "")
    assert placed(SECOND_NODE, backend="gloo")[1].world_size == 2


def test_gpus_that_stay_idle_are_named(placed):
    assert "8 GPUs, and they use 2. Start 1 or 8 tasks" in placed(SECOND_TASK, gpus=8, backend="nccl")[2]
    assert "8 GPUs, and they use 1. Add --backend nccl" in placed(ONLY_TASK, gpus=8)[2]
    assert placed(ONLY_TASK, gpus=8, device="cuda:3")[2] == ""


def test_a_batch_script_without_srun_starts_its_own_ranks(placed):
    assert placed(BATCH_SCRIPT, backend="gloo", nproc_per_node=3)[1].ranks == range(3)


def test_a_command_typed_in_an_interactive_shell_waits_for_no_other_task(placed, task_process):
    shell = FIRST_TASK | PTY | {"TASK_PID": task_process(has_terminal=True)}
    assert placed(shell, gpus=2, backend="nccl")[1].ranks == range(2)
    assert placed(shell) == (RunConfig(), None, "")


def test_a_script_under_pty_runs_in_every_task_so_each_is_a_rank(placed, task_process, monkeypatch):
    script = task_process(has_terminal=True)
    monkeypatch.setattr(os, "getpgrp", lambda: script)
    assert placed(FIRST_TASK | PTY | {"TASK_PID": script}, backend="gloo")[1].ranks == range(1)


def test_tasks_that_only_inherit_the_shells_variable_are_ranks(placed, task_process):
    wrapper_script = task_process(has_terminal=False)
    for task in (SECOND_TASK | PTY, SECOND_TASK | PTY | {"TASK_PID": wrapper_script}):
        assert placed(task, backend="gloo")[1].ranks == range(1, 2)


def test_tasks_without_a_backend_divide_the_node_and_say_so(placed, monkeypatch):
    monkeypatch.setattr(placement, "usable_cores", lambda: 2)
    config, where, warnings = placed(SECOND_TASK, gpus=2)
    assert (config.device, config.threads, where) == ("cuda:1", 1, None)
    assert "each is a run of its own" in warnings
    assert placed(SECOND_TASK | {"CPUS_ON_NODE": 4})[0].threads is None  # Slurm has bound it to its own two cores


def test_the_warning_reaches_the_result(placed, run):
    placed(SECOND_TASK)
    assert "srun started 2 tasks" in run(model="small_models:tiny").warnings[0]


@pytest.mark.parametrize(
    ("nodes", "first"), [("a,b", "a"), ("gpu[07-09,12],login", "gpu07"), ("r[1-2]n[3,5].x", "r1n3.x")]
)
def test_node_lists(nodes, first):
    assert first_host(nodes) == first
