"""Measuring the finalists again in fresh processes, since the best of many noisy trials flatters itself."""

from collections.abc import Sequence

from ignite_bench.common.errors import RunError
from ignite_bench.experiments.tuning.field import Field
from ignite_bench.experiments.tuning.folder import changes_of
from ignite_bench.experiments.tuning.knobs import Changes, learning_the_same
from ignite_bench.experiments.tuning.memory import peak_bytes, room_bytes
from ignite_bench.experiments.tuning.races import briefly, label_of
from ignite_bench.results.result import RunResult

MOST_REPEATS = 8
LONGER = 1.5  # than a race of the search
MARGIN = 1.1


def finalists(field: Field, best: Changes) -> list[Changes]:
    """The starting point, the winner, and the winner without its changes to what is learned."""
    sides = [start := changes_of(field.start), best, start | learning_the_same(best)]
    return [side for number, side in enumerate(sides) if side not in sides[:number]]


def seconds_for_a_repeat(field: Field, sides: Sequence[Changes]) -> float:
    likes = _likes(field, sides)
    return MARGIN * sum(field.track.budget.cost(like, _timed_seconds(field, likes)) for like in likes)


def confirm(field: Field, sides: Sequence[Changes]) -> list[list[RunResult]]:
    """Each side's runs. Their number follows the time and never the figures, so their interval keeps its level."""
    budget, trials = field.track.budget, field.trials
    while True:
        runs = [trials.of("confirmation", side) for side in sides]
        done = sorted(set.intersection(*map(set, runs)))
        # The first is always tried: until then, a compiled side's cost is known only with an empty cache.
        has_time = budget.left > seconds_for_a_repeat(field, sides) * min(len(done), 1)
        if len(done) >= max(MOST_REPEATS, field.track.plan.repeats) or not has_time:
            break
        budget.say(f"Confirming {label_of(sides[1])}, repeat {len(done) + 1}")
        likes, number = _likes(field, sides), trials.next_number("confirmation")
        repeat = [field.track.trial(side, number, **briefly(_timed_seconds(field, likes))) for side in sides]
        if (
            results := field.track.race(repeat, budget.left, sum(map(peak_bytes, likes)) <= room_bytes(likes[0]))
        ) is None:
            break
        if results[0].status != "completed":
            raise RunError(f"The starting point ran before, and has now failed. {results[0].error}")
        for side, result in zip(sides, results, strict=True):
            trials.add("confirmation", result, side, number)
    return [[side[number] for number in done] for side in runs]


def _likes(field: Field, sides: Sequence[Changes]) -> list[RunResult]:
    """The latest run of each, whose warm-up found the compiler's cache filled; else a like one."""
    likes = []
    for side in sides:
        confirmed = [run for run in field.trials.of("confirmation", side).values() if run.status == "completed"]
        likes.append(confirmed[-1] if confirmed else field.latest(side) or field.start)
    return likes


def _timed_seconds(field: Field, likes: Sequence[RunResult]) -> float:
    return max(field.track.budget.race_seconds(likes[0], LONGER), *(like.step_seconds[-1] for like in likes))
