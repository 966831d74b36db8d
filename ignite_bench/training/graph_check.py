"""Capturing the step, and checking before the clock starts that its replays do what eager steps do.

All eager steps come first: beside the graph's own memory, a large batch would leave no room for them.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count

import torch

from ignite_bench.common.errors import OUT_OF_MEMORY, ConfigError, RunError, first_line
from ignite_bench.common.files import scratch_file
from ignite_bench.training.graph_mismatches import output_mismatches, state_mismatches
from ignite_bench.training.graphed_step import GraphedStep
from ignite_bench.training.learner import Learner
from ignite_bench.training.snapshots import Snapshot, current_state, undone
from ignite_bench.workloads.workload import Batches, Inputs, Outputs

# DDP times its first ten steps, with events that it waits for in the eleventh.
DDP_EAGER_STEPS = 11
MOST_OVERFLOWS = 20
# Large enough to move half-precision weights, too small to diverge, and so far apart that no one rate passes for two.
TRIAL_RATES = (0.004, 0.001, 0.002)


@dataclass(frozen=True)
class EagerStep:
    inputs: Inputs
    rate: float
    before: Snapshot
    outputs: Outputs
    after: Snapshot


def capture_and_check(learner: Learner, loader: Batches) -> None:
    """Every rank must call it."""
    step = learner.step
    assert isinstance(step, GraphedStep)
    with undone(learner, loader), ExitStack() as files:
        batches = _new_batches(loader)
        _settle(learner, batches, DDP_EAGER_STEPS if learner.sync.has_ranks else 1)
        eager_steps, before = [], Snapshot(learner, files.enter_context(scratch_file()))
        for rate in TRIAL_RATES:
            outputs = _step_at(rate, learner, inputs := next(batches))
            after = Snapshot(learner, files.enter_context(scratch_file()))
            eager_steps.append(EagerStep(inputs, rate, before, outputs, after))
            before = after
        if learner.sync.has_ranks:  # for the steps that are timed without gradient sync
            with learner.sync.switched_off():
                _step_at(0, learner, next(batches))
                _capture(step, next(batches))
        _capture(step, next(batches))
        if mismatch := next(_mismatches(learner, eager_steps), None):
            raise RunError(
                f"--cuda_graph failed its self-check: {mismatch}. A replay runs no Python, so the model must not keep "
                "numbers of its own or replace its tensors between steps. Leave out --cuda_graph."
            )


def _new_batches(loader: Batches) -> Iterator[Inputs]:
    """Each is also rolled along the batch, so that even a recipe with one fixed batch gives different ones."""
    shifts = count()
    while True:
        for inputs in loader:
            shift = next(shifts)
            yield tuple(torch.empty_like(tensor).copy_(tensor.roll(shift, 0)) for tensor in inputs)


def _settle(learner: Learner, batches: Iterator[Inputs], fewest_steps: int) -> None:
    """Until the loss scale stops overflowing, since a skipped step would show nothing of the optimizer."""
    clean_steps = 0
    for number in range(1, fewest_steps + MOST_OVERFLOWS):
        skipped = learner.precision.skipped_steps
        _step_at(0, learner, next(batches))
        clean_steps = clean_steps + 1 if learner.precision.skipped_steps == skipped else 0
        if number >= fewest_steps and clean_steps >= 2:
            return


def _step_at(rate: float, learner: Learner, inputs: Inputs) -> Outputs:
    for group in learner.optimizer.param_groups:
        group["lr"] = rate
    return learner.step(None, inputs)


def _capture(step: GraphedStep, inputs: Inputs) -> None:
    try:
        step.capture(inputs)
    except RuntimeError as error:
        # Ending a broken capture raises an error of its own, on top of the one that broke it.
        first = error.__context__ if isinstance(error.__context__, RuntimeError) else error
        if OUT_OF_MEMORY.search(str(first)):
            raise first from None
        raise ConfigError(
            f"--cuda_graph cannot capture this model: {first_line(first)}. A captured step must not read values on the "
            "host, as .item() or an `if` on a tensor do, nor copy new ones from it. Leave out --cuda_graph; "
            "--debug shows where."
        ) from error


def _mismatches(learner: Learner, eager_steps: list[EagerStep]) -> Iterator[str]:
    replayed = []
    for eager in eager_steps:
        eager.before.restore()
        replayed.append(_step_at(eager.rate, learner, eager.inputs))
        yield from output_mismatches(eager.outputs, replayed[-1])
        yield from state_mismatches(eager.before.read(), eager.after.read(), current_state(learner))
    for eager, outputs in zip(eager_steps, replayed, strict=True):
        for mismatch in output_mismatches(eager.outputs, outputs):
            yield f"once later steps have run, {mismatch}"
