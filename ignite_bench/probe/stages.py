"""Taking one process of a script through warm-up, the measured steps with their pauses, the profile and its end."""

import math
import os
import signal
from contextlib import ExitStack, suppress
from pathlib import Path

import torch

from ignite_bench.handlers.memory import PeakMemory
from ignite_bench.machine.process import tf32_switches
from ignite_bench.machine.tensors import weights_of
from ignite_bench.probe import inspection, messages
from ignite_bench.probe.messages import (
    HURRIED_STEPS,
    NO_TURNS,
    RANK,
    SAMPLED_STEPS,
    TURN_SECONDS,
    WARM_UP,
    ProbeSettings,
    send,
)
from ignite_bench.probe.model_calls import ModelCalls
from ignite_bench.probe.profiling.lines import steps_to_sample
from ignite_bench.probe.profiling.script import ScriptProfile
from ignite_bench.probe.sites import Sites
from ignite_bench.probe.steps import HOST, OpenStep, Steps

MOST_RESTARTS = 5  # of the measured steps, for a script that goes on compiling
MOST_QUEUED = 32


class Stages:
    def __init__(self, folder: Path, settings: ProbeSettings, calls: ModelCalls, sites: Sites | None) -> None:
        self._folder, self._settings = folder, settings
        self.steps, self.dtypes, self._meters = Steps(calls), inspection.MatmulDtypes(), ExitStack()
        self._sites = sites
        if sites:
            calls.note_call, self.steps.loaders.note_use = sites.note_model_call, sites.note_use
        self._warmup_steps = settings.warmup_steps or messages.USUAL_WARMUP_STEPS
        self._last_step = self._turn_ends = math.inf
        self._report_at = -math.inf
        self.is_warm = self.is_finished = self.has_optimizer = False
        self._training_loaders, self._early_passes, self._slow_steps = set[int](), 0, 0
        self._profile: ScriptProfile | None = None

    def note_update(self, optimizer: torch.optim.Optimizer) -> None:
        if self.is_finished or (step := self.steps.note_update(optimizer)) is None:
            return
        if step.compile_seconds and self.is_warm:
            self._ask_for_more_steps(step)
        if self._profile:
            self._go_on_profiling(self._profile, step)
        elif step.moments[-1][1] >= self._report_at or self.steps.count == self._last_step:
            self._between_steps(optimizer)

    def note_early_backward(self) -> None:
        """A script may update its weights by hand, and would then be waited for in vain."""
        self._early_passes += 1
        if not self.steps.count and self._early_passes.bit_count() == 1:
            send(self._folder, messages.NoUpdate(self._early_passes, self.has_optimizer))

    def stop(self) -> None:
        """The script goes on unobserved."""
        self.is_finished = self.is_warm = True

    def close(self) -> None:
        with suppress(RuntimeError):  # the script may have ended in an error of the device
            if self._profile:
                self._profile.close()
            self._report(waits=True)
            self._meters.close()
            if self.is_warm and self.steps.count < self._last_step:
                send(self._folder, *self._sites_found(), messages.Ended(self._measured()))

    def _between_steps(self, optimizer: torch.optim.Optimizer) -> None:
        """After each step of warm-up, and from then on now and then."""
        last = self.steps.unread[-1]
        self._report()
        if self.steps.count == 1:
            self._begin(optimizer, last)
        if not self.is_warm:
            self._note_what_is_usual(last)
            self._hurry_if_slow(last)
        if self.steps.count == self._last_step:
            self._last_step = max(self._last_step, self._longest_warm_up() + self._settings.steps)
        if not self.is_warm and self.steps.count == self._warmup_steps:
            self._end_warm_up()
        elif self.steps.count == self._last_step:
            self._end_measuring()
        elif HOST.mark() >= self._turn_ends:
            self._wait_for_turn()
        if self.is_warm:
            self._report_at = min(HOST.mark() + self._settings.report_seconds, self._turn_ends)

    def _begin(self, optimizer: torch.optim.Optimizer, first: OpenStep) -> None:
        weights = weights_of(optimizer)
        self._device = self.dtypes.device or (weights[0].device if weights else torch.device("cpu"))
        self.steps.move_to(self._device)
        if self._settings.warmup_steps is None and first.fetches:
            # Workers fill their queue during a slow first step, and the batches in it would cost no time.
            loader = messages.Fetch(*first.fetches[-1][0]).loader
            (self._folder / f"{WARM_UP}{2 * self.steps.loaders.queue_lengths[loader]}").touch()
        self._memory = PeakMemory(self._device, counts_what_is_held=True)  # now, as workers go on while it collects
        process = inspection.describe_rank(self._device, self._settings.takes_turns)
        self._ranks = process.ranks
        (self._folder / f"{RANK}{process.rank}").touch()
        send(self._folder, self._arithmetic(), process)
        self._restart_clock()

    def _note_what_is_usual(self, step: OpenStep) -> None:
        if self.steps.held_only_training(step) or self.steps.count == 1:
            self._training_loaders.update(messages.Fetch(*fields).loader for fields, *_ in step.fetches[-1:])

    def _hurry_if_slow(self, step: OpenStep) -> None:
        """Ranks would have to agree on it. A loader's workers get no way ahead of a first step like the others."""
        self._slow_steps += step.moments[-1][1] - step.moments[0][1] > messages.SLOW_STEP_SECONDS
        if self._settings.hurries and self._ranks == 1 and self._slow_steps == self.steps.count == HURRIED_STEPS:
            for path in self._folder.glob(f"{WARM_UP}*"):
                path.unlink()
            self._warmup_steps = HURRIED_STEPS
            self._settings = self._settings._replace(steps=HURRIED_STEPS)

    def _measured(self) -> messages.Measured:
        return messages.Measured(self._memory.bytes, self.steps.loaders.other_samples(self._training_loaders))

    def _sites_found(self) -> list[messages.Site]:
        if not self._sites:
            return []
        return self._sites.found(self._training_loaders, list(self.steps.optimizers), self.steps.count)

    def _longest_warm_up(self) -> int:
        return max((int(path.name.removeprefix(WARM_UP)) for path in self._folder.glob(f"{WARM_UP}*")), default=0)

    def _ask_for_more_steps(self, compiling: OpenStep) -> None:
        """Warm-up lasts until the last compilation. All ranks must hear of that before their last step."""
        count, is_alone = self.steps.count, self._ranks == 1
        is_in_time = count <= (self._last_step if is_alone else self._last_step - 2)
        is_endless = count > self._warmup_steps + MOST_RESTARTS * self._settings.steps
        are_all_here = len(list(self._folder.glob(f"{RANK}*"))) >= self._ranks
        if is_in_time and are_all_here and not is_endless and not compiling.evaluates_model:
            (self._folder / f"{WARM_UP}{count}").touch()

    def _end_warm_up(self) -> None:
        """Ranks that exchange gradients must agree on its length. By now, all of them have taken their first step."""
        self._warmup_steps = max(self._warmup_steps, self._longest_warm_up())
        if self.steps.count < self._warmup_steps:
            return
        self.is_warm, self._last_step = True, self.steps.count + self._settings.steps
        self.steps.calls.note_call = None
        self._report(waits=True)
        warm = messages.WarmedUp(self._warmup_steps)
        if self._device.type == "cuda":
            free_bytes, _ = torch.cuda.mem_get_info(self._device)
            warm = warm._replace(free_bytes=free_bytes, reserved_bytes=torch.cuda.memory_reserved(self._device))
        send(self._folder, self._arithmetic(), warm)
        self._meters.enter_context(self._memory.watch())
        self._measured_since = HOST.mark()
        if self._settings.takes_turns:
            self._wait_for_turn()
        self._restart_clock()

    def _wait_for_turn(self) -> None:
        """The signal reaches the loader's workers too, so that they prefetch nothing for free."""
        if (self._folder / NO_TURNS).exists():
            self._turn_ends = math.inf
            return
        self._report(waits=True)
        send(self._folder, messages.Paused(os.getpgrp()), wakes=True)
        paused_at = HOST.mark()
        os.killpg(0, signal.SIGSTOP)
        self._measured_since += HOST.mark() - paused_at
        self._restart_clock()
        self._turn_ends = HOST.mark() + TURN_SECONDS[self._device.type]

    def _end_measuring(self) -> None:
        self._report(waits=True)
        self._meters.close()
        send(self._folder, *self._sites_found(), self._measured())
        if self._settings.takes_turns:  # or its profile and its exit would come before the others' last steps
            self._wait_for_turn()
        if not self._settings.profiles:
            self._finish()
        queued = min(self._warmup_steps // 2, MOST_QUEUED)  # by default, warm-up is twice the workers' queue
        count = self._agree_on_sampled_steps(max(self._settings.steps, 2 * queued))
        self._profile = ScriptProfile(self._folder, self._settings.start, self.steps, self._device, count, queued)
        self._profile.begin(lambda: inspection.peak_for(self._arithmetic().precision, self._device))

    def _agree_on_sampled_steps(self, fewest: int) -> int:
        """The first rank to get here decides. Ranks on other machines would not hear of that."""
        if len(list(self._folder.glob(f"{RANK}*"))) < self._ranks:
            return fewest
        step_seconds = (HOST.mark() - self._measured_since) / (self.steps.count - self._warmup_steps)
        with suppress(FileExistsError):
            (self._folder / SAMPLED_STEPS).symlink_to(str(steps_to_sample(fewest, step_seconds)))
        return int((self._folder / SAMPLED_STEPS).readlink().name)

    def _go_on_profiling(self, profile: ScriptProfile, step: OpenStep) -> None:
        profile.note_step(step)
        if not profile.steps_left:
            self._finish()
        if HOST.mark() >= self._report_at:
            send(self._folder, messages.Profiling(self.steps.count))
            self._report_at = HOST.mark() + self._settings.report_seconds

    def _finish(self) -> None:
        self.is_finished = True
        messages.finish(self._folder)

    def _arithmetic(self) -> messages.Arithmetic:
        return self.dtypes.describe(list(self.steps.optimizers), tf32_switches())

    def _report(self, waits: bool = False) -> None:
        if records := self.steps.read(waits):
            send(self._folder, *records)

    def _restart_clock(self) -> None:
        self._report(waits=True)
        self.steps.restart()
