"""The seconds that the search leaves for what follows it."""

from collections.abc import Sequence

from ignite_bench.experiments.tuning.confirmation import seconds_for_a_repeat
from ignite_bench.experiments.tuning.field import Field
from ignite_bench.experiments.tuning.folder import changes_of
from ignite_bench.experiments.tuning.knobs import KNOBS, Changes

SHARE_FOR_THE_LARGEST_BATCH = 0.06


class Reserve:
    """The budget is tight if all that follows the search would take over half of it. Then only the winner counts."""

    def __init__(self, field: Field) -> None:
        self._field, self._plan, self._start = field, field.track.plan, changes_of(field.start)
        self._half = field.track.budget.left / 2
        self._is_tight = self._for_everything(self._start) > self._half

    def seconds(self, best: Changes) -> float:
        if not self._is_tight:
            return self._for_everything(best)
        needed = self.to_confirm([self._start, best])
        # With no winner yet there is nothing to confirm, and a lead that stays unconfirmed is better than no search.
        return min(needed, self._half) if best == self._start else needed

    def to_confirm(self, sides: Sequence[Changes]) -> float:
        return self._plan.repeats * seconds_for_a_repeat(self._field, sides)

    def affordable(self, finalists: list[Changes]) -> list[Changes]:
        is_short = self._is_tight and self.to_confirm(finalists) > self._field.track.budget.left
        return finalists[:2] if is_short else finalists

    def _for_everything(self, best: Changes) -> float:
        has_both_kinds = len({KNOBS[name].changes_learning for name in self._plan.varied}) == 2
        largest_batch = SHARE_FOR_THE_LARGEST_BATCH * self._plan.budget * ("batch_size" in self._plan.varied)
        return self.to_confirm([self._start, best, *[self._start] * has_both_kinds]) + largest_batch
