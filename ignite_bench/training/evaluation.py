"""Scoring the model at the run's precision."""

from collections.abc import Iterable
from functools import partial
from itertools import chain

import torch

from ignite_bench.common.errors import ConfigError
from ignite_bench.handlers.metrics import Scoreboard
from ignite_bench.machine.torch_state import evaluating
from ignite_bench.results.records import Scores
from ignite_bench.training.learner import Learner
from ignite_bench.training.step import quiet_engine
from ignite_bench.workloads.nested import Counted
from ignite_bench.workloads.objective import fresh_metrics, predict


def evaluate(learner: Learner, shard: Iterable[Counted]) -> Scores:
    """With several ranks, each must call it with its own shard."""
    forward = partial(predict, learner.workload, learner.forward)
    engine = quiet_engine(lambda engine, batch: forward(batch))
    scoreboard = Scoreboard(fresh_metrics(learner.workload, learner.device), lambda batch: batch.units).attach(engine)
    # Autotuning for the last batch's shape would empty the allocator's cache, at the next epoch's cost.
    autotunes, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        with evaluating(learner.model):
            # A shard can be empty, and skipped samples can leave it shorter than planned.
            batches = learner.sync.in_step_with_others(shard, forward)
            if (first := next(batches, None)) is not None:
                engine.run(chain([first], batches))
    finally:
        torch.backends.cudnn.benchmark = autotunes
    scores = scoreboard.compute()
    for name in ("accuracy", "top5", "loss"):  # summaries, targets and gates read these
        value: object = scores.get(name) or 0
        if not isinstance(value, int | float) or (name != "loss" and not 0 <= value <= 1):
            kind = "one number" if name == "loss" else "one number from 0 to 1"
            raise ConfigError(f"The metric called {name} gave {value!r:.40}, not {kind}. Give it another name.")
    return scores
