"""Ignite's metrics over all ranks, also where one of them has nothing to evaluate."""

from collections.abc import Callable, Mapping
from typing import Any, cast

from ignite.engine import Engine, Events
from ignite.metrics import Metric

from ignite_bench.handlers.ranks import from_all_ranks
from ignite_bench.results.records import Scores


class Scoreboard:
    def __init__(self, metrics: Mapping[str, Metric], count: Callable[[Any], int]) -> None:
        self._metrics, self._count, self._samples = metrics, count, 0

    def attach(self, engine: Engine) -> "Scoreboard":
        for metric in self._metrics.values():
            engine.add_event_handler(Events.ITERATION_COMPLETED, metric.iteration_completed)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._add_samples)
        return self

    def compute(self) -> Scores:
        """Every rank must call it, also one whose Engine had nothing to run."""
        samples = sum(from_all_ranks(self._samples))
        scores = {name: metric.compute() if samples else None for name, metric in self._metrics.items()}
        return cast(Scores, scores | {"samples": samples})

    def _add_samples(self, engine: Engine) -> None:
        self._samples += self._count(engine.state.batch)
