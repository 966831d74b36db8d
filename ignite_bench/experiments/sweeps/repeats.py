"""One repeat of every setting: in turns where that is possible, and else one after the other."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ignite_bench.experiments.sweeps.plan import PlannedRun
from ignite_bench.experiments.sweeps.progress import SweepProgress
from ignite_bench.experiments.trials import Trial, run_trial
from ignite_bench.experiments.turns import TOO_LARGE, run_group
from ignite_bench.machine.resources import OtherWork
from ignite_bench.results.notices import notice
from ignite_bench.results.records import Notice
from ignite_bench.results.result import RunResult

SHORTEST_SECONDS_JUDGED = 4  # of all sides together; in less, a burst of other work is chance


class Repeats:
    def __init__(
        self,
        wants_turns: bool,
        finished: Sequence[RunResult],
        trial_for: Callable[[PlannedRun], Trial],
        progress: SweepProgress,
    ) -> None:
        """`trial_for` is called anew for each try, as what a run may replace depends on the files that are there."""
        self._takes_turns, self._trial_for, self._progress = wants_turns, trial_for, progress
        self._no_turns: list[Notice] = []
        self._fewer_threads = [each for run in finished for each in _notices(run, "fewer_threads")][:1]
        self._may_change_threads = not finished  # repeats of one setting must all have the same
        self._too_large_alone: set[int] = set()  # by position
        self._hung: set[int] = set()

    def run(self, runs: list[PlannedRun]) -> None:
        runs = [run for run in runs if run.tag["position"] not in self._hung]
        together = [run for run in runs if run.tag["position"] not in self._too_large_alone]
        if not self._takes_turns or len(together) < 2:
            together = []
        else:
            self._in_turns(together)
        self._may_change_threads = False
        for run in runs:
            if run not in together:
                self._alone(run)

    def give_up_turns(self, cause: str) -> None:
        self._takes_turns, self._no_turns = False, [notice("no_turns", cause=cause)]
        self._progress.warn(self._no_turns[0]["text"])

    def _in_turns(self, runs: list[PlannedRun]) -> None:
        def alone(number: int) -> None:
            if self._alone(runs[number]).status == "out_of_memory":
                self._too_large_alone.add(runs[number].tag["position"])
            elif self._takes_turns:
                self.give_up_turns(TOO_LARGE)

        others = OtherWork()
        results = run_group(list(map(self._trial, runs)), alone, lambda: self._progress.start(runs), self.give_up_turns)
        in_turns = [(run, result) for run, result in zip(runs, results, strict=True) if result]
        if len(in_turns) == len(runs) and self._leaves_cores_free(in_turns, others):
            self._in_turns(runs)
        elif in_turns:
            self._finish(*zip(*in_turns, strict=True))

    def _leaves_cores_free(self, done: Sequence[tuple[PlannedRun, RunResult]], others: OtherWork) -> bool:
        """Threads wait for each other in every operator. Losing one core stalls a step, which no turn can cancel."""
        is_open = all(
            result.status == "completed"
            and result.options.device == "cpu"
            and not (run.config.threads or run.config.backend)
            for run, result in done
        )
        if not (self._may_change_threads and is_open) or any(run.config.checkpoint_dir for run, _ in done):
            return False
        self._may_change_threads = False
        threads, seconds = (
            min(result.options.threads for _, result in done),
            sum(sum(result.step_seconds) for _, result in done),
        )
        if threads == 1 or seconds < SHORTEST_SECONDS_JUDGED or not others.competes_with(threads):
            return False
        self._fewer_threads = [notice("fewer_threads", cores=others.mean_cores(), threads=threads // 2)]
        self._progress.warn(self._fewer_threads[0]["text"])
        return True

    def _alone(self, run: PlannedRun) -> RunResult:
        self._progress.start([run])
        self._finish([run], [result := run_trial(self._trial(run))])
        return result

    def _trial(self, run: PlannedRun) -> Trial:
        trial = replace(self._trial_for(run), notices=[*self._no_turns, *self._fewer_threads])
        for each in self._fewer_threads:
            config = replace(trial.config, threads=each["figures"]["threads"], overwrite=True)
            trial = replace(trial, config=config)
        return trial

    def _finish(self, runs: Sequence[PlannedRun], results: Sequence[RunResult]) -> None:
        self._progress.finish(runs, results)
        for run, result in zip(runs, results, strict=True):
            if _notices(result, "hung"):
                self._hung.add(run.tag["position"])
                self._progress.warn(f"{run.label or 'The setting'} hung, and is not repeated. {result.error}")


def _notices(result: RunResult, code: str) -> list[Notice]:
    return [each for each in result.notices or [] if each["code"] == code]
