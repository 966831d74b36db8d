"""The devices and libraries, and what they support."""

import importlib.util

import torch

from ignite_bench.common import units
from ignite_bench.experiments.doctor.section import Section
from ignite_bench.machine.apex_install import ApexState, apex_state, has_cuda_extensions
from ignite_bench.machine.devices import TF32_GPUS, has_backend, has_half_hardware, has_tf32, unsupported_gpu
from ignite_bench.machine.environment import describe_device, describe_environment
from ignite_bench.options.precisions import PRECISIONS, PrecisionSpec
from ignite_bench.workloads.vision.pipelines.shared_memory import free_shared_memory

EXTRAS = {"pyarrow": "parquet datasets", "timm": "--model timm:NAME", "pynvml": "GPU clocks, power and faults"}


def examine_machine(device: torch.device) -> list[Section]:
    environment = describe_environment(device)
    devices = [torch.device("cpu"), *(torch.device("cuda", i) for i in range(torch.cuda.device_count()))]
    machine = Section("Devices")
    for found in map(describe_device, devices):
        detail = (
            f"capability {found['capability']}" if "capability" in found else units.count(environment["cores"], "core")
        )
        machine.rows.append((found["device"], f"{found['name']}, {detail}, {units.memory(found['memory_bytes'])}"))
    if len(devices) == 1:
        machine.rows.append(("cuda", "no GPU found" if torch.backends.cuda.is_built() else "not in this PyTorch"))
    if other := unsupported_gpu():
        machine.rows.append(("Not supported", other))
    free = free_shared_memory()
    machine.rows.append(("Shared memory", "no limit found" if free is None else f"{units.memory(free)} free"))

    versions = environment["versions"] | {"driver": environment["driver"]}
    libraries = Section("Libraries", [(name, str(version)) for name, version in versions.items() if version])
    libraries.rows.append(("Apex", _apex()))
    for module, purpose in EXTRAS.items():
        libraries.rows.append((module, f"{'' if importlib.util.find_spec(module) else 'not '}installed: {purpose}"))

    precisions = [(name, _support(spec, device)) for name, spec in PRECISIONS.items()]
    backends = [(name, _backend(name)) for name in ("nccl", "gloo")]
    return [machine, libraries, Section(f"Precisions on {device}", precisions), Section("Backends", backends)]


def _apex() -> str:
    state = apex_state()
    if state in (ApexState.MISSING, ApexState.UNRELATED):
        return str(state.value)
    return f"{state.value}; {'has' if has_cuda_extensions() else 'lacks'} the CUDA extensions for apex_sgd"


def _support(spec: PrecisionSpec, device: torch.device) -> str:
    if spec.counterpart and (device.type != "cuda" or apex_state() is not ApexState.WITH_AMP):
        return f"no: needs apex.amp and a GPU; its counterpart is {spec.counterpart}"
    if spec.tf32 and not has_tf32(device):
        return f"no: needs {TF32_GPUS}"
    return "emulated" if spec.half_type and not has_half_hardware(device, spec.half_type) else "in hardware"


def _backend(name: str) -> str:
    if not has_backend(name):
        return "not in this PyTorch"
    return "no: needs a GPU" if name == "nccl" and not torch.cuda.is_available() else "available"
