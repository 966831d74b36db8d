"""The public description of a workload. Importing it does not import torch."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ignite.metrics import Metric
    from torch import Tensor, nn, optim


@dataclass(frozen=True, eq=False)
class Workload:
    """Your own model, data and loss, for `--workload module:factory` or `run(workload=factory)`.

    `data` and `test_data` are torch Datasets, map-style or iterable. `loss(model, batch)` gives a scalar tensor, the
    mean over the batch's units; the batch is on the device, and the call runs at the run's precision.

    `count(batch)` gives the `unit`s in a batch while it is still on the CPU; by default, its samples. `collate` makes
    a batch from a list of samples. `optimizer(parameters)` replaces --optimizer. `metrics` are Ignite's, and get what
    `predict(model, batch)` returns for the test data; by default, the model's logits and the targets.
    """

    model: "nn.Module"
    data: Any
    loss: "Callable[[Any, Any], Tensor]"
    _: KW_ONLY
    unit: str = "samples"
    count: Callable[[Any], Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    optimizer: "Callable[[list[Tensor]], optim.Optimizer] | None" = None
    test_data: Any = None
    metrics: "Mapping[str, Metric] | None" = None
    predict: Callable[[Any, Any], Any] | None = None
