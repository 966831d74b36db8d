"""The one account of steps and samples, for a run, for `attach` and `record`, and for `watch`. It saves as it goes."""

import time
from collections.abc import Callable, Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any, NamedTuple, cast

from ignite_bench.common.errors import ResultFileError
from ignite_bench.results.builder import Change, ResultBuilder, Step, epoch_of
from ignite_bench.results.file import ResultFile
from ignite_bench.results.records import Epoch

# A save writes every step so far. Past this many epochs, saves are spaced out, so that their total stays linear.
EPOCHS_ALWAYS_SAVED = 100
GROWTH_BETWEEN_SAVES, MOST_SECONDS_UNSAVED = 1.05, 60
UNKNOWN_DATA = dict.fromkeys(("name", "synthetic", "num_classes", "train_samples", "test_samples", "fingerprint"))


class RankSteps(NamedTuple):
    """Consecutive steps of one rank."""

    seconds: Sequence[float]
    samples: Sequence[int]
    losses: Sequence[float] = ()


class StepRecorder:
    def __init__(
        self, result: ResultBuilder, file: ResultFile | None = None, say: Callable[[str], object] = lambda text: None
    ) -> None:
        self.result, self.file, self._say = result, file, say
        self.full_epoch_samples: int | None = None  # where the result's dataset does not tell
        self._could_save, self._saved_epochs, self._saved_at = True, 0, time.monotonic()

    def add_steps(self, ranks: Sequence[RankSteps]) -> None:
        """Time is the slowest rank's, samples are the sum, and the loss is the mean.

        What other ranks did beyond the slowest one's steps counts to its last.
        """
        if not (slowest := max((each.seconds for each in ranks), key=lambda seconds: (sum(seconds), len(seconds)))):
            return
        samples = list(map(sum, zip_longest(*(each.samples for each in ranks), fillvalue=0)))
        samples[len(slowest) - 1 :] = [sum(samples[len(slowest) - 1 :])]
        losses = [sum(step) / len(step) for step in zip(*(each.losses for each in ranks), strict=True)]
        steps: list[Step] = list(zip(slowest, samples, losses or [None] * len(slowest), strict=True))
        self.result.update(steps=steps)

    @property
    def open_steps(self) -> list[Step]:
        """Those that are in no epoch yet."""
        return self.result.steps[sum(epoch["steps"] for epoch in self.result.epochs) :]

    def close_epoch(self, complete: bool, **figures: Any) -> Epoch | None:
        """Of the open steps; None if there are none."""
        if not (steps := self.open_steps):
            return None
        epoch = cast(Epoch, epoch_of(steps, complete) | figures)
        self.result.set_epoch(len(self.result.epochs) + 1, epoch)
        return epoch

    def note_wait(self, mean_seconds: float) -> None:
        """Divides the mean step into the wait for data, and the rest."""
        step = fmean(seconds for seconds, _, _ in self.result.steps)
        self.result.update(phases={"data": min(mean_seconds, step), "step": max(step - mean_seconds, 0.0)})

    def clear(self) -> None:
        """For a loop that is the user's own, whose later steps can change how the earlier ones are read."""
        self.result.apply(Change(self.result.stage, {}, 0, [], 0, []))

    def is_save_due(self, epochs: int) -> bool:
        is_recent = time.monotonic() - self._saved_at < MOST_SECONDS_UNSAVED
        is_spaced_out = EPOCHS_ALWAYS_SAVED < epochs < GROWTH_BETWEEN_SAVES * self._saved_epochs
        return self.file is not None and not (is_recent and is_spaced_out)

    def save(self) -> None:
        """A failure is only mentioned, as the next try may succeed and the summary does not depend on it."""
        self._saved_epochs, self._saved_at = len(self.result.epochs), time.monotonic()
        try:
            if self.file:
                self.file.save(self.result.build("running", full_epoch_samples=self.full_epoch_samples))
        except ResultFileError as error:
            if self._could_save:
                self._say(f"Warning: {error} This run goes on, and will try again.")
            self._could_save = False
