"""Refusing a sweep before its first run if any of its combinations would be refused."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch

from ignite_bench.apex_install import check_apex
from ignite_bench.checkpointing.folder import holds_checkpoint
from ignite_bench.data.dataset import Dataset
from ignite_bench.data.shared_memory import check_shared_memory
from ignite_bench.data.sources import open_dataset
from ignite_bench.devices import select_device
from ignite_bench.environment import usable_cores
from ignite_bench.launch.placement import place
from ignite_bench.launch.supervisor import check_can_supervise
from ignite_bench.models.build import build_model, fit_speed_ups
from ignite_bench.records.config import RunConfig
from ignite_bench.records.errors import BenchError, CheckpointError, ConfigError
from ignite_bench.resolution import resolve_for_data, resolve_for_device
from ignite_bench.sweeps.folder import result_path
from ignite_bench.sweeps.plan import PlannedRun, Sweep, setting_words
from ignite_bench.torch_state import torch_state

CPU = torch.device("cpu")


def check_every_combination(sweep: Sweep) -> None:
    check_can_supervise()
    checker = _Checker()
    for config in sweep.configs:
        try:
            checker.check(config)
        except BenchError as error:
            if not sweep.swept:
                raise
            raise type(error)(f"With {setting_words(sweep.setting(config))}: {error}") from error


def check_checkpoints_are_own(pending: Iterable[PlannedRun], folder: Path) -> None:
    """A run writes its result before its first checkpoint. Resuming another's would pass old timings off as new."""
    for run in pending:
        if run.config.checkpoint_dir and not run.config.overwrite and not result_path(run, folder).exists():
            saved = Path(run.config.checkpoint_dir).expanduser()
            if holds_checkpoint(saved):
                raise CheckpointError(
                    f"{saved} holds a checkpoint of a run that is not in {folder}. "
                    "Remove it, or choose another --checkpoint_dir."
                )


class _Checker:
    """Reads each dataset once in a row, and tries each model once for each kind of input."""

    def __init__(self) -> None:
        self._data: dict[object, Dataset] = {}
        self._tried: set[object] = set()

    def check(self, asked: RunConfig) -> None:
        if asked.uses_apex:
            check_apex(asked)
        asked, placement = place(asked, "sweep")
        if placement and len(placement.ranks) < placement.world_size:
            raise ConfigError(
                "A sweep starts its own ranks, on one machine. Leave out torchrun, srun and --nnodes; "
                "for several machines, do each run by itself and `compare` the results."
            )
        device, ranks = select_device(asked.device), placement.world_size if placement else 1
        config = resolve_for_device(asked, device, ranks)
        config = resolve_for_data(config, self._dataset(config, device), device, max(1, usable_cores() // ranks))
        check_shared_memory(config, ranks)
        shape = config.image_size, config.num_classes, config.recipe, config.batch_size == 1, config.sync_bn
        if (trial := (config.model_name, *shape, asked.channels_last, asked.lower_convs)) not in self._tried:
            self._tried.add(trial)
            with torch_state(replace(config, retain_heap=False, threads=torch.get_num_threads()), CPU):
                build_model(fit_speed_ups(config, asked)[0], CPU)

    def _dataset(self, config: RunConfig, device: torch.device) -> Dataset:
        generated = config.recipe, config.num_classes, config.global_batch_size, config.epoch_length, device.type
        key = (config.dataset_path, config.dataset, config.skip_corrupt) if config.dataset_path else generated
        if key not in self._data:
            self._data = {key: open_dataset(config, device)}
        return self._data[key]
