"""Testing the links between nodes in round-robin pairs, so that a slow one can be told from its partners."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import ignite.distributed as idist
import torch
import torch.distributed as dist

from ignite_bench.experiments.doctor import Section
from ignite_bench.handlers.ranks import barrier, from_all_ranks
from ignite_bench.handlers.timers import DeviceTimer

MESSAGE_BYTES = {"cpu": 2**23, "cuda": 2**28}
SLOW_SHARE = {"cpu": 0.5, "cuda": 0.75}  # of the usual rate
ROUND_TRIPS = 4  # the best counts, as the first also opens the connection
MOST_ROUNDS = 15

Pair = tuple[int, int]


def round_robin(count: int) -> Iterator[list[Pair]]:
    """In each round nobody has two partners, and over all rounds everyone meets everyone."""
    seats = list(range(count + count % 2))
    for _ in seats[1:]:
        pairs = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        yield [(min(pair), max(pair)) for pair in pairs if count not in pair]
        seats.insert(1, seats.pop())


def examine_links(device: torch.device, hosts: Sequence[str]) -> Section:
    """`hosts` has each rank's. Every rank must call it; the first on each host takes part."""
    nodes = list(dict.fromkeys(hosts))
    message = torch.zeros(MESSAGE_BYTES[device.type], dtype=torch.uint8, device=device)
    own: dict[Pair, float] = {}
    for pairs in islice(round_robin(len(nodes)), MOST_ROUNDS):
        barrier()
        for pair in pairs:
            first, second = (hosts.index(nodes[node]) for node in pair)
            if idist.get_rank() == first:
                own[pair] = 2 * 8 * message.nbytes / min(_round_trips(message, second, starts=True)) / 1e9
            elif idist.get_rank() == second:
                _round_trips(message, first, starts=False)
    return judge_links({pair: rate for some in from_all_ranks(own) for pair, rate in some.items()}, nodes, device.type)


def judge_links(rates: Mapping[Pair, float], nodes: Sequence[str], device_type: str) -> Section:
    """A node is slow if it is slow with every partner, and else only a path is."""
    by_node: list[list[float]] = [[] for _ in nodes]
    for pair, rate in rates.items():
        for node in pair:
            by_node[node].append(rate)
    section, bests = Section("Links between nodes, in pairs"), list(map(max, by_node))
    usual = statistics.median_high(bests)
    slow = {node for node, best in enumerate(bests) if best < SLOW_SHARE[device_type] * usual}
    for node, (name, own) in enumerate(zip(nodes, by_node, strict=True)):
        section.rows.append((f"{name} ", f"{min(own):.3g} to {max(own):.3g} Gb/s with {len(own)} of the others"))
        section.note(name, None, "link to its best partner", max(own), "Gb/s")
        if node in slow:
            section.faults.append(
                f"{name} is slow with every partner: at most {max(own):.3g} Gb/s, where {usual:.3g} is usual. "
                "Check its adapter, cable and switch port."
            )
    section.faults += [
        f"The path between {nodes[one]} and {nodes[other]} gives {rate:.3g} Gb/s, where {usual:.3g} is usual, and both "
        "are fast with others. Check the switches between them."
        for (one, other), rate in rates.items()
        if rate < SLOW_SHARE[device_type] ** 2 * usual and not slow & {one, other}
    ]
    return section


def _round_trips(message: torch.Tensor, partner: int, starts: bool) -> list[float]:
    timer = DeviceTimer(message.device)
    for _ in range(ROUND_TRIPS):
        for act in (dist.send, dist.recv) if starts else (dist.recv, dist.send):
            act(message, partner)
        timer.step()
    timer.pause()
    return timer.step_seconds
