"""When in a step each gradient is ready, which tells how much of its exchange the backward pass can hide."""

import statistics
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from ignite_bench.handlers.clock import clock_for
from ignite_bench.results.records import Gradients
from ignite_bench.training.learner import Learner
from ignite_bench.workloads.workload import Feed

QUICK_STEP_SECONDS = 1


def time_the_gradients(learner: Learner, feed: Feed, step_seconds: float) -> Gradients | None:
    """None where no hook runs, as in inference and in the replay of a CUDA graph."""
    clock, batch = clock_for(learner.device), next(iter(feed.train))
    feed.train.settle()
    marks: dict[Tensor, Any] = {}
    shares: dict[Tensor, list[float]] = {}

    def mark(weight: Tensor) -> None:
        marks[weight] = clock.mark()

    with ExitStack() as hooks, learner.sync.switched_off():
        for parameter in filter(lambda each: each.requires_grad, learner.model.parameters()):
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(mark))
        for _ in range(3 if step_seconds < QUICK_STEP_SECONDS else 1):
            marks.clear()
            start = clock.mark()
            learner.step(None, batch)
            end = clock.mark()
            clock.synchronize()
            for weight, ready in marks.items():
                share = clock.seconds_between(start, ready) / clock.seconds_between(start, end)
                shares.setdefault(weight, []).append(share)
    ordered = sorted((round(statistics.median(own), 4), weight.nbytes) for weight, own in shares.items())
    return {"bytes": [size for _, size in ordered], "ready": [share for share, _ in ordered]} if ordered else None
