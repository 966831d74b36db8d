"""What the user should know about the settings and the devices before trusting a run's figures."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from ignite_bench.handlers.memory import sees_graph_memory
from ignite_bench.machine.cgroups import usable_cores
from ignite_bench.machine.devices import has_half_hardware, unsupported_gpu
from ignite_bench.options.config import Settings
from ignite_bench.options.precisions import PRECISIONS
from ignite_bench.options.rules import COMPILE_MODES_WITH_GRAPHS
from ignite_bench.results.notices import notice
from ignite_bench.results.records import Device, Notice

_cudnn_benchmark_settings_used: set[bool] = set()


def setting_notices(settings: Settings, device: torch.device) -> Iterator[Notice]:
    if half_type := PRECISIONS[settings.precision].half_type:
        lacks = not has_half_hardware(device, half_type)
        if settings.emulate or lacks:
            code = (
                "slow_half_fallback" if not settings.emulate else "emulated_without_hardware" if lacks else "emulated"
            )
            yield notice(code, precision=settings.precision, half_type=half_type)
    if settings.warmup_steps == 0 and not settings.cuda_graph:
        yield notice("no_warm_up")
    elif settings.compile and settings.warmup_steps < 3 and not settings.cuda_graph and device.type == "cuda":
        yield notice("short_warm_up")
    if settings.target_accuracy and settings.evaluate == "end":
        yield notice("evaluated_only_at_end")
    if settings.sync_bn and settings.phases:
        yield notice("sync_bn_in_phases")
    if settings.shard and (settings.phases or settings.diagnose):
        yield notice("exchange_in_phases")
    if device.type == "cuda":
        if (settings.cuda_graph or settings.compile in COMPILE_MODES_WITH_GRAPHS) and not sees_graph_memory():
            yield notice("graph_memory_unseen")
        _cudnn_benchmark_settings_used.add(settings.cudnn_benchmark)
        if len(_cudnn_benchmark_settings_used) > 1:
            yield notice("cudnn_choices_kept")
    ranks, cores = settings.nproc_per_node or 1, usable_cores()
    if (threads := settings.threads * ranks) > cores:
        code = "too_many_ranks" if settings.threads == 1 else "too_many_threads"
        yield notice(code, threads=threads, cores=cores, fitting=max(1, cores // ranks))


def device_notices(asked: str | None, devices: Sequence[Device]) -> Iterator[Notice]:
    """`asked` is --device, and `devices` describes each rank's."""
    if asked is None and devices[0]["device"] == "cpu" and (other := unsupported_gpu()):
        yield notice("unsupported_gpu", gpu=other)
    ranks_by_gpu = defaultdict(list)
    for rank, device in enumerate(devices):
        ranks_by_gpu[device.get("uuid")].append(rank)
    for uuid, ranks in ranks_by_gpu.items():
        if uuid and len(ranks) > 1:
            yield notice("ranks_share_a_gpu", ranks=ranks, uuid=uuid)
