"""Finding the commits that made a script slower. It decides only by races of two commits against each other.

A loss is the logarithm of the older commit's speed over the newer one's, so that losses add up along a history.
Other work on the machine only ever lengthens a step, so the loss in the quicker steps is far less noisy than the whole.
It may miss a cost that is rare, and so it only steers the search. Every verdict and figure is of the whole.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from statistics import fmean, median, variance
from typing import NamedTuple, Protocol

from ignite_bench.common.git import name_of
from ignite_bench.comparison.intervals import SEQUENTIAL_LEVEL, Estimate, mean, student_factor
from ignite_bench.experiments.race import FEWEST_SEQUENTIAL_REPEATS

SMALLEST_LOSS = 0.03  # that is looked for
SHOWN_LOSS = 0.01  # which a loss's interval must exceed, as two checkouts of the same code can differ by less
MOST_REPEATS, MOST_REPEATS_OF_A_LIKELY_LOSS, MOST_REPEATS_OF_A_PROBE = 12, 24, 6
# If a culprit is not confirmed, a probe has misled. The search then starts again with more repeats of each.
FEWEST_REPEATS_OF_A_PROBE = (1, 3, 6)
FEWEST_REPEATS_OF_A_RARE_COST = 8  # which the quick steps do not show
PROBE_LEVEL, LEAST_NOISE = 0.9, 0.005
FURTHER_LOSS = 0.25  # of a range's loss; beside a culprit, no smaller one is looked for
EARLIER_BASES = 3  # that may stand for the start of a branch, if that fails

# Why a range is left.
OUT_OF_TIME = "the budget was spent"
NOT_CONFIRMED = "no commit was confirmed against its parent. The loss may be spread over many, or the machine too busy"
TOO_NOISY = "the races varied too much to show it"
CANNOT_RUN = "the others cannot be run"
SPREAD = "the loss is spread over several, and none has lost enough by itself"
PARTLY_IN_A_BRANCH = "the merge has lost over twice as much as its branch did by itself"
IN_A_BRANCH = "the merge is slower, and the races of its branch did not tell"


class Pair(NamedTuple):
    old: str
    new: str
    confirms: bool = False  # with runs of its own, since those of the search chose it


class Loss(NamedTuple):
    """In one race."""

    overall: float
    in_quick_steps: float


class Verdict(Enum):
    SLOWER = "slower"
    SAME = "no slower"
    UNCLEAR = "unclear"


class Broken(Exception):
    def __init__(self, commit: str, cause: str) -> None:
        self.commit, self.cause = commit, cause


class OutOfTime(Exception):
    pass


class History(Protocol):
    def parents(self, commit: str) -> list[str]: ...

    def merge_base(self, one: str, other: str) -> str | None: ...

    def path(self, old: str, new: str) -> list[str]: ...

    def revert_of(self, commit: str, until: str) -> str | None: ...


@dataclass(frozen=True)
class Finding:
    """A loss between two commits. With no `doubt`, the newer one caused it."""

    pair: Pair
    loss: Estimate | None  # None where no race has shown it
    doubt: str | None = None
    merges: tuple[str, ...] = ()  # that brought it in, the outermost first


class Losses(dict[Pair, list[float]]):
    """Of each repeat, by one measure."""

    def margin(self, count: int, level: float) -> float:
        """Of the mean of so many repeats, by the noise of all races so far."""
        repeated = [losses for losses in self.values() if len(losses) > 1]
        freedom = sum(len(losses) - 1 for losses in repeated)
        noise = sum((len(losses) - 1) * variance(losses) for losses in repeated) / freedom
        return student_factor(freedom, level) * max(math.sqrt(noise), LEAST_NOISE) / math.sqrt(count)


@dataclass
class Search:
    history: History
    race: Callable[[Pair, int], Loss]  # the repeat of that number. It may raise Broken and OutOfTime.
    say: Callable[[str], object]
    findings: list[Finding] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # commits, with the causes
    losses: Losses = field(default_factory=Losses)
    quick_losses: Losses = field(default_factory=Losses)
    is_out_of_time: bool = False

    def run(self, good: str, bad: str) -> Verdict:
        """The verdict on the two ends."""
        self.say(f"Racing the two ends, {name_of(good)} and {name_of(bad)}")
        judge = partial(self._judge, Pair(good, bad), SMALLEST_LOSS, FEWEST_SEQUENTIAL_REPEATS)
        if (verdict := judge()) is not Verdict.SLOWER:
            return verdict
        self.findings = self._explain(self.history.path(good, bad), ())
        return judge()  # they may have been raced again

    def loss(self, pair: Pair) -> Estimate | None:
        """By its own repeats alone."""
        return mean(self.losses[pair], SEQUENTIAL_LEVEL) if self.losses.get(pair) else None

    def _explain(self, path: Sequence[str], merges: tuple[str, ...]) -> list[Finding]:
        """The last commit of the path is shown to be slower than the first. Empty if further races undo that."""
        whole = Pair(path[0], path[-1])
        for guide, fewest in self._attempts(whole):
            # Each probe is judged by the size of this loss, so that too may have misled.
            if self._judge(whole, SMALLEST_LOSS, 2 * fewest) is not Verdict.SLOWER and not self.is_out_of_time:
                return [Finding(whole, None, TOO_NOISY, merges)] if self._seems_slower(whole, SMALLEST_LOSS) else []
            old, new, size = self._narrow(path, guide, fewest)
            part = path[old : new + 1]
            if self.is_out_of_time:
                pair = Pair(part[0], part[-1])
                return [Finding(pair, self.loss(pair) if self._is_shown(pair) else None, OUT_OF_TIME, merges)]
            is_spread = not self._are_skipped(part[1:-1])
            if is_spread and (fewest == 1 or guide is self.quick_losses):  # which are too little to show that
                continue
            pair = Pair(part[0], part[-1], confirms=True)
            self.say(f"Confirming {name_of(pair.new)} against {name_of(pair.old)}")
            size = min(size, fmean(self.losses[whole]))
            verdict = self._judge(pair, max(size / 2, SMALLEST_LOSS), FEWEST_SEQUENTIAL_REPEATS)
            if verdict is Verdict.SLOWER:
                least = max(FURTHER_LOSS * fmean(self.losses[whole]), SMALLEST_LOSS)
                own = self._within(pair, part, merges)
                later = self._after_reverts(own, path[new:])
                is_explained = fmean(self.losses[whole]) - fmean(self.losses[pair]) < least and later == path[new:]
                before, after = (self._beside(each, least, is_explained, merges) for each in (path[: old + 1], later))
                return [*before, *own, *after]
            if self.is_out_of_time:
                return [Finding(pair, None, OUT_OF_TIME, merges)]
        return [Finding(whole, self.loss(whole), NOT_CONFIRMED, merges)]

    def _attempts(self, whole: Pair) -> list[tuple[Losses, int]]:
        """What steers each search of the range, and the fewest repeats of its probes."""
        attempts = [(self.losses, fewest) for fewest in FEWEST_REPEATS_OF_A_PROBE]
        shown = mean(self.losses[whole], SEQUENTIAL_LEVEL).low or 0
        if self._quick_steps_lost(whole, max(shown / 2, SMALLEST_LOSS)):
            return [*((self.quick_losses, fewest) for fewest in FEWEST_REPEATS_OF_A_PROBE[:2]), *attempts[1:]]
        return attempts

    def _after_reverts(self, findings: Sequence[Finding], path: Sequence[str]) -> Sequence[str]:
        """The part of the path that has them all. Over the whole, a revert would hide a later loss of the same size."""
        for revert in filter(None, (self.history.revert_of(each.pair.new, path[-1]) for each in findings)):
            place = bisect_left(path, True, key=lambda commit: self.history.merge_base(revert, commit) == revert)
            path = path[place:]
        return path

    def _narrow(self, path: Sequence[str], guide: Losses, fewest: int) -> tuple[int, int, float]:
        """The places between which the larger part of the loss lies, and its size."""
        old, new, size = 0, len(path) - 1, fmean(guide[Pair(path[0], path[-1])])
        while runnable := [place for place in range(old + 1, new) if path[place] not in self.skipped]:
            probe = min(runnable, key=lambda place: abs(2 * place - old - new))
            self.say(f"{new - old} commits are left. Racing {name_of(path[probe])} against {name_of(path[old])}")
            try:
                loss, margin = self._probe(Pair(path[old], path[probe]), guide, size, fewest)
            except Broken as broken:
                if broken.commit != path[probe]:
                    raise
                self._skip(broken)
                continue
            except OutOfTime:
                break
            is_before = loss >= size / 2
            part = loss if is_before else size - loss
            if part + margin < size:  # the loss is in both halves
                if part < SMALLEST_LOSS:
                    break
                size = part
            old, new = (old, probe) if is_before else (probe, new)
        return old, new, size

    def _probe(self, pair: Pair, guide: Losses, size: float, fewest: int) -> tuple[float, float]:
        """Its loss and the margin of that, once the half that seems to hold more of `size` is sure to hold some."""
        while True:
            # A confirmation that has failed is evidence too. The median keeps one disturbed race from deciding.
            losses = [*guide.get(pair, ()), *guide.get(pair._replace(confirms=True), ())]
            if count := len(losses):
                loss, margin = median(losses), guide.margin(count, PROBE_LEVEL)
                is_clear = max(loss, size - loss) > 2 * margin
                if count >= fewest and (is_clear or count >= MOST_REPEATS_OF_A_PROBE):
                    return loss, margin
            self._repeat(pair)

    def _judge(self, pair: Pair, least: float, fewest: int, most: int = MOST_REPEATS) -> Verdict:
        """SAME if it has not lost `least`. A loss must be shown by its own repeats, and a likely one gets more."""
        while True:
            count = len(self.losses.get(pair, ()))
            if count >= fewest and (loss := self.loss(pair)):
                if self._is_shown(pair):
                    return Verdict.SLOWER
                if loss.value + self.losses.margin(count, SEQUENTIAL_LEVEL) < least:
                    return Verdict.SAME
            if count >= MOST_REPEATS_OF_A_LIKELY_LOSS or (count >= most and not self._seems_slower(pair, least)):
                return Verdict.UNCLEAR
            try:
                self._repeat(pair)
            except OutOfTime:
                return Verdict.UNCLEAR

    def _is_shown(self, pair: Pair) -> bool:
        """A few races can agree by chance, which seldom holds for their quick steps too."""
        count, loss = len(self.losses.get(pair, ())), self.loss(pair)
        if not loss or count < FEWEST_SEQUENTIAL_REPEATS or (loss.low or 0) <= SHOWN_LOSS:
            return False
        return count >= FEWEST_REPEATS_OF_A_RARE_COST or self._quick_steps_lost(pair, loss.value / 2)

    def _seems_slower(self, pair: Pair, least: float) -> bool:
        return pair in self.losses and (fmean(self.losses[pair]) > least or self._quick_steps_lost(pair, least))

    def _quick_steps_lost(self, pair: Pair, least: float) -> bool:
        loss, margin = fmean(self.quick_losses[pair]), self.quick_losses.margin(len(self.losses[pair]), PROBE_LEVEL)
        return loss > least and loss - margin > SHOWN_LOSS

    def _beside(self, path: Sequence[str], least: float, is_explained: bool, merges: tuple[str, ...]) -> list[Finding]:
        """Any further loss, in the commits before or after a culprit."""
        if len(path) < 2:
            return []
        pair = Pair(path[0], path[-1])
        self.say(f"Looking for a further loss from {name_of(pair.old)} to {name_of(pair.new)}")
        try:
            verdict = self._judge(pair, least, 1, FEWEST_SEQUENTIAL_REPEATS if is_explained else MOST_REPEATS)
        except Broken as broken:
            if broken.commit != pair.old:  # only a revert is new here
                raise
            self._skip(broken)
            return self._beside(path[1:], least, is_explained, merges)
        if verdict is Verdict.SLOWER:
            return self._explain(path, merges)
        if verdict is Verdict.UNCLEAR and (
            self._seems_slower(pair, least) or (self.is_out_of_time and not is_explained)
        ):
            return [Finding(pair, None, OUT_OF_TIME if self.is_out_of_time else TOO_NOISY, merges)]
        return []

    def _within(self, pair: Pair, part: Sequence[str], merges: tuple[str, ...]) -> list[Finding]:
        """A merge is the culprit only if none of its branches is slower by itself."""
        if len(part) > 2:
            return [Finding(pair, self.loss(pair), CANNOT_RUN if self._are_skipped(part[1:-1]) else SPREAD, merges)]
        findings: list[Finding] = []
        doubt: str | None = None
        left = fmean(self.losses[pair])
        least = max(left / 2, SMALLEST_LOSS)
        for tip in self.history.parents(pair.new):
            base = self.history.merge_base(pair.old, tip)
            if tip in (pair.old, base):
                continue
            verdict, path = self._judge_branch(base, tip, least)
            if verdict is Verdict.SLOWER and (found := self._explain(path, (*merges, pair.new))):
                findings += found
                left -= fmean(self.losses[Pair(path[0], path[-1])])
            elif verdict is not Verdict.SAME or path[-1] != tip:
                doubt = OUT_OF_TIME if self.is_out_of_time else IN_A_BRANCH
        if findings and left - self.losses.margin(len(self.losses[pair]), PROBE_LEVEL) > least:
            findings.append(Finding(pair, self.loss(pair), PARTLY_IN_A_BRANCH, merges))
        return findings or [Finding(pair, self.loss(pair), doubt, merges)]

    def _judge_branch(self, base: str | None, tip: str, least: float) -> tuple[Verdict, list[str]]:
        """With the part of it that was raced. `base` is None for a history of its own."""
        if not base:
            return Verdict.UNCLEAR, []
        path = self.history.path(base, tip)
        self.say(f"That is a merge. Racing its branch, from {name_of(base)} to {name_of(tip)}")
        earlier_bases = 0
        while len(path) > 1:
            try:
                return self._judge(Pair(path[0], path[-1]), least, FEWEST_SEQUENTIAL_REPEATS), path
            except Broken as broken:
                self._skip(broken)
                parents, earlier_bases = self.history.parents(path[0]), earlier_bases + (broken.commit == path[0])
                if broken.commit == path[-1]:
                    path.pop()
                elif parents and earlier_bases <= EARLIER_BASES:
                    path.insert(0, parents[0])
                else:
                    break
        return Verdict.UNCLEAR, path

    def _repeat(self, pair: Pair) -> None:
        if self.is_out_of_time:
            raise OutOfTime
        try:
            overall, quick = self.race(pair, len(self.losses.get(pair, ())))
        except OutOfTime:
            self.is_out_of_time = True
            raise
        self.losses.setdefault(pair, []).append(overall)
        self.quick_losses.setdefault(pair, []).append(quick)
        self.say(f"  {math.exp(-overall):.3f} times the speed, and {math.exp(-quick):.3f} in the quicker steps")

    def _are_skipped(self, commits: Sequence[str]) -> bool:
        return all(commit in self.skipped for commit in commits)

    def _skip(self, broken: Broken) -> None:
        self.skipped[broken.commit] = broken.cause
        self.say(f"  Skipping {name_of(broken.commit)}: {broken.cause}")
