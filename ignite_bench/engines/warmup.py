"""Real train steps before the clock starts, whose effect on learning is then undone."""

import torch

from ignite_bench.data.loader import Loader
from ignite_bench.engines.graph_check import capture_and_check
from ignite_bench.engines.learner import Learner
from ignite_bench.engines.snapshots import undone
from ignite_bench.engines.training import quiet_engine
from ignite_bench.handlers.metrics import EpochHistory
from ignite_bench.handlers.ranks import barrier
from ignite_bench.handlers.timers import EpochTimer
from ignite_bench.handlers.windows import LogWindows
from ignite_bench.records.config import RunConfig

SOLO_STEPS = 5


def warm_up(learner: Learner, loader: Loader, config: RunConfig, device: torch.device) -> None:
    if config.warmup_steps:
        engine = quiet_engine(learner.step)
        # These launch kernels of their own, which CUDA loads on first use.
        windows = LogWindows(EpochTimer(device).attach(engine)).attach(engine)
        EpochHistory(windows).attach(engine)
        with undone(learner, loader, device):
            engine.run(loader, epoch_length=config.warmup_steps)
    if config.cuda_graph:
        capture_and_check(learner, loader, config, device)


def time_solo_steps(learner: Learner, loader: Loader, device: torch.device) -> EpochTimer:
    """Times this rank's own steps. With gradient sync, every rank takes as long as the slowest."""
    engine = quiet_engine(learner.step)
    timer = EpochTimer(device).attach(engine)
    with undone(learner, loader, device), learner.sync.switched_off():
        barrier()  # all at once, so that they compete for the machine as they will in training
        engine.run(loader, epoch_length=SOLO_STEPS)
    return timer
