"""The learning rate at each step."""

import math
from collections.abc import Callable

import numpy as np
import torch
from ignite.engine import Engine, Events
from ignite.handlers import ParamScheduler

from ignite_bench.options.config import Settings
from ignite_bench.workloads.workload import Workload

# From the share of the steps after warm-up that is done, to the share of --lr.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "triangle": lambda done: float(np.interp(done, (0, 0.23, 1), (0.2, 1, 0.07))),
}


class Schedule(ParamScheduler):
    def __init__(
        self, optimizer: torch.optim.Optimizer, group: int, workload: Workload, settings: Settings, epoch_steps: int
    ) -> None:
        super().__init__(optimizer, "lr", param_group_index=group)
        self._peak: float = optimizer.param_groups[group].get("initial_lr", settings.lr)
        self._decay = SCHEDULES.get(settings.lr_schedule) or workload.schedule or SCHEDULES["constant"]
        self._rising_steps = round(settings.lr_warmup_epochs * epoch_steps)
        self._falling_steps = settings.max_epochs * epoch_steps - self._rising_steps
        self._trained_steps = (optimizer.param_groups[group].get("epochs") or math.inf) * epoch_steps

    def attach_to(self, trainer: Engine) -> None:
        self.event_index = trainer.state.iteration  # of a resumed run
        if self._rising_steps or self._decay is not SCHEDULES["constant"] or self._trained_steps < math.inf:
            trainer.add_event_handler(Events.ITERATION_STARTED, self)

    def get_param(self) -> float:
        if self.event_index >= self._trained_steps:
            return 0.0
        if self.event_index < self._rising_steps:
            return self._peak * (self.event_index + 1) / self._rising_steps
        return self._peak * self._decay((self.event_index - self._rising_steps) / self._falling_steps)
