"""Within one process of a watched script: times its steps by marks on the device, and reports them a few at a time."""

import json
import math
import os
import signal
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, pairwise
from pathlib import Path
from threading import get_ident
from typing import Any
from weakref import WeakKeyDictionary, finalize

import torch

from ignite_bench.common.errors import first_line
from ignite_bench.handlers import clock
from ignite_bench.handlers.memory import PeakMemory
from ignite_bench.machine.process import describe_process, seconds_compiling, tf32_switches
from ignite_bench.options.declarations import PROFILED_STEPS, TURN_SECONDS
from ignite_bench.runner.profiling.profiler import profile_steps
from ignite_bench.runner.watching import inspection
from ignite_bench.runner.watching.inspection import Loader, Products
from ignite_bench.runner.watching.messages import BELL, END, NO_TURNS, USUAL_WARMUP_STEPS, WARM_UP, Orders

HOST = clock.HostClock()
Mark = Any  # on the device


class _Step:
    """It is reported once the device has reached its last mark."""

    backward_passes, calls_eval, starting_seconds, compile_seconds = 0, False, 0.0, 0.0
    saving_seconds: float | None = None

    def __init__(self, start: Mark, now: float) -> None:
        self.marks = [(start, now)]  # each with the host's time when it was set
        self.fetches: list[tuple[Any, ...]] = []  # each ends with the two marks of its wait
        self.optimizers: list[int] = []


class Probe:
    def __init__(self, folder: Path, orders: Orders) -> None:
        self._folder, self._orders = folder, orders
        self._log: int | None = None
        self._clock: clock.Clock = HOST  # until the first step shows the device
        self._device, self._is_on_gpu, self._thread = torch.device("cpu"), False, get_ident()
        self._step, self._unread, self._lag, self._compiled = _Step(HOST.mark(), HOST.mark()), deque[_Step](), 0.0, 0.0
        self._steps, self._warmup_steps = 0, orders.warmup_steps or USUAL_WARMUP_STEPS
        self._last_step = self._turn_ends = math.inf
        self._report_at = -math.inf
        self.is_warm = self.is_evaluating = self._is_finished = False
        self.products, self._meters = Products(), ExitStack()
        self._loaders: list[Loader] = []
        self._by_loader, self._optimizers = WeakKeyDictionary[Any, Loader](), WeakKeyDictionary[Any, int]()
        self._iterators: dict[int, tuple[Loader, int]] = {}  # by id, which is quicker than a weak reference
        self._iterator_numbers, self._optimizer_numbers, self._stepped = count(), count(), set[int]()
        self._unsent: list[dict[str, Any]] = []  # a process that never steps says nothing

    def mark(self) -> Mark | None:
        """None in another thread than the one that trains, and while a CUDA graph is captured."""
        if get_ident() != self._thread or (self._is_on_gpu and torch.cuda.is_current_stream_capturing()):
            return None
        return self._clock.mark()

    def note_iterator(self, iterator: Any, loader: Any) -> None:
        if loader not in self._by_loader:
            self._by_loader[loader] = Loader(len(self._loaders), loader)
            self._loaders.append(self._by_loader[loader])
        self._iterators[id(iterator)] = self._by_loader[loader], next(self._iterator_numbers)
        finalize(iterator, self._iterators.pop, id(iterator), None)

    def note_batch(self, iterator: Any, batch: Any, asked: Mark | None) -> None:
        if known := self._iterators.get(id(iterator)):
            given, (loader, number) = None if asked is None else self._clock.mark(), known
            if iterator._num_yielded == 1:  # with persistent workers, one object makes every pass
                self._iterators[id(iterator)] = loader, (number := next(self._iterator_numbers))
            samples, tokens = loader.count(batch)
            is_for_evaluation = self.is_evaluating or not torch.is_grad_enabled()
            self._step.fetches.append(
                (loader.number, number, iterator._num_yielded - 1, samples, tokens, is_for_evaluation, asked, given)
            )
            if loader.batches == 1:
                self._unsent.append({"loader": loader.facts})

    def note_mode(self, is_training: bool) -> None:
        self.is_evaluating = not is_training
        self._step.calls_eval |= not is_training

    def note_backward(self) -> None:
        self._step.backward_passes += 1
        self.is_evaluating = False
        if self._is_on_gpu and (mark := self.mark()):  # the host is now furthest ahead
            self._step.marks.append((mark, HOST.mark()))

    @contextmanager
    def starting(self) -> Iterator[None]:
        began = HOST.mark()
        yield
        self._step.starting_seconds += HOST.mark() - began

    @contextmanager
    def saving(self) -> Iterator[None]:
        before, began = self._step.saving_seconds or 0, HOST.mark()  # one way of saving may call another
        yield
        self._step.saving_seconds = before + HOST.mark() - began

    def note_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Among several optimizers, a step ends where one comes round again."""
        if self._is_finished or (self._is_on_gpu and torch.cuda.is_current_stream_capturing()):
            return
        if (number := self._optimizers.get(optimizer)) is None:
            number = self._optimizers[optimizer] = next(self._optimizer_numbers)
            self._unsent.append({"optimizer": inspection.describe_optimizer(optimizer)})
            self._stepped &= set(self._optimizers.values())  # it may have replaced one
        step, self.is_evaluating = self._step, False
        step.optimizers.append(number)
        if self._stepped and number not in self._stepped:
            self._stepped.add(number)
            return
        end = self._clock.mark()
        now = HOST.mark() if self._is_on_gpu else end
        step.marks.append((end, now))
        self._step, self._stepped = _Step(end, now), {number}
        self._unread.append(step)
        self._steps += 1
        if now >= self._report_at or self._steps >= self._last_step:
            self._between_steps(optimizer)

    def send(self, *messages: dict[str, Any]) -> None:
        with suppress(OSError):  # the folder is gone only if we are being ended
            if self._log is None:
                self._log = os.open(self._folder / f"{os.getpid()}.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
            os.write(self._log, "".join(json.dumps(message) + "\n" for message in messages).encode())

    def close(self) -> None:
        with suppress(RuntimeError):  # the script may have ended in an error of the device
            self._catch_up()
            self._meters.close()
        if self._log is not None:
            os.close(self._log)

    def _between_steps(self, optimizer: torch.optim.Optimizer) -> None:
        """After each step of warm-up, and from then on now and then."""
        if self._steps > self._last_step:
            self._go_on_profiling(self._unread.pop())
            return
        last, compiled = self._unread[-1], seconds_compiling()
        if compiled > self._compiled:
            slowest = max(self._unread, key=lambda step: step.marks[-1][1] - step.marks[0][1])
            slowest.compile_seconds, self._compiled = slowest.compile_seconds + compiled - self._compiled, compiled
        self._report_steps()
        if self._steps == 1:
            self._begin(optimizer, last)
        if not self.is_warm and self._steps == self._warmup_steps:
            self._end_warm_up()
        elif self._steps == self._last_step:
            self._end_measuring()
        elif HOST.mark() >= self._turn_ends:
            self._wait_for_turn()
        if self.is_warm:
            self._report_at = min(HOST.mark() + self._orders.report_seconds, self._turn_ends)

    def _report_steps(self) -> None:
        between, steps = self._clock.seconds_between, []
        while self._unread and self._clock.has_reached(self._unread[0].marks[-1][0]):
            step, backlog = self._unread.popleft(), 0.0
            for (start, set_before), (end, set_at) in pairwise(step.marks) if self._is_on_gpu else ():
                self._lag = max(0.0, self._lag + between(start, end) - (set_at - set_before))
                backlog = max(backlog, self._lag)
            fetches = [(*each[:-2], None if each[-1] is None else between(*each[-2:])) for each in step.fetches]
            seconds = between(step.marks[0][0], step.marks[-1][0])
            work = [fetches, step.optimizers, step.backward_passes, step.calls_eval, step.saving_seconds]
            steps.append([seconds, *work, step.starting_seconds, step.compile_seconds, backlog])
        if steps:
            facts, self._unsent = self._unsent, []
            self.send(*facts, {"steps": steps})

    def _begin(self, optimizer: torch.optim.Optimizer, first: _Step) -> None:
        self._device, self._thread = self.products.device or inspection.device_of(optimizer), get_ident()
        self._clock, self._is_on_gpu = clock.clock_for(self._device), self._device.type == "cuda"
        if self._orders.warmup_steps is None and first.fetches:
            # Workers fill their queue during a slow first step, and the batches in it would cost no time.
            (self._folder / f"{WARM_UP}{2 * self._loaders[first.fetches[-1][0]].queue_length}").touch()
        self._memory = PeakMemory(self._device, counts_what_is_held=True)  # now, as workers go on while it collects
        obstacle = inspection.obstacle_to_turns(self._device) if self._orders.takes_turns else None
        self._takes_turns = self._orders.takes_turns and not obstacle
        facts: dict[str, Any] = {"rank": inspection.describe_rank(self._device), "obstacle_to_turns": obstacle}
        seen = self.products.describe(list(self._optimizers), tf32_switches())
        self.send(facts | {"environment": describe_process(self._device, inspection.backend()), "arithmetic": seen})
        self._restart_clock()

    def _end_warm_up(self) -> None:
        """Ranks that exchange gradients must agree on its length. By now, all of them have taken their first step."""
        wanted = [int(path.name.removeprefix(WARM_UP)) for path in self._folder.glob(f"{WARM_UP}*")]
        self._warmup_steps = max([self._warmup_steps, *wanted])
        if self._steps < self._warmup_steps:
            return
        self.is_warm, self._last_step = True, self._steps + self._orders.steps
        self._catch_up()
        self._seen = self.products.describe(list(self._optimizers), tf32_switches())
        self.send({"warmup_steps": self._warmup_steps, "arithmetic": self._seen})
        self._meters.enter_context(self._memory.watch())
        if self._takes_turns:
            self._wait_for_turn()
        self._restart_clock()

    def _wait_for_turn(self) -> None:
        """The signal reaches the loader's workers too, so that they prefetch nothing for free."""
        if (self._folder / NO_TURNS).exists():
            self._turn_ends = math.inf
            return
        self._catch_up()
        self._ring({"paused": os.getpgrp()})
        os.killpg(0, signal.SIGSTOP)
        self._restart_clock()
        self._turn_ends = HOST.mark() + TURN_SECONDS[self._device.type]

    def _end_measuring(self) -> None:
        self._catch_up()
        self._meters.close()
        self.send({"peak_memory_bytes": self._memory.bytes, "measured": True})
        if not self._orders.profiles:
            self._finish()
        self._profiler = profile_steps(self._device, None, list(self._optimizers))
        self._meters.callback(self._profiler.close)
        self._go_on_profiling(None)

    def _go_on_profiling(self, step: _Step | None) -> None:
        """Every rank takes all the steps, also one whose profiler has failed."""
        try:
            if step is None:
                next(self._profiler)
            else:
                starts_epoch = any(fetch[2] == 0 for fetch in step.fetches)
                self._profiler.send(not (step.calls_eval or step.saving_seconds or starts_epoch))
        except StopIteration as end:
            if end.value:
                self.send({"profile": end.value | inspection.peak_for(self._seen["precision"], self._device)})
        except Exception as error:
            self.send({"not_profiled": first_line(error)})
        if self._steps == self._last_step + PROFILED_STEPS:
            self._finish()

    def _finish(self) -> None:
        """It waits for the other ranks, and for the launcher to be stopped, which would go on to its next command."""
        self._is_finished = True
        self._ring({"finished": True})
        while self._folder.exists() and not (self._folder / END).exists():
            time.sleep(0.05)
        raise SystemExit

    def _ring(self, message: dict[str, Any]) -> None:
        self.send(message)
        with suppress(OSError):
            os.write(bell := os.open(self._folder / BELL, os.O_WRONLY | os.O_NONBLOCK), b".")
            os.close(bell)

    def _catch_up(self) -> None:
        self._clock.synchronize()
        self._report_steps()

    def _restart_clock(self) -> None:
        self._catch_up()
        self._step, self._lag = _Step(self._clock.mark(), HOST.mark()), 0.0
