"""How long each batch takes once it is on the device. The marks are device events, so they add no synchronisation."""

from typing import Any

import torch
from ignite.engine import Engine, Events

from ignite_bench.handlers.clock import clock_for
from ignite_bench.handlers.ranks import from_all_ranks


class Latencies:
    def __init__(self, device: torch.device) -> None:
        self._clock = clock_for(device)
        self._marks: list[Any] = []

    def attach(self, engine: Engine) -> None:
        """Attach it before any handler that works after a step."""
        engine.add_event_handler(Events.ITERATION_STARTED | Events.ITERATION_COMPLETED, self._mark)

    def take(self) -> list[float]:
        """Those of all ranks since the last call. Every rank must call it, once the device has caught up."""
        own = list(map(self._clock.seconds_between, self._marks[::2], self._marks[1::2]))
        self._marks.clear()
        return [seconds for some in from_all_ranks(own) for seconds in some]

    def _mark(self) -> None:
        self._marks.append(self._clock.mark())
