"""Real gloo ranks that stay up for many tests, since starting them takes longer than most tests do."""

import gc
import multiprocessing
import os
import socket
import traceback
from contextlib import contextmanager
from datetime import timedelta

import ignite.distributed as idist
import pytest

from ignite_bench.machine import peak_rates
from ignite_bench.workloads.worker_pool import main_module_hidden


@contextmanager
def rank_pool(world_size, folder):
    """Yields call(function, ...), which runs it on every rank and returns their answers.

    The function's first argument is a MonkeyPatch that is undone afterwards.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = zip(*(context.Pipe() for _ in range(world_size)), strict=True)
    processes = [context.Process(target=_serve, args=(i, world_size, folder, end)) for i, end in enumerate(theirs)]
    with main_module_hidden():
        for process, end in zip(processes, theirs, strict=True):
            process.start()
            end.close()

    def call(function, *args, **kwargs):
        for connection in ours:
            connection.send((function, args, kwargs))
        answers = [connection.recv() for connection in ours]
        failures = [trace for trace, _ in answers if trace]
        assert not failures, "\n".join(failures)
        return [value for _, value in answers]

    try:
        yield call
    finally:
        for process in processes:
            process.kill()
            process.join()


def _serve(rank, world_size, folder, connection):
    os.environ.pop("SLURM_JOB_ID", None)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME=socket.if_indextoname(1))
    peak_rates.MATRIX_SIDES["cpu"] = (64, 64)  # as in conftest.py
    idist.initialize("gloo", init_method=(folder / "store").as_uri(), timeout=timedelta(seconds=90))
    while True:
        gc.collect()
        gc.freeze()  # likewise
        function, args, kwargs = connection.recv()
        try:
            with pytest.MonkeyPatch.context() as monkeypatch:
                connection.send((None, function(monkeypatch, *args, **kwargs)))
        except Exception:
            connection.send((traceback.format_exc(), None))
