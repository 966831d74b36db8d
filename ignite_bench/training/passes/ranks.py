"""The passes for several ranks."""

from collections.abc import Callable

from torch import nn

from ignite_bench.common.text import few
from ignite_bench.handlers.ranks import from_all_ranks
from ignite_bench.results.notices import notice
from ignite_bench.training.learner import Learner
from ignite_bench.training.passes.base import Pass
from ignite_bench.training.precision.policy import Precision
from ignite_bench.training.sync.allreduce import AllReduce, HalfAllReduce
from ignite_bench.training.sync.base import DdpOptions, Sync
from ignite_bench.training.sync.partial import PartialUpdate
from ignite_bench.training.sync.per_optimizer import PerOptimizer
from ignite_bench.training.sync.powersgd import PowerSGD

STRATEGIES: dict[str, Callable[[nn.Module, Precision, DdpOptions], Sync]] = {
    "allreduce": AllReduce,
    "fp16": HalfAllReduce,
    "powersgd": PowerSGD,
    "partial": PartialUpdate,
}


class SyncBatchNorm(Pass):
    name = "sync_bn"
    needs_the_run = True

    def apply(self, learner: Learner) -> None:
        nn.SyncBatchNorm.convert_sync_batchnorm(learner.model)


class GradientSync(Pass):
    name = "sync"
    needs_the_run = True

    def apply(self, learner: Learner) -> None:
        settings, seen = learner.settings, from_all_ranks(learner.observation)
        unused = list(dict.fromkeys(name for each in seen for name in each.unused_parameters))
        options = DdpOptions(
            bucket_megabytes=settings.bucket_mb,
            as_views=not (settings.stock or settings.uses_apex),  # Apex detaches gradients in place
            is_captured=bool(settings.cuda_graph),
            finds_unused=bool(unused) or settings.find_unused_parameters,
            shares_buffers=any(each.changes_buffers for each in seen),
        )
        strategy, precision = STRATEGIES[str(settings.sync)], learner.precision
        if learner.workload.step and strategy is not PartialUpdate:  # which sends no gradients
            learner.sync = PerOptimizer(
                learner.wrapped, learner.optimizers, lambda part, own: strategy(part, precision, own), options
            )
        else:
            learner.sync = strategy(learner.wrapped, precision, options)
        learner.module = learner.sync.module
        if unused and learner.sync.finds_unused:
            learner.notices.append(notice("unused_parameters", count=len(unused), names=few(unused)))
