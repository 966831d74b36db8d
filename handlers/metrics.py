"""Ignite's metrics over all ranks, also where one of them has nothing to evaluate."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import torch
from ignite.engine import Engine, Events
from ignite.metrics import Metric, MetricsLambda

from ignite_bench.handlers.ranks import from_all_ranks
from ignite_bench.results.records import Scores


class Scoreboard:
    def __init__(self, metrics: Mapping[str, Metric], count: Callable[[Any], int]) -> None:
        self._metrics, self._count, self._samples = metrics, count, 0

    def attach(self, engine: Engine) -> "Scoreboard":
        for metric in leaf_metrics(self._metrics.values()):
            engine.add_event_handler(Events.ITERATION_COMPLETED, metric.iteration_completed)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._add_samples)
        return self

    def compute(self) -> Scores:
        """Every rank must call it, also one whose Engine had nothing to run."""
        samples = sum(from_all_ranks(self._samples))
        scores = {name: _plain(metric.compute()) if samples else None for name, metric in self._metrics.items()}
        return cast(Scores, scores | {"samples": samples})

    def _add_samples(self, engine: Engine) -> None:
        self._samples += self._count(engine.state.batch)


class WeightedMean(Metric):
    """Of batches' means, each given with its weight."""

    def __init__(self, output_transform: Callable[[Any], tuple[torch.Tensor, float]], device: torch.device) -> None:
        super().__init__(output_transform, device, skip_unrolling=True)

    def reset(self) -> None:
        self._total, self._weight = torch.zeros((), dtype=torch.float64, device=self._device), 0.0

    def update(self, output: tuple[torch.Tensor, float]) -> None:
        if output[1]:
            self._total += output[0] * output[1]
            self._weight += output[1]

    def compute(self) -> float:
        totals, weights = zip(*from_all_ranks((self._total.item(), self._weight)), strict=True)
        return float(sum(totals) / sum(weights)) if any(weights) else math.nan


def leaf_metrics(metrics: Iterable[object]) -> list[Metric]:
    """Those that take updates, each once. mIoU, for one, is computed from a confusion matrix that others may share."""
    leaves: dict[int, Metric] = {}
    for metric in metrics:
        if isinstance(metric, MetricsLambda):
            leaves |= {id(leaf): leaf for leaf in leaf_metrics([*metric.args, *metric.kwargs.values()])}
        elif isinstance(metric, Metric):
            leaves[id(metric)] = metric
    return list(leaves.values())


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value
