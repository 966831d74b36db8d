"""Telling the failure that ended a run from the ones that it caused on other ranks."""

import re
import signal
import traceback
from collections.abc import Sequence
from dataclasses import dataclass

from ignite_bench.common import errors
from ignite_bench.common.errors import BenchError, Interrupted, RunError

LOST_A_PEER = re.compile(
    r"Connection (closed|reset)|Timed out|timeout|Broken pipe|remote process exited|Failed to recv|pair closure"
)


@dataclass(frozen=True, kw_only=True)
class Failure:
    rank: int
    host: str
    message: str
    kind: str = "RunError"  # a class in records.errors
    details: str = ""
    was_waiting: bool = False  # for another rank, which is then the one to blame

    @classmethod
    def raised(cls, rank: int, host: str, error: Exception) -> "Failure":
        known = error if isinstance(error, BenchError) else RunError.caused_by(error)
        cause = known.__cause__ or error
        return cls(
            rank=rank,
            host=host,
            message=str(known),
            kind=next(kind.__name__ for kind in type(known).__mro__ if kind.__module__ == errors.__name__),
            details="".join(traceback.format_exception(error)),
            was_waiting=_is_from_the_backend(cause) and LOST_A_PEER.search(str(cause)) is not None,
        )

    @classmethod
    def interrupted(cls, rank: int, host: str) -> "Failure":
        return cls(rank=rank, host=host, message="Interrupted.", kind=Interrupted.__name__)

    @classmethod
    def died(
        cls, rank: int, host: str, exit_code: int, may_have_timed_out: bool, memory_remedy: str | None = None
    ) -> "Failure":
        """`memory_remedy` is given if the system has killed a process for its memory."""
        if exit_code >= 0:
            return cls(rank=rank, host=host, message=f"The process ended with code {exit_code} and no result.")
        message = f"The process was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})."
        if -exit_code == signal.SIGKILL and memory_remedy:
            message += f" The system ran out of memory. {memory_remedy}"
            return cls(rank=rank, host=host, message=message, kind="OutOfMemory")
        if -exit_code == signal.SIGKILL:
            message += " The system does that when memory runs out; if so, lower --batch_size."
        # NCCL's watchdog aborts a rank that has waited too long, and also one whose own GPU has a fault.
        aborted = -exit_code == signal.SIGABRT
        if aborted:
            message += " The library that aborted it has printed why."
        return cls(rank=rank, host=host, message=message, was_waiting=aborted and may_have_timed_out)


def _is_from_the_backend(error: BaseException) -> bool:
    return type(error).__module__ == "torch.distributed" or re.search("gloo|NCCL", str(error)) is not None


def blame(failures: Sequence[Failure], world_size: int, timeout: float) -> BenchError | Interrupted:
    """`failures` is in the order in which they were reported."""
    if any(failure.kind == Interrupted.__name__ for failure in failures):
        return Interrupted()
    first = next((failure for failure in failures if not failure.was_waiting), failures[0])
    silent = sorted(set(range(world_size)) - {failure.rank for failure in failures})
    error: BenchError
    # A timeout ends all who wait at about the same time. If most ranks still run, the first had a fault of its own.
    if first.was_waiting and 0 < len(silent) <= len(failures):
        error = RunError(
            f"Rank {', '.join(map(str, silent))} hung or was lost: rank {first.rank} gave up waiting for it. "
            f"Check its device and host, or raise --timeout from {timeout:g} s if it is only slow."
        )
    elif first.was_waiting and not silent:
        error = RunError(
            f"Every rank was waiting for the others; rank {first.rank} on {first.host} gave up first. {first.message}\n"
            "Check the network and the devices, or raise --timeout."
        )
    else:
        place = f"Rank {first.rank} on {first.host}: " if world_size > 1 else ""
        error = getattr(errors, first.kind)(place + first.message)
    if first.details:
        error.__cause__ = RankTraceback(f"on rank {first.rank}\n{first.details}")
    return error


class RankTraceback(Exception):
    """Carries another process's traceback, as text."""
