"""How much memory a batch will take, and how much may be taken."""

from collections.abc import Sequence

from ignite_bench.machine.cgroups import available_memory
from ignite_bench.results.result import RunResult

# On a CPU, running out means swapping or the death of some process. A GPU only raises an error.
SAFE_SHARE = 0.75
GPU_BYTES_PER_PROCESS = 2**30  # for the context and the libraries' workspaces


def peak_bytes(result: RunResult) -> float:
    peak = result.summary["peak_memory_bytes"] or 0
    return peak * result.world_size if result.config["device"] == "cpu" else peak + GPU_BYTES_PER_PROCESS


def room_bytes(like: RunResult) -> float:
    if like.config["device"] == "cpu":
        return SAFE_SHARE * available_memory()
    return min(device["memory_bytes"] for device in like.environment["devices"])


class MemoryLine:
    """Through the smallest and the largest batch that ran like `like`. With only one, all its memory is per sample."""

    def __init__(self, like: RunResult, results: Sequence[RunResult]) -> None:
        alike = [each for each in results if each.status == "completed" and _kind(each) == _kind(like)]
        points = sorted((each.config["batch_size"], peak_bytes(each)) for each in (like, *alike))
        (least, lowest), (self._batch, self._bytes) = points[0], points[-1]
        is_rising = self._batch > least and self._bytes > lowest
        self._slope = (self._bytes - lowest) / (self._batch - least) if is_rising else self._bytes / self._batch
        self._lowest = lowest

    def bytes_at(self, batch_size: int) -> float:
        return float(max(self._lowest, self._bytes + self._slope * (batch_size - self._batch)))

    def batch_at(self, size_bytes: float) -> int:
        return int(self._batch + (size_bytes - self._bytes) / max(self._slope, 1))


def _kind(result: RunResult) -> list[object]:
    return [result.config[name] for name in ("precision", "compile", "cuda_graph", "lower_convs")]
