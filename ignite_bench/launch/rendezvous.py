"""The store at which the ranks find each other, and on which their supervisors post failures.

The supervisor of rank 0 hosts it, so it outlives every rank.
"""

import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from typing import Any

from torch.distributed import DistError, TCPStore  # type: ignore[attr-defined]

from ignite_bench.common.errors import BenchError, ConfigError, DeviceError, RunError
from ignite_bench.launch import network
from ignite_bench.launch.failures import Failure
from ignite_bench.launch.placement import LOOPBACK, Placement

POLL_SECONDS = 0.1
FAREWELL_SECONDS = 10
SHORT_TIMEOUT = 5  # for a store that may be lost, once the run has ended anyway
# A script under torchrun may do several runs, and every process counts them alike.
_runs_under_torchrun = itertools.count()


class Rendezvous:
    def __init__(self, placement: Placement, timeout: float) -> None:
        self._placement, self._timeout = placement, timeout
        try:
            store = self._open_beside_torchrun() if placement.under_torchrun else self._open()
        except DistError as error:
            raise self._nobody_answers() from error
        self._store, self.port = TimeoutStore(store, max(timeout, SHORT_TIMEOUT)), store.port

    @contextmanager
    def sharing_refusals(self) -> Iterator[None]:
        """Tell the other nodes of an error, or they would wait for this one until the timeout."""
        try:
            yield
        except BenchError as error:
            self._store.set("refusal", f"Rank {self._placement.ranks[0]} cannot start: {error}")
            raise

    def wait_for_all(self) -> None:
        placement = self._placement
        remedy = "Give each the same --nnodes and --nproc_per_node, and its own --node_rank."
        agreed = int(self._store.compare_set("world_size", "", str(placement.world_size)))
        if agreed != placement.world_size:
            self._store.set("refusal", f"The nodes expect {agreed} and {placement.world_size} ranks in all. {remedy}")
        elif self._store.add(f"claims/{placement.ranks[0]}", 1) > 1:
            self._store.set("refusal", f"Two nodes claim rank {placement.ranks[0]}. {remedy}")
        self._store.add("arrived", len(placement.ranks))
        deadline = time.monotonic() + self._timeout
        while (arrived := self._count("arrived")) < agreed and time.monotonic() < deadline and not self._refusal():
            time.sleep(POLL_SECONDS)
        if refusal := self._refusal():
            raise ConfigError(refusal)
        if arrived < agreed:
            raise DeviceError(
                f"Only {arrived} of {agreed} ranks arrived within {self._timeout:g} s. "
                "Start the run on every node, or raise --timeout."
            )

    def interface(self) -> str | None:
        """The network interface that connects the nodes. Ask once all have arrived."""
        return network.interface_towards(self._read("ignite_bench/address") or LOOPBACK)

    def tell(self, key: str, text: str) -> None:
        self._store.set(f"told/{key}", text)

    def hear(self, key: str) -> str:
        """Waits for as long as the host answers."""
        while not (text := self._read(f"told/{key}")):
            time.sleep(POLL_SECONDS)
        return text

    def post(self, failure: Failure) -> None:
        self._store.timeout = SHORT_TIMEOUT
        with suppress(DistError):  # `failures` reports a lost store
            self._store.append("failures", json.dumps(asdict(failure)) + "\n")

    def failures(self) -> list[Failure]:
        return [Failure(**json.loads(line)) for line in self._read("failures").splitlines()]

    @contextmanager
    def reporting_a_lost_store(self) -> Iterator[None]:
        try:
            yield
        except DistError as error:
            raise RunError(
                "Lost contact with the node of rank 0. Check the network, and that node's output."
            ) from error

    def close(self) -> None:
        """The host leaves last, so that the others can still read why the run ended."""
        self._store.timeout = SHORT_TIMEOUT
        with suppress(DistError):
            self._store.add("left", len(self._placement.ranks))
            deadline = time.monotonic() + FAREWELL_SECONDS
            if self._placement.has_rank_0:
                expected = self._placement.world_size if self._refusal() else self._count("arrived")
                while self._count("left") < expected and time.monotonic() < deadline:
                    time.sleep(POLL_SECONDS)
            else:
                time.sleep(3 * POLL_SECONDS)  # or this script's next run could join the store that is closing
        del self._store

    def _count(self, key: str) -> int:
        return int(self._store.add(key, 0))

    def _refusal(self) -> str:
        return self._read("refusal")

    def _read(self, key: str) -> str:
        return self._store.get(key).decode() if self._store.check([key]) else ""

    def _open(self) -> TCPStore:
        port = self._placement.master_port
        return self._host(port) if self._placement.has_rank_0 else self._join(port)

    def _open_beside_torchrun(self) -> TCPStore:
        """torchrun's store would still hold an earlier run's keys, so it only passes on the port of a new one."""
        torchruns = self._join(self._placement.master_port)
        key = f"ignite_bench/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_runs_under_torchrun)}"
        if not self._placement.has_rank_0:
            return self._join(int(torchruns.get(key)))
        store = self._host(0)
        torchruns.set(key, str(store.port))
        return store

    def _host(self, port: int) -> TCPStore:
        address = self._placement.master_addr
        listener = network.listen(address, port)
        return TCPStore(
            address,
            listener.getsockname()[1],
            is_master=True,
            timeout=timedelta(seconds=self._timeout),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    def _join(self, port: int) -> TCPStore:
        address, deadline = self._placement.master_addr, time.monotonic() + self._timeout
        # TCPStore's own retries fill the screen, ignore Ctrl-C and outlast the timeout.
        while not (reached := network.reach(address, port)):
            if time.monotonic() > deadline:
                raise self._nobody_answers()
            time.sleep(POLL_SECONDS)
        store = TCPStore(address, port, timeout=timedelta(seconds=self._timeout))
        if not network.is_loopback(reached):
            store.set("ignite_bench/address", reached)
        return store

    def _nobody_answers(self) -> DeviceError:
        return DeviceError(
            f"Nothing answered at {self._placement.master_addr}:{self._placement.master_port} within "
            f"{self._timeout:g} s. Start node 0, and check --master_addr, --master_port and the firewall."
        )


class TimeoutStore:
    """Raises DistError if a call has no answer after `timeout` seconds.

    TCPStore can wait for ever for a host that is gone, and hears no signal meanwhile. So each call gets a thread.
    """

    def __init__(self, store: TCPStore, timeout: float) -> None:
        self._store, self.timeout, self.port = store, timeout, store.port
        self._is_lost = False

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def _call(self, method: str, *arguments: object) -> Any:
        answer: Future[Any] = Future()

        def ask() -> None:
            try:
                answer.set_result(getattr(self._store, method)(*arguments))
            except Exception as error:
                answer.set_exception(error)

        if not self._is_lost:
            (thread := threading.Thread(target=ask, daemon=True)).start()
            thread.join(self.timeout)
            self._is_lost = not answer.done()
        if self._is_lost:
            raise DistError(f"no answer within {self.timeout:g} s")
        return answer.result()
