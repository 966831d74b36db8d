"""The train step as one CUDA graph. A replay runs no Python, so whatever varies must be a tensor at a fixed address."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from ignite.engine import Engine
from torch import Tensor

from ignite_bench.machine import cuda_graphs
from ignite_bench.training.step import TrainStep
from ignite_bench.training.sync.base import Sync
from ignite_bench.workloads.workload import Batch, Inputs, Outputs


class GraphedStep:
    """Runs eagerly until it is captured, and afterwards for a batch of another shape."""

    def __init__(
        self, step: TrainStep, prepare: Callable[[Inputs], Batch], optimizer: torch.optim.Optimizer, sync: Sync
    ) -> None:
        self._step, self._prepare, self._optimizer, self._sync = step, prepare, optimizer, sync
        self._graphs: dict[bool, cuda_graphs.Graph[Outputs]] = {}  # by whether gradient sync is on
        self._inputs: Inputs = ()
        self._rates = [torch.zeros((), device=group["params"][0].device) for group in optimizer.param_groups]
        keep_state_in_place(optimizer)

    def __call__(self, engine: Engine | None, inputs: Inputs) -> Outputs:
        graph = self._graphs.get(self._sync.is_on)
        if graph is None or [tensor.shape for tensor in inputs] != [tensor.shape for tensor in self._inputs]:
            return self._step(engine, self._prepare(inputs))
        self._copy_in(inputs)
        graph.replay()
        return self._copy_out(graph.outputs)

    def capture(self, inputs: Inputs) -> None:
        """Call it after some eager steps, in which the libraries set themselves up."""
        self._inputs = self._inputs or tuple(tensor.clone() for tensor in inputs)
        self._optimizer.zero_grad()  # so that their memory is given back before the graph takes its own
        with self._rates_on_the_device():
            self._graphs[self._sync.is_on] = cuda_graphs.Graph(
                lambda: self._step(None, self._prepare(self._inputs)), next(iter(self._graphs.values()), None)
            )

    def close(self) -> None:
        """NCCL cannot shut down while a graph holds its communicator."""
        while self._graphs:
            self._graphs.popitem()[1].release()

    def _copy_in(self, inputs: Inputs) -> None:
        for fixed, tensor in zip(self._inputs, inputs, strict=True):
            fixed.copy_(tensor)
        for rate, group in zip(self._rates, self._optimizer.param_groups, strict=True):
            rate.fill_(group["lr"])

    def _copy_out(self, outputs: Outputs) -> Outputs:
        """The next replay overwrites the graph's own, and a log window keeps each loss until it closes."""
        return {name: tensor.clone() for name, tensor in outputs.items()}

    @contextmanager
    def _rates_on_the_device(self) -> Iterator[None]:
        """Only for the capture: schedules and checkpoints go on seeing plain numbers."""
        groups = self._optimizer.param_groups
        before = [dict(group) for group in groups]
        for group, rate in zip(groups, self._rates, strict=True):
            group["lr"] = rate
            if "capturable" in group:
                group["capturable"] = True
        try:
            yield
        finally:
            for group, settings in zip(groups, before, strict=True):
                group.update(settings)


def keep_state_in_place(optimizer: torch.optim.Optimizer) -> None:
    """`load_state_dict` replaces the optimizer's tensors, while the graph would go on updating the old ones."""
    held: dict[Tensor, dict[str, Tensor]] = {}

    def hold(optimizer: torch.optim.Optimizer, _: dict[str, Any]) -> None:
        held.update({weight: dict(state) for weight, state in optimizer.state.items()})

    def put_back(optimizer: torch.optim.Optimizer) -> None:
        for weight, state in held.items():
            loaded = optimizer.state[weight]
            loaded.update({name: tensor.copy_(loaded[name]) for name, tensor in state.items()})

    optimizer.register_load_state_dict_pre_hook(hold)
    optimizer.register_load_state_dict_post_hook(put_back)
