"""Running settings briefly, in turns where they fit in memory together, and never past a deadline."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ignite_bench.common.errors import Interrupted
from ignite_bench.experiments.sweeps.plan import setting_words
from ignite_bench.experiments.trials import Trial, run_trial
from ignite_bench.experiments.tuning.budget import Budget
from ignite_bench.experiments.tuning.knobs import Changes
from ignite_bench.experiments.tuning.plan import TuningPlan
from ignite_bench.experiments.turns import DoNotFit, obstacle_to_turns, take_turns
from ignite_bench.machine.cgroups import available_memory
from ignite_bench.options.callables import stored_name
from ignite_bench.results.builder import ResultBuilder
from ignite_bench.results.records import SweepPlace
from ignite_bench.results.result import RunResult

ENDLESS = 10**6  # epochs; --max_time ends a race
LOWEST_SHARE_OF_MEMORY = 0.1  # of what was available when a trial began


def label_of(changes: Changes) -> str:
    return setting_words(changes) or "the starting point"


def briefly(seconds: float) -> dict[str, Any]:
    return {"max_time": seconds, "max_epochs": ENDLESS, "evaluate": "none", "target_accuracy": None}


@dataclass(frozen=True)
class Track:
    plan: TuningPlan
    budget: Budget

    def trial(self, changes: Changes, repeat: int = 0, **overrides: Any) -> Trial:
        """Being part of a sweep, a setting that is refused gives a failed result instead of an error."""
        given = self.plan.options(changes)
        given |= {name: stored_name(given[name]) for name in ("model", "workload") if name in given}
        place = SweepPlace(id=self.plan.id, position=0, repeat=repeat, repeats=1, setting=changes)
        return Trial(self.plan.run_config(changes, repeat, **overrides), label_of(changes), given, place)

    def alone(self, trial: Trial, seconds_left: float = math.inf) -> RunResult | None:
        """None if the time ran out. A trial that leaves the machine too little memory is ended as out of memory."""
        deadline, floor = time.monotonic() + seconds_left, LOWEST_SHARE_OF_MEMORY * available_memory()
        shortages: list[bool] = []

        def should_stop() -> bool:
            shortages.extend([True] * (available_memory() < floor))
            return bool(shortages)

        try:
            result = run_trial(trial, deadline=deadline, should_stop=should_stop)
        except Interrupted:
            if not shortages:
                raise
            builder = ResultBuilder(config=trial.config.to_dict(), given_options=trial.given_options)
            return builder.build("out_of_memory", "It was ended before the machine ran out of memory.")
        return None if _was_late([result], deadline) else result

    def race(self, trials: Sequence[Trial], seconds_left: float, fit_together: bool = True) -> list[RunResult] | None:
        """None if the time ran out. Those that do not fit in memory together run one after the other."""
        began = time.monotonic()
        results: list[RunResult | None] = [None] * len(trials)
        if fit_together and not obstacle_to_turns(trials):
            try:
                together = take_turns(trials, began + seconds_left)
            except DoNotFit:
                together = []
            if _was_late(together, began + seconds_left):
                return None
            if together:
                self.budget.note_start_up(time.monotonic() - began, together)
                results = [None if result.status == "out_of_memory" else result for result in together]
        finished = []
        for trial, result in zip(trials, results, strict=True):
            if (own := result or self.alone(trial, began + seconds_left - time.monotonic())) is None:
                return None
            finished.append(own)
        return finished


def _was_late(results: Sequence[RunResult], deadline: float) -> bool:
    return time.monotonic() >= deadline and any(result.status == "failed" for result in results)
