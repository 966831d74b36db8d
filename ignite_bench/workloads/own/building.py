"""Calling the user's factory, and checking what it gives."""

import copy
import inspect
from collections.abc import Iterable, Iterator, Mapping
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


def build_workload(config: RunConfig) -> Workload:
    name = f"--workload {stored_name(config.workload)}"
    factory = imported(config.workload, "workload") if isinstance(config.workload, str) else config.workload
    takes_a_path = callable(factory) and "dataset_path" in inspect.signature(factory).parameters
    if config.dataset_path and not takes_a_path:
        raise ConfigError(f"{name} takes no dataset_path. Leave out the path, or give the factory that argument.")
    if isinstance(factory, Workload):
        workload = replace(factory, model=copy.deepcopy(factory.model))  # training must not change the caller's
    else:
        try:
            with torch_state(RunConfig(), torch.device("cpu")), seeded(config.seed or 0), current_folder_importable():
                workload = factory(**{"dataset_path": config.dataset_path} if config.dataset_path else {})
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise ConfigError(f"{name} cannot be built: {cause}. --debug shows where.") from error
    if fault := next(_faults(workload), None):
        raise ConfigError(f"{name} {fault}")
    return workload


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
