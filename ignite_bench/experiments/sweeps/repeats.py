"""One repeat of every setting: in turns where that is possible, and else one after the other."""

from collections.abc import Callable

from ignite_bench.experiments.sweeps.plan import PlannedRun
from ignite_bench.experiments.sweeps.progress import SweepProgress
from ignite_bench.experiments.trials import Trial, run_trial
from ignite_bench.experiments.turns import TOO_LARGE, DoNotFit, obstacle_to_turns, take_turns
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
        done = self._in_turns(together) if self._takes_turns and len(together) > 1 else []
        for run in runs:
            if run not in done:
                self._progress.start([run])
                self._progress.finish([run], [self._alone(run)])

    def _in_turns(self, runs: list[PlannedRun]) -> list[PlannedRun]:
        """Gives those that are done."""
        trials = list(map(self._trial_for, runs))
        if obstacle := obstacle_to_turns(trials):
            return self.give_up_turns(obstacle)
        self._progress.start(runs)
        try:
            results = take_turns(trials)
        except DoNotFit:
            return self.give_up_turns(TOO_LARGE)
        for number, run in enumerate(runs):
            if results[number].status == "out_of_memory":  # which may be for the others' sake
                results[number] = self._alone(run)
                if results[number].status == "out_of_memory":
                    self._too_large_alone.add(run.tag["position"])
                elif self._takes_turns:
                    self.give_up_turns(TOO_LARGE)
        self._progress.finish(runs, results)
        return runs

    def _alone(self, run: PlannedRun) -> RunResult:
        return run_trial(self._trial_for(run), fields={"notices": self._notices})

    def give_up_turns(self, cause: str) -> list[PlannedRun]:
        self._takes_turns, self._notices = False, [notice("no_turns", cause=cause)]
        self._progress.warn(self._notices[0]["text"])
        return []
