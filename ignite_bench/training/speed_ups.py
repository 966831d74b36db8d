"""The model's share of the speed-ups."""

from dataclasses import replace
from typing import cast

import torch
from torch import nn

from ignite_bench.common.errors import ConfigError, first_line
from ignite_bench.kernels.lowering import lower_convolutions, restore_convolutions
from ignite_bench.options.callables import stored_name
from ignite_bench.options.config import Settings
from ignite_bench.options.declarations import SpeedOptions
from ignite_bench.results.notices import notice
from ignite_bench.results.records import Notice
from ignite_bench.workloads.workload import OpenWorkload


def speed_up(
    model: nn.Module, workload: OpenWorkload, settings: Settings, asked: SpeedOptions[None]
) -> tuple[Settings, list[Notice]]:
    """In place. Defaults that the model cannot take are dropped with a notice; a `view` is the usual cause."""
    if not (settings.channels_last or settings.lower_convs):
        return settings, []
    try:
        if settings.channels_last:
            model.to(memory_format=torch.channels_last)
        if settings.lower_convs:
            lower_convolutions(model)
        workload.try_model(model, settings)
    except RuntimeError as error:
        if asked.channels_last or asked.lower_convs:
            raise ConfigError(
                f"{stored_name(settings.subject)} cannot run with channels innermost ({first_line(error)}). "
                "Leave out --channels_last and --lower_convs."
            ) from error
        restore_convolutions(model.to(memory_format=torch.contiguous_format))
        dropped = notice("channels_last_dropped", model=stored_name(settings.subject), cause=first_line(error))
        return replace(settings, channels_last=False, lower_convs=False), [dropped]
    return settings, []


def compiled(model: nn.Module, mode: bool | str) -> nn.Module:
    if not isinstance(mode, str):
        return model
    # After a few recompilations in one process, torch.compile would quietly run the model uncompiled.
    torch.compiler.reset()
    return cast(nn.Module, torch.compile(model, mode=mode))
