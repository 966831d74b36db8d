"""Calling the user's factory, and checking what it gives."""

import copy
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import torch
from ignite.metrics import Metric
from torch import nn
from torch.utils.data import DataLoader

from ignite_bench.common.errors import ConfigError, first_line
from ignite_bench.machine.torch_state import torch_state
from ignite_bench.options.callables import stored_name
from ignite_bench.options.config import RunConfig
from ignite_bench.workloads.importing import current_folder_importable, imported
from ignite_bench.workloads.own.definition import Workload
from ignite_bench.workloads.own.samples import is_stream, seeded

_used_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def build_workload(config: RunConfig, only_to_check: bool = False) -> Workload:
    """A run trains, casts and lowers the model. So one that the caller holds is copied, and none is used twice."""
    name = f"--workload {stored_name(config.workload)}"
    factory = imported(config.workload, "workload") if isinstance(config.workload, str) else config.workload
    takes_a_path = callable(factory) and "dataset_path" in inspect.signature(factory).parameters
    if config.dataset_path and not takes_a_path:
        raise ConfigError(f"{name} takes no dataset_path. Leave out the path, or give the factory that argument.")
    workload, is_new = (factory, False) if isinstance(factory, Workload) else _call(factory, config, name)
    if fault := next(_faults(workload), None):
        raise ConfigError(f"{name} {fault}")
    if not is_new or (only_to_check and not isinstance(config.workload, str)):
        return replace(workload, model=copy.deepcopy(workload.model))
    layers = [module for module in workload.model.modules() if list(module.parameters(recurse=False))]
    if any(layer in _used_modules for layer in layers) and not only_to_check:
        raise ConfigError(
            f"{name} gives layers that an earlier run has changed. Build or load them within the factory."
        )
    _used_modules.update(layers)
    return workload


def _call(factory: Callable[..., Workload], config: RunConfig, name: str) -> tuple[Workload, bool]:
    """Its answer, and whether it made any parameter."""
    made: list[bool] = []
    try:
        with (
            torch_state(RunConfig(), torch.device("cpu")),
            seeded(config.seed or 0),
            current_folder_importable(),
            nn.modules.module.register_module_parameter_registration_hook(lambda *_: made.append(True)),
        ):
            return factory(**{"dataset_path": config.dataset_path} if config.dataset_path else {}), bool(made)
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise ConfigError(f"{name} cannot be built: {cause}. --debug shows where.") from error


def _faults(workload: Workload) -> Iterator[str]:
    if not isinstance(workload, Workload):
        yield f"gave a {type(workload).__name__}. Return an ignite_bench.Workload; for a bare classifier, use --model."
    if not isinstance(workload.model, nn.Module):
        yield f"has a {type(workload.model).__name__} as its model. Give a torch.nn.Module."
    for name in ("loss", "count", "collate", "optimizer", "predict"):
        if not callable(value := getattr(workload, name)) and (value is not None or name == "loss"):
            yield f"has a {type(value).__name__} as its {name}. Give a function, as help(Workload) shows."
    if isinstance(workload.loss, nn.modules.loss._Loss):
        yield "has a criterion as its loss. Give: lambda model, batch: criterion(model(batch[0]), batch[1])"
    for name, data in (
        ("data", workload.data),
        *([("test_data", workload.test_data)] * (workload.test_data is not None)),
    ):
        if isinstance(data, DataLoader):
            yield f"has a DataLoader as its {name}. Give its .dataset, and its collate_fn as collate."
        if isinstance(data, str | Iterator) or (is_stream(data) and not isinstance(data, Iterable)):
            yield f"has a {type(data).__name__} as its {name}. Give a Dataset, which can be read again in each epoch."
    if not (isinstance(workload.unit, str) and workload.unit.isprintable() and workload.unit):
        yield f"has the unit {workload.unit!r}. Give a plural noun, such as tokens."
    if workload.unit == "tokens" and not workload.count:
        yield 'has the unit tokens and no count. Add one, such as count=lambda batch: batch["input_ids"].numel()'
    metrics = workload.metrics or {}
    if not (isinstance(metrics, Mapping) and all(isinstance(metric, Metric) for metric in metrics.values())):
        yield 'has metrics that are no dict of Ignite\'s. Give one such as {"accuracy": Accuracy()}.'
    if "samples" in metrics:
        yield "has a metric called samples, which is the name of their count. Rename it."
    if metrics and workload.test_data is None:
        yield "has metrics and no test_data. Add it, or leave them out."
