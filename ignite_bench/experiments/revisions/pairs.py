"""The races of a bisection, each of two commits. An interrupted search goes on from those that it has stored."""

import math
import re
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from ignite_bench.common.errors import BenchError, ConfigError, ResultFileError, RunError
from ignite_bench.common.git import WORKING_TREE, name_of, short
from ignite_bench.comparison.comparison import Comparison
from ignite_bench.comparison.likeness import why_no_speed_up
from ignite_bench.comparison.sides import Side, overall_ratio, speed_ratio
from ignite_bench.comparison.sources import gather, results_in_folder
from ignite_bench.experiments.revisions.checkouts import Checkouts
from ignite_bench.experiments.revisions.search import Broken, Loss, OutOfTime, Pair
from ignite_bench.experiments.scripts.subject import ScriptSubject
from ignite_bench.experiments.sweeps.folder import clear
from ignite_bench.experiments.turns import run_group
from ignite_bench.options.scripts import WatchOptions
from ignite_bench.results.notices import notice
from ignite_bench.results.records import SweepPlace
from ignite_bench.results.result import RunResult

PROFILED_REPEATS = 3  # of a confirmation
QUICK_PERCENTILE = 25  # of the steps' times
KEPT_CHECKOUTS = 4
PAIR_FOLDER = re.compile("(race|confirmation)-[0-9a-f]{10}-([0-9a-f]{10}|tree)")


def claim(folder: Path, identity: str, overwrite: bool) -> int:
    """Gives the number of results that an earlier command has left to go on from."""
    pairs = [each for each in folder.glob("*/") if PAIR_FOLDER.fullmatch(each.name)]
    results = [result for each in pairs for result in results_in_folder(each)]
    for result in results:
        if not result.sweep:
            raise ResultFileError(f"{result.path} is not from bisect. Move it away, or choose another --output.")
        if result.sweep["id"] != identity and not overwrite:
            raise ResultFileError(f"{folder} holds another search. Choose another --output, or add --overwrite.")
    if not overwrite:
        return len(results)
    for each in pairs:
        clear(each)
    return 0


class PairRaces:
    def __init__(
        self, options: WatchOptions, checkouts: Checkouts, identity: str, folder: Path | None, deadline: float
    ) -> None:
        self._options, self._checkouts, self._identity = replace(options, overwrite=True), checkouts, identity
        self._folder, self._deadline, self._takes_turns = folder, deadline, options.turns
        self._results: dict[Pair, list[list[RunResult]]] = {}
        self._have_run: set[str] = set()
        self._shortest_seconds = 0.0
        self.warnings: list[str] = []

    def loss(self, pair: Pair, repeat: int) -> Loss:
        """A failure in the very first race is the user's to see, with the script's output."""
        results = self._stored(pair, repeat) or self._measure(pair, repeat, raises=not self._have_run)
        old, new = gather(results)
        if cause := why_no_speed_up(new, old):
            if not self._have_run:
                raise ConfigError(f"The speeds at --good and --bad have no ratio. {cause}")
            raise Broken(self._untried(pair), cause.partition(". ")[0])
        self._have_run |= {pair.old, pair.new}
        self._results.setdefault(pair, []).append(results)
        return loss_in(old, new)

    def comparison(self, pair: Pair) -> Comparison | None:
        repeats = self._results.get(pair)
        return Comparison(gather([list(side) for side in zip(*repeats, strict=True)])) if repeats else None

    def _untried(self, pair: Pair) -> str:
        return pair.old if pair.new in self._have_run else pair.new

    def _paths(self, pair: Pair, repeat: int) -> list[Path]:
        if not self._folder:
            return []
        new = "tree" if pair.new == WORKING_TREE else short(pair.new)
        folder = self._folder / f"{'confirmation' if pair.confirms else 'race'}-{short(pair.old)}-{new}"
        return [folder / f"{side}-repeat{repeat + 1}.json" for side in (1, 2)]

    def _stored(self, pair: Pair, repeat: int) -> list[RunResult] | None:
        """One side alone is of no use, as the machine has changed since."""
        if not (paths := self._paths(pair, repeat)) or not paths[0].parent.exists():
            return None
        results = [each for each in results_in_folder(paths[0].parent) if each.path in paths]
        if [each.status for each in results] == ["completed"] * 2:
            return results
        for path in paths:
            path.unlink(missing_ok=True)
        return None

    def _measure(self, pair: Pair, repeat: int, raises: bool) -> list[RunResult]:
        try:
            return self._race_in_time(pair, repeat, raises)
        except Broken as broken:
            if broken.commit not in self._have_run:
                raise
        return self._race_in_time(pair, repeat, raises)  # a commit that has run before may fail once

    def _race_in_time(self, pair: Pair, repeat: int, raises: bool) -> list[RunResult]:
        if time.monotonic() + self._shortest_seconds > self._deadline:
            raise OutOfTime
        try:
            return self._race(pair, repeat, raises)
        except (Broken, RunError):
            if time.monotonic() > self._deadline:
                raise OutOfTime from None
            raise

    def _race(self, pair: Pair, repeat: int, raises: bool) -> list[RunResult]:
        """The one that has not run yet starts first, as a failure beside another process is tried again alone."""
        order = [1, 0] if (pair.new not in self._have_run and not raises) or repeat % 2 else [0, 1]
        subjects, obstacles = [self._subject(pair, side, repeat, raises) for side in order], list[str]()
        self._checkouts.keep_latest(KEPT_CHECKOUTS)
        began, alone = time.monotonic(), _running_alone(subjects)
        if self._takes_turns:
            results = run_group(subjects, alone, giving_up=obstacles.append)
        else:
            results = list(map(alone, range(2)))
        for side, result in zip(order, results, strict=True):
            if result and result.status != "completed":
                raise Broken((pair.old, pair.new)[side], str(result.error).splitlines()[0])
        if obstacles:  # it was no failure, so it would come again
            self._takes_turns = False
            self.warnings.append(notice("no_turns", cause=obstacles[0])["text"])
        self._shortest_seconds = min(time.monotonic() - began, self._shortest_seconds or math.inf)
        return list(filter(None, (results[order.index(side)] for side in (0, 1))))

    def _subject(self, pair: Pair, side: int, repeat: int, raises: bool) -> ScriptSubject:
        commit, paths = (pair.old, pair.new)[side], self._paths(pair, repeat)
        try:
            checkout = self._checkouts.get(commit, self._deadline)
        except (RunError, ConfigError) as error:
            if raises:
                raise
            raise Broken(commit, _first_sentence(error)) from None
        return ScriptSubject(
            self._options.commands[0],
            replace(self._options, profile=pair.confirms and repeat < PROFILED_REPEATS),
            paths[side] if paths else None,
            checkout=checkout,
            raises=raises,
            deadline=self._deadline,
            label=name_of(commit),
            sweep=SweepPlace(
                id=self._identity,
                position=side,
                repeat=repeat,
                repeats=1,
                setting={"revision": short(commit)},
                sequential=True,
            ),
        )


def loss_in(old: Side, new: Side) -> Loss:
    # By way of the rate, as a step of one commit may do more work than a step of the other.
    quick_ratio = speed_ratio(new, old).estimate.value * _quick_share(old.typical) / _quick_share(new.typical)
    return Loss(-math.log(overall_ratio(new, old).estimate.value), -math.log(quick_ratio))


def _quick_share(run: RunResult) -> float:
    """The time of a quick step, as a share of the mean."""
    return float(np.percentile(run.step_seconds, QUICK_PERCENTILE)) / fmean(run.step_seconds)


def _running_alone(subjects: list[ScriptSubject]) -> Callable[[int], RunResult | None]:
    """The second is not run once the first has failed."""
    results: list[RunResult] = []

    def run(number: int) -> RunResult | None:
        if results and results[0].status != "completed":
            return None
        results.append(subjects[number].run())
        return results[-1]

    return run


def _first_sentence(error: BenchError) -> str:
    """The rest may be a build's output, which is never stored."""
    return str(error).splitlines()[0].partition(". ")[0].rstrip(".") + "."
