from ignite_bench.training.sync.allreduce import AllReduce, HalfAllReduce
from ignite_bench.training.sync.base import Sync
from ignite_bench.training.sync.partial import PartialUpdate
from ignite_bench.training.sync.powersgd import PowerSGD

STRATEGIES: dict[str | None, type[Sync]] = {
    None: Sync,
    "allreduce": AllReduce,
    "fp16": HalfAllReduce,
    "powersgd": PowerSGD,
    "partial": PartialUpdate,
}
