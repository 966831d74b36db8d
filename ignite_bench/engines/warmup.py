"""Real train steps before the clock starts, whose effect on learning is then undone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ignite_bench.data.loader import Loader
from ignite_bench.engines.learner import Learner
from ignite_bench.engines.training import quiet_engine
from ignite_bench.handlers.metrics import EpochHistory
from ignite_bench.handlers.ranks import barrier
from ignite_bench.handlers.timers import DeviceTimer, EpochTimer
from ignite_bench.handlers.windows import LogWindows
from ignite_bench.records.files import scratch_file
from ignite_bench.torch_state import preserved_random_state

SOLO_STEPS = 5


def warm_up(learner: Learner, loader: Loader, steps: int, device: torch.device) -> float:
    """Returns the seconds that it took."""
    if steps == 0:
        return 0.0
    stopwatch = DeviceTimer(device)
    engine = quiet_engine(learner.step)
    # These launch kernels of their own, which CUDA loads on first use.
    windows = LogWindows(EpochTimer(device).attach(engine)).attach(engine)
    EpochHistory(windows).attach(engine)
    with _undone(learner, loader, device):
        engine.run(loader, epoch_length=steps)
    stopwatch.pause()
    return stopwatch.value()


def time_solo_steps(learner: Learner, loader: Loader, device: torch.device) -> list[float]:
    """This rank's own step times. With gradient sync, every rank takes as long as the slowest."""
    engine = quiet_engine(learner.step)
    timer = EpochTimer(device).attach(engine)
    with _undone(learner, loader, device), learner.sync.switched_off():
        barrier()  # all at once, so that they compete for the machine as they will in training
        engine.run(loader, epoch_length=SOLO_STEPS)
    return timer.step_seconds


@contextmanager
def _undone(learner: Learner, loader: Loader, device: torch.device) -> Iterator[None]:
    parts: tuple[Any, ...] = (learner.model, learner.optimizer, learner.precision)
    loader.epoch = 0  # not the images that will be timed, which would then come from the page cache
    # Neither on the device, which the model may only just fit, nor on the heap, whose peak it would raise.
    with scratch_file() as snapshot, preserved_random_state(device):
        torch.save([part.state_dict() for part in parts], snapshot)
        yield
        snapshot.seek(0)
        for part, state in zip(parts, torch.load(snapshot, "cpu", weights_only=True), strict=True):
            part.load_state_dict(state)
    learner.sync.restart()
    loader.pipeline.settle()
