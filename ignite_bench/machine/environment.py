"""The facts about this machine that can explain a figure. No user name, and only the variables listed here."""

import os
import platform
import socket

import ignite
import ignite.distributed as idist
import numpy
import psutil
import torch
import torchvision

from ignite_bench.common.version import VERSION
from ignite_bench.handlers.ranks import from_all_ranks
from ignite_bench.machine.devices import (
    MIOPEN_CHANNELS_LAST,
    device_name,
    gpu_uuid,
    has_half_hardware,
    has_tf32,
    nvidia_smi,
)
from ignite_bench.machine.resources import cpu_quota, usable_cores
from ignite_bench.results.builder import host_name
from ignite_bench.results.records import Device, Environment, Rank

SPEED_VARIABLES = (
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_VISIBLE_DEVICES",
    "MKL_NUM_THREADS",
    "NCCL_ALGO",
    "NCCL_IB_DISABLE",
    "NCCL_P2P_DISABLE",
    "NCCL_PROTO",
    "OMP_NUM_THREADS",
    "ONEDNN_MAX_CPU_ISA",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    *MIOPEN_CHANNELS_LAST,
)


def describe_environment(device: torch.device) -> Environment:
    """Call it while the run's settings are in force: they are read back from torch. Every rank must call it."""
    on_cuda = device.type == "cuda"
    cudnn = torch.backends.cudnn
    return {
        "devices": from_all_ranks(describe_device(device)),
        "driver": next(iter(nvidia_smi("driver_version").values()), None) if on_cuda else None,
        "cpu": device_name(torch.device("cpu")),
        "cpu_instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": usable_cores(),
        "cpu_quota": cpu_quota(),
        "threads": torch.get_num_threads(),
        "platform": platform.platform(),
        "versions": {
            "ignite_bench": VERSION,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "torchvision": str(torchvision.__version__),
            "ignite": ignite.__version__,
            "numpy": numpy.__version__,
            "cuda": torch.version.cuda if on_cuda else None,
            "cudnn": cudnn.version() if on_cuda else None,
            "nccl": ".".join(map(str, torch.cuda.nccl.version())) if idist.backend() == "nccl" else None,
        }
        | ({"hip": torch.version.hip} if on_cuda and torch.version.hip else {}),
        "tf32": {"matmul": torch.backends.cuda.matmul.allow_tf32, "cudnn": cudnn.allow_tf32},
        "cudnn": {"enabled": cudnn.enabled, "benchmark": cudnn.benchmark, "deterministic": cudnn.deterministic},
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "variables": {name: os.environ[name] for name in SPEED_VARIABLES if name in os.environ},
    }


def describe_rank(rank: int, device: torch.device) -> Rank:
    """Every rank must call it. A host whose name is left out gets a number, so that hosts can still be counted."""
    hosts = list(dict.fromkeys(from_all_ranks(socket.gethostname())))
    host = host_name() or f"node {hosts.index(socket.gethostname())}"
    return {"rank": rank, "host": host, "device": str(device), "name": device_name(device)}


def describe_device(device: torch.device) -> Device:
    half_types = [name for name in ("float16", "bfloat16") if has_half_hardware(device, name)]
    described: Device = {"device": str(device), "name": device_name(device), "half_types": half_types}
    if device.type != "cuda":
        return described | {"memory_bytes": psutil.virtual_memory().total}
    gpu = torch.cuda.get_device_properties(device)
    return described | {
        "memory_bytes": gpu.total_memory,
        "capability": f"{gpu.major}.{gpu.minor}",
        "has_tf32": has_tf32(device),
        "uuid": gpu_uuid(device),
    }
