"""Which ranks this process starts: from the options, or from the variables of torchrun or Slurm."""

import os
import re
from dataclasses import dataclass, replace

import torch
import torch.distributed

from ignite_bench.devices import has_backend
from ignite_bench.records.command_line import command_line
from ignite_bench.records.config import RunConfig
from ignite_bench.records.errors import ConfigError, DeviceError

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29500


@dataclass(frozen=True, kw_only=True)
class Placement:
    world_size: int
    ranks: range
    first_local_rank: int = 0
    master_addr: str = LOOPBACK
    master_port: int = 0  # any free one
    under_torchrun: bool = False  # whose own store then holds master_port

    @property
    def has_rank_0(self) -> bool:
        return self.ranks[0] == 0


ONE_CHILD = Placement(world_size=1, ranks=range(1))


def place(config: RunConfig, command: str = "run") -> tuple[RunConfig, Placement | None]:
    """The config with its backend and kind of device filled in. No placement means a run in this process."""
    placement = _from_torchrun(config) or _from_slurm(config)
    if not (placement or config.backend or config.nproc_per_node or config.nnodes):
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            raise ConfigError("This process already belongs to a process group. Give backend, or leave the group.")
        return config, None
    config = _resolve_backend(config, command)
    if placement is None:
        nodes = config.nnodes or 1
        default = torch.cuda.device_count() if config.device == "cuda" else 2 if nodes == 1 else 1
        config = config.with_defaults({"nproc_per_node": default})
        placement = _from_options(config, nodes, config.nproc_per_node or default)
    elif config.nproc_per_node and config.nproc_per_node != _launchers_ranks_per_node():
        raise ConfigError("--nproc_per_node differs from what torchrun or srun has started. Leave it out.")
    if config.device == "cuda":
        _check_gpu_count(placement)
    return config, placement


def _resolve_backend(config: RunConfig, command: str) -> RunConfig:
    has_gpu = torch.cuda.is_available()
    backend = config.backend or ("nccl" if has_gpu and config.device != "cpu" else "gloo")
    device = config.device or ("cuda" if backend == "nccl" else "cpu")
    if device.startswith("cuda:"):
        raise ConfigError("Each rank takes its own GPU. Leave out --device, and choose with CUDA_VISIBLE_DEVICES.")
    if (backend, device) == ("nccl", "cpu") or (device == "cuda" and not has_gpu):
        on_cpu = replace(
            config,
            backend="gloo",
            nproc_per_node=config.nproc_per_node or 2,
            precision="fp32" if config.precision == "tf32" else config.precision,
            **dict.fromkeys(("device", "sync_bn", "cudnn_benchmark")),  # type: ignore[arg-type]
        )
        asked = "--backend nccl" if backend == "nccl" else "--device cuda"
        cause = "--device cpu was given" if has_gpu else "PyTorch finds none"
        line = command_line(on_cpu.given_options(), command)
        raise DeviceError(f"{asked} needs a GPU, and {cause}. The same on CPU ranks is:\n  {line}")
    if not has_backend(backend):
        raise DeviceError(f"This PyTorch was built without {backend}. Install a build that has it.")
    return replace(config, backend=backend, device=device)


def _from_options(config: RunConfig, nodes: int, per_node: int) -> Placement:
    if nodes == 1:
        return Placement(world_size=per_node, ranks=range(per_node), master_port=config.master_port or 0)
    if config.node_rank is None or config.master_addr is None:
        raise ConfigError(f"--nnodes {nodes} needs --node_rank (0 to {nodes - 1}) and node 0's address, --master_addr.")
    first = config.node_rank * per_node
    return Placement(
        world_size=nodes * per_node,
        ranks=range(first, first + per_node),
        master_addr=config.master_addr,
        master_port=config.master_port or DEFAULT_PORT,
    )


def _from_torchrun(config: RunConfig) -> Placement | None:
    """Other launchers set the same variables."""
    if not {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys():
        return None
    if _number("WORLD_SIZE") == 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
        return None  # some containers set them for every process
    rank = _number("RANK")
    return Placement(
        world_size=_number("WORLD_SIZE"),
        ranks=range(rank, rank + 1),
        first_local_rank=_number("LOCAL_RANK"),
        master_addr=os.environ.get("MASTER_ADDR") or config.master_addr or LOOPBACK,
        master_port=_number("MASTER_PORT", config.master_port or DEFAULT_PORT),
        under_torchrun=os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )


def _from_slurm(config: RunConfig) -> Placement | None:
    # SLURM_NTASKS is also set in a batch script, where only one process runs; the step's variables come from srun.
    tasks = _number("SLURM_STEP_NUM_TASKS", 1)
    if tasks == 1 or config.backend is None or config.node_rank is not None:
        return None
    rank = _number("SLURM_PROCID")
    job_port = 15_000 + (_number("SLURM_JOB_ID") * 101 + _number("SLURM_STEP_ID", 0)) % 10_000
    sees_only_its_gpu = torch.cuda.device_count() == 1
    return Placement(
        world_size=tasks,
        ranks=range(rank, rank + 1),
        first_local_rank=0 if sees_only_its_gpu else _number("SLURM_LOCALID"),
        master_addr=config.master_addr
        or os.environ.get("MASTER_ADDR")
        or first_host(os.environ["SLURM_STEP_NODELIST"]),
        master_port=config.master_port or _number("MASTER_PORT", job_port),
    )


def first_host(node_list: str) -> str:
    """From Slurm's short form: gpu[07-09,12],login gives gpu07."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def _launchers_ranks_per_node() -> int:
    return _number("LOCAL_WORLD_SIZE", _number("SLURM_STEP_NUM_TASKS", 1) // _number("SLURM_STEP_NUM_NODES", 1))


def _check_gpu_count(placement: Placement) -> None:
    needed, present = placement.first_local_rank + len(placement.ranks), torch.cuda.device_count()
    if needed > present:
        raise DeviceError(f"{needed} ranks need {needed} GPUs, and {present} are visible. Start at most {present}.")


def _number(variable: str, default: int | None = None) -> int:
    text = os.environ.get(variable, str(default))
    if not text.isdecimal():
        raise ConfigError(f"The launcher's variable {variable} is {text!r}, not a number. Correct or unset it.")
    return int(text)
