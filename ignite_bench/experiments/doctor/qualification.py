"""Qualifying a node: every rank multiplies matrices, then all sum vectors, and both are checked and timed."""

import math
import statistics
from collections.abc import Callable

import ignite.distributed as idist
import torch
import torch.distributed as dist

from ignite_bench.experiments.doctor import Section
from ignite_bench.experiments.doctor.links import examine_links
from ignite_bench.experiments.doctor.rates import each_device_alone
from ignite_bench.handlers.ranks import barrier, from_all_ranks
from ignite_bench.handlers.timers import DeviceTimer
from ignite_bench.machine.devices import select_device
from ignite_bench.machine.environment import describe_rank
from ignite_bench.machine.resources import physical, share_of_this_rank
from ignite_bench.machine.torch_state import torch_state
from ignite_bench.options.config import RunConfig
from ignite_bench.results.faults import slow_ranks

MATRIX_SIDE = {"cpu": 1024, "cuda": 8192}
MATRIX_TYPES = {"cpu": {"fp32": torch.float32}, "cuda": {"fp32": torch.float32, "fp16": torch.float16}}
MESSAGE_KIB = {"cpu": (4, 1024, 32 * 1024), "cuda": (4, 1024, 32 * 1024, 512 * 1024)}
REPEATS = 7
SECONDS_PER_REPEAT = 0.1


def qualify(config: RunConfig) -> list[Section]:
    """Runs on every rank, and gives each the same answer."""
    device = select_device(config.device)
    config = config.with_defaults({"threads": physical(share_of_this_rank(device).cores)})
    ranks = from_all_ranks(describe_rank(idist.get_rank(), device))
    names = [f"Rank {rank['rank']} ({rank['device']} on {rank['host']})" for rank in ranks]
    hosts, is_stored = [rank["host"] for rank in ranks], any(from_all_ranks(bool(config.output)))
    sections = each_device_alone(config, [device]) if is_stored else []
    with torch_state(config, device):
        sections += [_matrix_products(label, device, names) for label in MATRIX_TYPES[device.type]]
        sections += [_all_reduce(device, names)] if len(ranks) > 1 else []
        return sections + ([examine_links(device, hosts)] if len(set(hosts)) > 1 else [])


def _matrix_products(label: str, device: torch.device, names: list[str]) -> Section:
    side, dtype = MATRIX_SIDE[device.type], MATRIX_TYPES[device.type][label]
    # With entries of -1, 0 and 1, every sum is a small whole number that even fp16 holds exactly.
    left, right = torch.randint(-1, 2, (2, side, side), device=device).to(dtype)
    row_sums = left.double() @ right.double().sum(1)
    is_right = from_all_ranks(torch.equal((left @ right).double().sum(1), row_sums))
    left, right = torch.randn(2, side, side, device=device).to(dtype)  # zeros would draw less power than training
    seconds = from_all_ranks(time_repeats(lambda: torch.mm(left, right), device))

    rates = [2 * side**3 / statistics.median(samples) / 1e9 for samples in seconds]
    section = Section(f"Matrix products in {label}, {side} x {side}")
    section.rows += [(f"Rank {rank}", f"{rate:,.1f} GFLOP/s") for rank, rate in enumerate(rates)]
    for rank in slow_ranks(seconds, device.type):
        others = statistics.median(rates[:rank] + rates[rank + 1 :])
        section.faults.append(f"{names[rank]} reaches {rates[rank] / others:.0%} of the others' rate.")
    section.faults += [f"{name} computes wrong products." for name, ok in zip(names, is_right, strict=True) if not ok]
    return section


def _all_reduce(device: torch.device, names: list[str]) -> Section:
    section, ranks = Section(f"All-reduce over {idist.backend()}"), len(names)
    wrong: set[int] = set()
    for kib in MESSAGE_KIB[device.type]:
        pattern = (torch.arange(kib * 1024 // 4, device=device, dtype=torch.int32) % 61).float()
        message = pattern + idist.get_rank()
        dist.all_reduce(message)
        is_right = torch.equal(message, pattern * ranks + ranks * (ranks - 1) // 2)
        wrong |= {rank for rank, ok in enumerate(from_all_ranks(is_right)) if not ok}
        message.zero_()  # or repeated sums would overflow
        own = time_repeats(lambda message=message: dist.all_reduce(message), device)  # type: ignore[misc]
        seconds = max(map(statistics.median, from_all_ranks(own)))
        rate = bus_bandwidth(kib * 1024, seconds, ranks) / 1e9
        size = f"{kib} KiB" if kib < 1024 else f"{kib // 1024} MiB"
        section.rows.append((size, f"{seconds * 1000:9.3f} ms, bus bandwidth {rate:.3g} GB/s"))
    if len(wrong) == ranks:
        section.faults.append(
            "Every rank gets wrong sums, so a sender or a link is at fault. Try the devices in pairs."
        )
    else:
        section.faults += [f"{names[rank]} returns wrong sums." for rank in sorted(wrong)]
    return section


def bus_bandwidth(size_bytes: int, seconds: float, ranks: int) -> float:
    """As nccl-tests defines it: scaled by what each link must carry, so that it compares across numbers of ranks."""
    return size_bytes / seconds * 2 * (ranks - 1) / ranks


def time_repeats(action: Callable[[], object], device: torch.device) -> list[float]:
    """Seconds per call, in several repeats that all ranks start together and make equally long."""

    def mean_of(calls: int) -> float:
        barrier()
        timer = DeviceTimer(device)
        for _ in range(calls):
            action()
        timer.pause()
        return timer.value() / calls

    action()
    calls = math.ceil(SECONDS_PER_REPEAT / max(from_all_ranks(mean_of(2))))
    return [mean_of(calls) for _ in range(REPEATS)]
