"""The time of a data-parallel step on any number of ranks, from one rank's step and the links."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

FIRST_BUCKET_BYTES, BUCKET_MB = 2**20, 25  # DDP's


class Bucket(NamedTuple):
    size_bytes: float
    ready: float  # as a share of the step


class Conditions(NamedTuple):
    """What the results do not tell."""

    link_share: float  # of the nominal rate, that carries gradients
    inner_bytes_per_second: float  # between the ranks of a node
    hop_seconds: float
    overlaps: bool
    waiting: float  # times the estimate


# The likely case, and the two ends of the range.
CONDITIONS = {
    "cuda": (
        Conditions(0.9, 50e9, 20e-6, True, 1),
        Conditions(0.7, 10e9, 50e-6, False, 2),
        Conditions(0.96, 200e9, 5e-6, True, 0.5),
    ),
    "cpu": (
        Conditions(0.9, 2e9, 100e-6, True, 1),
        Conditions(0.7, 1e9, 300e-6, False, 2),
        Conditions(0.96, 5e9, 30e-6, True, 0.5),
    ),
}


# The bus bandwidth of all-reduce within a node, in that order, from NVIDIA/nccl-tests#212. The H200 has the same links.
BUS_BYTES_PER_SECOND = dict.fromkeys(("NVIDIA H100 80GB HBM3", "NVIDIA H200"), (420e9, 370e9, 480e9))


@dataclass(frozen=True, kw_only=True)
class StepModel:
    alone_seconds: float
    buckets: Sequence[Bucket]
    jitter_seconds: float  # the standard deviation of one rank's step
    ranks_per_node: int
    copy_seconds: float = 0.0  # that the device itself spends on the exchange, which nothing hides
    has_trees: bool = False  # NCCL has; between two nodes, one sends the gradients once in each direction

    def seconds(self, ranks: int, link_gbps: float, conditions: Conditions) -> float:
        if ranks == 1:
            return self.alone_seconds
        waiting = conditions.waiting * self.jitter_seconds * expected_largest(ranks)
        return self.alone_seconds + self.copy_seconds + waiting + self.exposed_seconds(ranks, link_gbps, conditions)

    def exposed_seconds(self, ranks: int, link_gbps: float, conditions: Conditions) -> float:
        """The communication that is left when the backward pass ends. Buckets are sent one after the other."""
        around_a_ring, nodes = 2 * (ranks - 1) / ranks, math.ceil(ranks / self.ranks_per_node)
        per_byte = around_a_ring / conditions.inner_bytes_per_second if self.ranks_per_node > 1 else 0.0
        if nodes > 1:  # the slowest link decides
            crossings = 1 if nodes == 2 and self.has_trees else around_a_ring
            per_byte = max(per_byte, crossings / (conditions.link_share * link_gbps * 1e9 / 8))
        latency = 2 * math.log2(ranks) * conditions.hop_seconds
        backward_ends, sent = self.buckets[-1].ready * self.alone_seconds, 0.0
        for bucket in self.buckets:
            ready = bucket.ready * self.alone_seconds if conditions.overlaps else backward_ends
            sent = max(sent, ready) + latency + bucket.size_bytes * per_byte
        return sent - backward_ends

    def link_for(self, efficiency: float, ranks: int, conditions: Conditions) -> float | None:
        """The slowest link, in Gb/s, that reaches it. None if no link does."""
        longest, low, high = self.alone_seconds / efficiency, 1e-6, 1e6
        if self.seconds(ranks, high, conditions) > longest:
            return None
        while high > 1.001 * low:
            middle = math.sqrt(low * high)
            low, high = (middle, high) if self.seconds(ranks, middle, conditions) > longest else (low, middle)
        return high


def expected_largest(count: int) -> float:
    """Of that many standard normal values, by Blom's formula."""
    return NormalDist().inv_cdf((count - 0.375) / (count + 0.25))


def buckets_of(sizes: Sequence[int], ready: Sequence[float], megabytes: int | None) -> list[Bucket]:
    """As DDP fills them. Unless the size is given, the first is small, so that sending starts early."""
    buckets: list[Bucket] = []
    filled = 0
    for size, share in zip(sizes, ready, strict=True):
        filled += size
        if filled >= ((megabytes or BUCKET_MB) * 2**20 if buckets or megabytes else FIRST_BUCKET_BYTES):
            buckets.append(Bucket(filled, share))
            filled = 0
    return [*buckets, Bucket(filled, ready[-1])] if filled else buckets
