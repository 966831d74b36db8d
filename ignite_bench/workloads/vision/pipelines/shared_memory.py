"""Loader workers hand over batches through shared memory, of which a container has only 64 MiB by default."""

import math
import shutil

from ignite_bench.common import units
from ignite_bench.common.errors import DeviceError
from ignite_bench.options.config import Settings

BATCHES_PER_WORKER = 2  # the DataLoader's prefetch_factor
BATCHES_IN_USE = 2


def free_shared_memory() -> int | None:
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:  # other systems have no such limit
        return None


def check_shared_memory(settings: Settings, ranks_here: int) -> None:
    if not settings.num_workers or (free := free_shared_memory()) is None:
        return
    batch = settings.batch_size * 3 * settings.image_size**2 * (1 if settings.prefetch else 4)
    needed = ranks_here * batch * (BATCHES_PER_WORKER * settings.num_workers + BATCHES_IN_USE)
    if needed > free:
        raise DeviceError(
            f"The loader workers need {units.memory(needed)} of shared memory, and /dev/shm has {units.memory(free)} "
            f"free. Start the container with --shm-size={math.ceil(2 * needed / 2**30)}g, or lower --num_workers "
            f"from {settings.num_workers}."
        )
