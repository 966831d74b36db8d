"""What srun has started, read from its variables."""

import os
import re
from dataclasses import dataclass

import psutil

from ignite_bench.common.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Step:
    """The processes of one srun, which Slurm calls tasks."""

    tasks: int
    nodes: int
    tasks_here: int  # on this node
    task: int
    local_task: int
    cpus_here: int  # for all of this node's tasks; 0 if it is not told
    first_host: str
    port: int  # the same in every task, and unlikely to be another step's


def current_step() -> Step | None:
    # SLURM_NTASKS is also set in a batch script, where only one process runs; the step's variables come from srun.
    if "SLURM_STEP_NUM_TASKS" not in os.environ or _is_in_an_interactive_shell():
        return None
    tasks, nodes = launcher_number("SLURM_STEP_NUM_TASKS"), launcher_number("SLURM_STEP_NUM_NODES", 1)
    tasks_here = os.environ.get("SLURM_GTIDS")
    return Step(
        tasks=tasks,
        nodes=nodes,
        tasks_here=len(tasks_here.split(",")) if tasks_here else tasks // nodes,
        task=launcher_number("SLURM_PROCID", 0),
        local_task=launcher_number("SLURM_LOCALID", 0),
        cpus_here=launcher_number("SLURM_CPUS_ON_NODE", 0),
        first_host=first_host(os.environ.get("SLURM_STEP_NODELIST", "")),
        port=15_000 + (launcher_number("SLURM_JOB_ID", 0) * 101 + launcher_number("SLURM_STEP_ID", 0)) % 10_000,
    )


def _is_in_an_interactive_shell() -> bool:
    """`srun -n 8 --pty bash` announces 8 tasks, but what is typed there runs once.

    The variable alone does not tell. The tasks of an srun within that shell inherit it, but have no terminal. A script
    under --pty runs in every task, but unlike an interactive shell it starts no process group for each command.
    """
    task_process = launcher_number("SLURM_TASK_PID", 0)
    if "SLURM_PTY_PORT" not in os.environ or task_process == os.getpid():
        return False
    try:
        return psutil.Process(task_process).terminal() is not None and os.getpgid(task_process) != os.getpgrp()
    except (psutil.Error, ProcessLookupError):  # a container hides the shell that started it
        return True


def first_host(node_list: str) -> str:
    """From Slurm's short form: gpu[07-09,12],login gives gpu07."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def launcher_number(variable: str, default: int | None = None) -> int:
    text = os.environ.get(variable, str(default))
    if not text.isdecimal():
        raise ConfigError(f"The launcher's variable {variable} is {text!r}, not a number. Correct or unset it.")
    return int(text)
