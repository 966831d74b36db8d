"""What a workload does besides its steps. The base class does nothing, as most workloads do."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn


class Pace(NamedTuple):
    """How a parameter is trained unlike the others."""

    rate_factor: float = 1.0  # its decay per step stays the same
    epochs: int | None = None  # after which its rate is 0


class Routine:
    is_timed_whole = False  # whether `set_up` and the last evaluation count to its time to accuracy
    averages_every: int | None = None  # steps

    def paces(self, model: nn.Module) -> Mapping[Tensor, Pace]:
        return {}

    def set_up(self, model: nn.Module, feed: Any) -> None:
        """Fit the model to the data, on the device. A second call changes nothing."""

    def skip_frozen_work(self, model: nn.Module, epoch: int) -> None:
        """Before each epoch, unless the model is compiled. It may only save time."""

    def averaging_decay(self, done: float) -> float:
        """The old average's weight in the new one, when a share of the steps is done."""
        return 0.0
