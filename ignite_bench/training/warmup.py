"""Real train steps before the clock starts, whose effect on learning is then undone."""

from contextlib import ExitStack

from ignite_bench.handlers.ranks import barrier
from ignite_bench.handlers.timers import EpochTimer
from ignite_bench.handlers.windows import LogWindows
from ignite_bench.options.config import RunConfig
from ignite_bench.training.learner import Learner
from ignite_bench.training.passes.table import passes_of
from ignite_bench.training.step import quiet_engine
from ignite_bench.workloads.feed import units_in

SOLO_STEPS = 5


def warm_up(learner: Learner, asked: RunConfig) -> None:
    """It is also the trial of the passes that need whole batches or every rank."""
    with ExitStack() as trials:
        for each in reversed(passes_of(learner.settings)):
            trials.enter_context(each.tried_in_warm_up(learner, asked))
        if steps := learner.settings.warmup_steps:
            engine = quiet_engine(learner.step)
            # These launch kernels of their own, which CUDA loads on first use.
            LogWindows(learner.device, units_in).attach(engine)
            with learner.steps_undone():
                engine.run(learner.feed, epoch_length=steps)


def time_solo_steps(learner: Learner) -> EpochTimer:
    """Times this rank's own steps. With gradient sync, every rank takes as long as the slowest."""
    engine = quiet_engine(learner.step)
    timer = EpochTimer(learner.device, units_in).attach(engine)
    with learner.steps_undone(), learner.sync.switched_off():
        barrier()  # all at once, so that they compete for the machine as they will in training
        engine.run(learner.feed, epoch_length=SOLO_STEPS)
    return timer
