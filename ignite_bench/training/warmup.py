"""Real train steps before the clock starts, whose effect on learning is then undone."""

from ignite_bench.handlers.ranks import barrier
from ignite_bench.handlers.timers import EpochTimer
from ignite_bench.training.graph_check import capture_and_check
from ignite_bench.training.graphed_step import GraphedStep
from ignite_bench.training.learner import Learner
from ignite_bench.training.snapshots import undone
from ignite_bench.training.step import quiet_engine
from ignite_bench.workloads.workload import Batches

SOLO_STEPS = 5


def warm_up(learner: Learner, batches: Batches, steps: int) -> None:
    if steps:
        engine = quiet_engine(learner.step)
        # These launch kernels of their own, which CUDA loads on first use.
        learner.windows().attach(engine)
        with undone(learner, batches):
            engine.run(batches, epoch_length=steps)
    if isinstance(learner.step, GraphedStep):
        capture_and_check(learner, batches)


def time_solo_steps(learner: Learner, batches: Batches) -> EpochTimer:
    """Times this rank's own steps. With gradient sync, every rank takes as long as the slowest."""
    engine = quiet_engine(learner.step)
    timer = EpochTimer(learner.device, learner.count).attach(engine)
    with undone(learner, batches), learner.sync.switched_off():
        barrier()  # all at once, so that they compete for the machine as they will in training
        engine.run(batches, epoch_length=SOLO_STEPS)
    return timer
