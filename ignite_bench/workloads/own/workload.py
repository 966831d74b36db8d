"""The user's Workload behind the boundary that the harness knows."""

import hashlib
from itertools import islice
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from ignite_bench.common.errors import OUT_OF_MEMORY, BenchError, ConfigError, first_line
from ignite_bench.handlers.metrics import leaf_metrics
from ignite_bench.handlers.ranks import from_all_ranks
from ignite_bench.machine.cores import RankShare
from ignite_bench.machine.torch_state import evaluating, leaving_no_trace
from ignite_bench.options.callables import stored_name
from ignite_bench.options.config import RunConfig, Settings
from ignite_bench.options.precisions import PRECISIONS
from ignite_bench.results.records import DatasetFacts, Notice
from ignite_bench.workloads.batching import check_length
from ignite_bench.workloads.defaults import with_model_defaults, workers_for_a_gpu
from ignite_bench.workloads.fingerprint import function_facts
from ignite_bench.workloads.own.definition import Workload
from ignite_bench.workloads.own.feed import OwnFeed
from ignite_bench.workloads.own.objective import Counted, OwnObjective, Wrapped
from ignite_bench.workloads.own.samples import Next, Rows, Server, is_stream, seeded
from ignite_bench.workloads.workload import Feed, Objective, Split

STREAM_STEPS = 100  # of an epoch, where the data has no length and does not end before
CPU = torch.device("cpu")


class OwnWorkload:
    def __init__(self, workload: Workload) -> None:
        self._workload, self.unit = workload, workload.unit
        self._samples = _length(workload.data)

    def with_defaults(self, config: RunConfig, share: RankShare) -> RunConfig:
        workload = self._workload
        has_convolutions = any(isinstance(module, nn.Conv2d) for module in workload.model.modules())
        has_optimizer = bool(workload.optimizer and not config.inference)
        config = with_model_defaults(config, share.device, has_convolutions, has_optimizer)
        if self._samples is None and not config.epoch_length:
            config = config.with_defaults({"epoch_length": self._steps_of_stream(config, share)})
        is_scored = (
            workload.test_data is not None and not config.inference and (workload.metrics or not workload.predict)
        )
        workers = workers_for_a_gpu(share) if share.device.type == "cuda" else 0
        return config.with_defaults(
            {
                "evaluate": "epoch" if config.target_accuracy else "end" if is_scored else "none",
                "num_workers": min(workers, 1) if is_stream(workload.data) or self._has_test_stream else workers,
            }
        )

    def check(self, settings: Settings, share: RankShare) -> None:
        if self._samples is not None:
            check_length(settings, self._samples, "samples")
        if settings.evaluate != "none" and self._workload.test_data is None:
            raise ConfigError(f"--evaluate {settings.evaluate} needs test_data, and the workload has none. Add it.")
        if settings.target_accuracy and "accuracy" not in (self._workload.metrics or {}):
            raise ConfigError("--target_accuracy needs a metric called accuracy. Add it to the workload's metrics.")

    def describe(self, settings: Settings) -> tuple[DatasetFacts, list[Notice]]:
        """The fingerprint leaves out the values, which a factory may draw anew for each seed."""
        data, test = self._workload.data, self._workload.test_data
        name, test_samples = type(data).__name__, 0 if test is None else _length(test)
        lengths = [None if is_stream(each) else len(each) for each in (data, test)]  # a stream's may be a rank's share
        facts: DatasetFacts = {
            "name": name,
            "format": "iterable" if is_stream(data) else "map-style",
            "synthetic": False,
        }
        facts |= {"num_classes": None, "train_samples": self._samples, "test_samples": test_samples}
        facts["fingerprint"] = hashlib.sha256(repr((name, lengths)).encode()).hexdigest()[:16]
        if self._samples is not None:
            facts["full_epoch_steps"] = self._samples // settings.global_batch_size
        return facts, []

    def build_model(self, settings: Settings) -> nn.Module:
        model = self._workload.model.cpu()
        if settings.inference or not model.training:  # else its parts keep their modes, as frozen batch norm must
            model.train(not settings.inference)
        is_lazy = any(map(nn.parameter.is_lazy, model.parameters()))
        if settings.device == "cpu" or settings.channels_last or settings.lower_convs or is_lazy:
            try:
                self.try_model(Wrapped(model), settings)
                if settings.device == "cpu" and settings.evaluate != "none":
                    self._try_metrics(Wrapped(model), settings)
            except BenchError:
                raise
            except Exception as error:
                if OUT_OF_MEMORY.search(str(error)):
                    raise
                raise ConfigError(
                    f"--workload {stored_name(settings.workload)} fails on its first samples: {type(error).__name__}: "
                    f"{first_line(error)}. --debug shows where."
                    + " That trial is on the CPU; --stock leaves it out."
                    * (settings.device != "cpu")
                ) from error
        if not any(parameter.requires_grad for parameter in model.parameters()) and not settings.inference:
            raise ConfigError("The workload's model has no parameter to train. Set requires_grad on some.")
        functions = settings.workload, self._workload.loss, self._workload.optimizer, self._workload.collate
        return Wrapped(model, PRECISIONS[settings.precision].casts_model, repr(list(map(function_facts, functions))))

    def try_model(self, model: nn.Module, settings: Settings) -> None:
        try:
            self._try(model, settings, min(2, settings.batch_size))
        except (RuntimeError, IndexError, ValueError, AssertionError):  # a loss may need its whole batch
            self._try(model, settings, settings.batch_size)

    def _try(self, model: nn.Module, settings: Settings, size: int) -> None:
        objective = self.objective(settings)
        step = objective.infer if settings.inference else objective.loss
        with torch.set_grad_enabled(not settings.inference), leaving_no_trace(model, CPU):
            step(model, self._first_batch("train", size))

    def _try_metrics(self, model: nn.Module, settings: Settings) -> None:
        """Now, rather than after the training."""
        objective = self.objective(settings)
        try:
            with evaluating(model), leaving_no_trace(model, CPU):
                output = objective.predict(model, self._first_batch("test", settings.batch_size))
                for metric in leaf_metrics(objective.metrics(CPU).values()):
                    metric.iteration_completed(SimpleNamespace(state=SimpleNamespace(output=output)))  # type: ignore[arg-type]
        except (ValueError, TypeError) as error:
            if isinstance(error, BenchError):
                raise
            raise ConfigError(
                f"The workload cannot be evaluated: {first_line(error)}. Give it predict=, a function of the model and "
                "the batch that returns what its metrics take."
            ) from error

    def _first_batch(self, split: Split, size: int) -> Counted:
        data = self._workload.data if split == "train" else self._workload.test_data
        request = (
            Next(split, 0, 0, 0, size, 0, 0) if is_stream(data) else Rows(split, [*range(min(size, len(data)))], 0)
        )
        if not (answer := Server(self._workload)[request]).samples:
            raise ConfigError(f"The workload's {'test_' * (split == 'test')}data is empty. Check its source.")
        return Counted(answer.batch, answer.units)

    def objective(self, settings: Settings) -> Objective:
        return OwnObjective(self._workload)

    def open_feed(self, settings: Settings, device: torch.device, rank: int) -> Feed:
        steps = settings.epoch_length or (self._samples or 0) // settings.global_batch_size
        return OwnFeed(self._workload, min(from_all_ranks(steps)), settings, device, rank)

    @property
    def _has_test_stream(self) -> bool:
        return self._workload.test_data is not None and is_stream(self._workload.test_data)

    def _steps_of_stream(self, config: RunConfig, share: RankShare) -> int | None:
        """None if the stream ends first, which then gives its length."""
        most = STREAM_STEPS * (config.global_batch_size or 1)
        if share.ranks == 1:  # of several, each may see only its own part
            with seeded(config.seed or 0):
                if (samples := sum(1 for _ in islice(self._workload.data, most + 1))) <= most:
                    self._samples = samples
                    return None
        return STREAM_STEPS


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):  # a chain of streams has the method, and raises
        return None
