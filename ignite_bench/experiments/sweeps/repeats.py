"""One repeat of every setting: in turns where that is possible, and else one after the other."""

from collections.abc import Callable

from ignite_bench.experiments.sweeps.plan import PlannedRun
from ignite_bench.experiments.sweeps.progress import SweepProgress
from ignite_bench.experiments.trials import Trial, run_trial
from ignite_bench.experiments.turns import TOO_LARGE, run_group
from ignite_bench.results.notices import notice
from ignite_bench.results.records import Notice
from ignite_bench.results.result import RunResult


class Repeats:
    def __init__(self, wants_turns: bool, trial_for: Callable[[PlannedRun], Trial], progress: SweepProgress) -> None:
        """`trial_for` is called anew for each try, as what a run may replace depends on the files that are there."""
        self._takes_turns, self._trial_for, self._progress = wants_turns, trial_for, progress
        self._notices: list[Notice] = []
        self._too_large_alone: set[int] = set()  # by position

    def run(self, runs: list[PlannedRun]) -> None:
        together = [run for run in runs if run.tag["position"] not in self._too_large_alone]
        if not self._takes_turns or len(together) < 2:
            together = []
        else:
            self._in_turns(together)
        for run in runs:
            if run not in together:
                self._alone(run)

    def _in_turns(self, runs: list[PlannedRun]) -> None:
        def alone(number: int) -> None:
            if self._alone(runs[number]).status == "out_of_memory":
                self._too_large_alone.add(runs[number].tag["position"])
            elif self._takes_turns:
                self.give_up_turns(TOO_LARGE)

        trials = list(map(self._trial_for, runs))
        results = run_group(trials, alone, lambda: self._progress.start(runs), self.give_up_turns)
        if in_turns := [(run, result) for run, result in zip(runs, results, strict=True) if result]:
            self._progress.finish(*zip(*in_turns, strict=True))

    def _alone(self, run: PlannedRun) -> RunResult:
        self._progress.start([run])
        self._progress.finish([run], [result := run_trial(self._trial_for(run), fields={"notices": self._notices})])
        return result

    def give_up_turns(self, cause: str) -> None:
        self._takes_turns, self._notices = False, [notice("no_turns", cause=cause)]
        self._progress.warn(self._notices[0]["text"])
