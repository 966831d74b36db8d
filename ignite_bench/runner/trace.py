"""--trace: a few steps under torch.profiler, for Perfetto or chrome://tracing."""

import gzip
import hashlib
import os
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import ignite.distributed as idist
from ignite.engine import Events
from torch.profiler import ProfilerActivity, profile, schedule

from ignite_bench.common.errors import ResultFileError
from ignite_bench.common.files import expanded, write_atomically
from ignite_bench.handlers.clock import clock_for
from ignite_bench.handlers.ranks import barrier
from ignite_bench.options.declarations import OutputOptions
from ignite_bench.results.notices import notice
from ignite_bench.results.records import Notice
from ignite_bench.training.learner import Learner
from ignite_bench.training.step import quiet_engine

TRACED_STEPS = 3
HEAD_BYTES = 2**20  # a trace's metadata comes before its events


def may_replace_trace(options: OutputOptions[Any]) -> bool:
    """A requeued job may replace the trace that it wrote itself, and no other file."""
    path = expanded(str(options.trace))
    with suppress(OSError, EOFError, zlib.error):
        if options.resume and not options.overwrite and path.is_file():
            with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
                return _owner(options).encode() in file.read(HEAD_BYTES)
    return options.overwrite


def write_trace(learner: Learner) -> list[Notice]:
    """Every rank must take the steps, and rank 0 traces them."""
    engine, device, loader, options = quiet_engine(learner.step), learner.device, learner.feed, learner.settings
    steps = 1 + TRACED_STEPS  # the first warms the profiler up
    loader.source.settle()
    # A rank that only queued its steps would go on to destroy the communicator while rank 0 still needs it.
    engine.add_event_handler(Events.COMPLETED, clock_for(device).synchronize)
    if idist.get_rank() > 0:
        engine.run(loader, epoch_length=steps)
        barrier()
        return []
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.type == "cuda" else [])]
    timetable = schedule(wait=0, warmup=1, active=TRACED_STEPS, repeat=1)
    # The records of shapes pin the gaps between a CPU's activations, so its heap would grow and fault at every step.
    with_shapes = device.type != "cpu"
    with profile(activities=activities, schedule=timetable, record_shapes=with_shapes, acc_events=True) as profiler:
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: profiler.step())
        if options.checkpoint_dir:
            profiler.preset_metadata_json("ignite_bench_job", f'"{_owner(options)}"')
        engine.run(loader, epoch_length=steps)
    barrier()
    path = expanded(str(options.trace))
    try:
        with tempfile.TemporaryDirectory() as scratch:
            profiler.export_chrome_trace(f"{scratch}/trace.json")
            content = Path(scratch, "trace.json").read_bytes()
        packed = gzip.compress(content) if path.suffix == ".gz" else content
        write_atomically(path, packed, may_replace_trace(options), "trace")
    except (OSError, ResultFileError) as error:
        return [notice("trace_not_written", cause=str(error))]
    return []


def _owner(options: OutputOptions[Any]) -> str:
    """A job is known by its checkpoint folder. Traces are passed around, so they do not hold the path itself."""
    return hashlib.sha256(os.fsencode(expanded(str(options.checkpoint_dir)).resolve())).hexdigest()
