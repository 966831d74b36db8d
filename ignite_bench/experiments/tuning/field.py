"""Each challenger's speed over the leader's, from stored races or from new ones that the budget allows."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from ignite_bench.common.errors import RunError
from ignite_bench.experiments.tuning.answer import NO_TIME
from ignite_bench.experiments.tuning.folder import Trials
from ignite_bench.experiments.tuning.knobs import Changes, speed
from ignite_bench.experiments.tuning.memory import MemoryLine, peak_bytes, room_bytes
from ignite_bench.experiments.tuning.races import Track, briefly, label_of
from ignite_bench.results.result import RunResult

MOST_CHALLENGERS = 5
MARGIN = 1.2  # on a trial's cost, as a challenger may be slower than the leader


class Showing(NamedTuple):
    gain: float = 0.0  # 0 if it did not run
    races: int = 0
    cause: str = ""  # of that


class Field:
    def __init__(self, track: Track, trials: Trials, start: RunResult) -> None:
        self.track, self.trials, self.start = track, trials, start

    def latest(self, changes: Changes) -> RunResult | None:
        completed = [result for result in self.trials.of("search", changes).values() if speed(result)]
        return completed[-1] if completed else None

    def memory(self, like: RunResult) -> MemoryLine:
        return MemoryLine(like, [*self.trials.by_stage["search"], *self.trials.by_stage["fit"]])

    def showing(self, leader: Changes, challenger: Changes) -> Showing:
        own, leaders = self.trials.of("search", challenger), self.trials.of("search", leader)
        if failed := next((result for result in own.values() if not speed(result)), None):
            cause = "out of memory" if failed.status == "out_of_memory" else str(failed.error).splitlines()[0]
            return Showing(races=len(own), cause=cause.rstrip("."))
        gains = [speed(own[number]) / speed(leaders[number]) for number in own if number in leaders]
        return Showing(geometric_mean(gains), len(gains)) if gains else Showing(cause=NO_TIME)

    def race(self, leader: Changes, challengers: Sequence[Changes], races: int, spare: float) -> list[Showing]:
        """Those that have met the leader fewer than `races` times do so again. `spare` seconds stay untouched."""
        like, showings = self.latest(leader) or self.start, [self.showing(leader, each) for each in challengers]
        due = [
            c for c, met in zip(challengers, showings, strict=True) if met.races < races and (met.gain or not met.races)
        ]
        too_large = [c for c in due if like.config["device"] == "cpu" and self._bytes(like, c) > room_bytes(like)]
        for heat in self._heats(like, [each for each in due if each not in too_large], spare):
            self._run(like, [leader, *heat], spare)
        return [
            Showing(cause="it would leave the machine too little memory")
            if each in too_large
            else self.showing(leader, each)
            for each in challengers
        ]

    def _heats(self, like: RunResult, due: list[Changes], spare: float) -> Iterator[list[Changes]]:
        """Each is made when it is asked for, from the time that is left then."""
        budget = self.track.budget
        seconds = budget.race_seconds(like)
        while due:
            heat: list[Changes] = []
            time_left, room = budget.left - spare - budget.cost(like, seconds), room_bytes(like) - peak_bytes(like)
            for challenger in list(due):
                scale = self._batch(challenger) / like.config["batch_size"]
                cost, size = MARGIN * budget.cost(like, seconds, scale), self._bytes(like, challenger)
                if cost > time_left:
                    due.remove(challenger)
                elif not heat or (size <= room and len(heat) < MOST_CHALLENGERS):
                    heat.append(challenger)
                    due.remove(challenger)
                    time_left, room = time_left - cost, room - size
            if heat:
                yield heat

    def _run(self, like: RunResult, sides: list[Changes], spare: float) -> None:
        budget, number = self.track.budget, self.trials.next_number("search")
        budget.say(f"Racing against {label_of(sides[0])}")
        trials = [self.track.trial(side, **briefly(budget.race_seconds(like))) for side in sides]
        fit_together = sum(self._bytes(like, side) for side in sides) <= room_bytes(like)
        if (results := self.track.race(trials, budget.left - spare, fit_together)) is None:
            budget.say("  Stopped, to leave time for the rest")
            return
        if not speed(results[0]):
            raise RunError(f"{label_of(sides[0])} ran before, and has now failed. {results[0].error}")
        for side, result in zip(sides, results, strict=True):
            self.trials.add("search", result, side, number)
        for side, result in zip(sides[1:], results[1:], strict=True):
            gain = speed(result) / speed(results[0])
            budget.say(f"  {label_of(side)}: {f'{gain:.2f}x' if gain else self.showing(sides[0], side).cause}")

    def _batch(self, changes: Changes) -> int:
        return int((self.start.config | changes)["batch_size"])

    def _bytes(self, like: RunResult, changes: Changes) -> float:
        return self.memory(like).bytes_at(self._batch(changes))
