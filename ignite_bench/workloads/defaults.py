"""The defaults that depend on what a workload brings."""

import torch

from ignite_bench.machine.cores import RankShare
from ignite_bench.options.config import RunConfig
from ignite_bench.options.option import Trait

MOST_WORKERS = 16


def with_model_defaults(
    config: RunConfig, device: torch.device, has_convolutions: bool, has_optimizer: bool = False
) -> RunConfig:
    if has_optimizer:
        config.refuse(Trait.BUILDS_OPTIMIZER, "has no effect, as the workload builds its own optimizer")
    elif not config.inference:
        config = config.with_defaults(config.optimizer_defaults())
    is_tuned = has_convolutions and not config.stock
    # Lowering gains most on the weights' gradients, and can slow a forward pass alone.
    can_lower = device.type == "cpu" and config.precision != "apex-o1" and not config.inference
    return config.with_defaults({"channels_last": is_tuned, "lower_convs": is_tuned and can_lower})


def workers_for_a_gpu(share: RankShare) -> int:
    return min(MOST_WORKERS, max(1, share.cores - 1))
