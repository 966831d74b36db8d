"""A command as a subject, and its trial from its start to its result, however it ends."""

import math
import secrets
import shlex
import signal
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ignite_bench.common import units
from ignite_bench.common.errors import OUT_OF_MEMORY, BenchError, ConfigError, DeviceError, Hang, OutOfMemory, RunError
from ignite_bench.common.git import revision_of
from ignite_bench.common.redaction import command_to_store, without_secrets
from ignite_bench.common.text import printable, show
from ignite_bench.experiments.scripts.account import waits_for_workers, write_account
from ignite_bench.experiments.scripts.changes import changes_text, parse_changes
from ignite_bench.experiments.scripts.checkout import Checkout, script_of
from ignite_bench.experiments.turns import EXCLUSIVE_GPU, TOO_LARGE, Group, NoTurns, Subject, Trial
from ignite_bench.launch.scripts.folder import PACKAGE
from ignite_bench.launch.scripts.log import ProcessLog
from ignite_bench.launch.scripts.processes import ScriptProcesses
from ignite_bench.launch.scripts.protection import Protection
from ignite_bench.launch.scripts.restoring import status_of
from ignite_bench.machine.cgroups import available_memory
from ignite_bench.options.declarations import DEFAULT_TIMEOUT
from ignite_bench.options.kinds import Tags
from ignite_bench.options.scripts import WatchOptions
from ignite_bench.probe.messages import REPORT_SECONDS, ProbeSettings
from ignite_bench.reports.script import file_rows
from ignite_bench.results.builder import ResultBuilder, stored_revision
from ignite_bench.results.faults import without_shared_readings
from ignite_bench.results.file import ResultFile
from ignite_bench.results.notices import notice
from ignite_bench.results.recorder import StepRecorder
from ignite_bench.results.records import Status
from ignite_bench.results.result import RunResult

SAVE_SECONDS, CHECK_SECONDS = 10, 3
NOT_RUNNABLE = (126, 127)  # a shell's exit codes
ROOM_FOR_ANOTHER = 1.5  # times this one's memory
GPU_CONTEXT_BYTES = 2**30
FEWEST_STEPS = 10  # measured, of a script that ends by itself
# Backward passes before the first update that no accumulation explains, without an optimizer and with one.
MOST_EARLY_PASSES, SHORTEST_WAIT_SECONDS = {False: 8, True: 1024}, 10
TRACEBACK = "Traceback (most recent call last):"
NO_STEP = (
    "It must step a torch.optim.Optimizer, in the foreground, on this machine and outside a container. If it only "
    "takes long to start, raise --timeout."
)
UNREACHED = (
    "runs torch in a Python that watch cannot reach. Keep the old value where it sets PYTHONPATH, as in "
    'PYTHONPATH="$PYTHONPATH:src", and leave out python\'s -I, -E and -S.'
)


@dataclass(frozen=True)
class ScriptSubject(Subject):
    command: str
    options: WatchOptions
    path: Path | None  # of its result
    folder: Path | None = None  # of patched files, which run in the place of those of the same name in the current one
    checkout: Checkout | None = None  # in which it runs, in the place of the current folder
    environment: Mapping[str, str] = field(default_factory=dict, hash=False)
    only_computes_to_load: bool = False  # as a profile has shown, so that its workers lose nothing by a pause
    hurries: bool = False  # if its steps are slow, it takes only a few
    raises: bool = True  # or a failure only gives a failed result
    deadline: float = math.inf  # by time.monotonic

    @cached_property
    def name(self) -> str:
        return command_to_store(self.command)

    @property
    def shell_line(self) -> str:
        exports = "".join(f"export {name}={shlex.quote(value)}; " for name, value in self.environment.items())
        if not self.checkout:
            return exports + self.command
        # `uv run` would install the checkout into the user's linked environment.
        return f"{exports}export UV_NO_SYNC=1; {self.checkout.shell_line(self.command)}"

    @cached_property
    def patched(self) -> dict[str, str]:
        """Each file of `folder`, by the real path of the one that it stands for."""
        if not self.folder:
            return {}
        files = (path for path in self.folder.rglob("*") if path.is_file())
        return {str(path.relative_to(self.folder).resolve()): str(path.resolve()) for path in files}

    def start(self, group: Group) -> "ScriptTrial":
        return ScriptTrial(self, group)

    def run(self) -> RunResult:
        with closing(ScriptTrial(self, None)) as trial:
            trial.advance()
        return trial.result()


def new_builder(subject: ScriptSubject, group: Group | None = None) -> ResultBuilder:
    options, given = subject.options, ("steps", "warmup_steps", "unit", "units_per_step", "total_steps", "follow")
    config = {"own_engine": True, "command": subject.name, "steps": options.steps, "model": None, "precision": None}
    given_options = {"command": subject.name} | {name: value for name in given if (value := vars(options)[name])}
    if options.follow:
        del config["steps"], given_options["steps"]
    if options.changes:
        config["changes"] = given_options["changes"] = changes_text(parse_changes(options.changes))
    revision = subject.checkout.revision if subject.checkout else revision_of(script_of(subject.command))
    if subject.checkout:
        given_options["revisions"] = subject.checkout.name
    if options.setup:
        given_options["setup"] = command_to_store(options.setup)
    return ResultBuilder(
        revision=stored_revision(revision),
        config=config | {"tags": options.tags, "price": options.price},
        given_options=given_options,
        tags=Tags.as_dict(options.tags) or None,
        process_id=secrets.token_hex(6),
        sweep=subject.sweep,
        turns=group and group.record_for(subject),
    )


class ScriptTrial(Trial):
    """Its processes start in its first turn, as we cannot pause them before their first step. A failure is raised."""

    def __init__(self, subject: ScriptSubject, group: Group | None) -> None:
        self._subject, self._group, self._options = subject, group, subject.options
        options, self._builder = subject.options, new_builder(subject, group)
        self._builder.notify(subject.notices)
        file = ResultFile(subject.path, options.overwrite, self._builder) if subject.path else None
        if file:
            file.check()
        self._recorder = StepRecorder(self._builder, file, partial(show, stream=sys.stderr))
        self._cleanup, self._watching_gpus, self._gpus = ExitStack(), ExitStack(), list[Any]()
        self._processes: ScriptProcesses | None = None
        self._protection: Protection | None = None
        self._result: RunResult | None = None
        self._error: BenchError | None = None
        self._seen_steps, self._saved_steps, self._idle_seconds, self._said = 0, 0, 0.0, ""
        self._why_not_profiled, self._mention_after = "it was ended first", 30.0
        self._has_crashed = self._is_over = self._is_measured = self._has_paused = False

    @property
    def progress(self) -> float:
        measured = max((len(log.steps) - log.warmup_steps for log in self._ranks()), default=-1)
        return measured / self._options.steps

    def advance(self) -> bool:
        processes = self._processes or self._start()
        processes.resume()
        while not self._is_over:
            began = time.monotonic()
            processes.listen()
            steps = sum(len(log.steps) + log.profiled_steps for log in processes.logs.values())
            self._idle_seconds = 0 if steps > self._seen_steps else self._idle_seconds + time.monotonic() - began
            self._seen_steps = steps
            if error := self._ran_other_code(processes) or self._missed_patch(processes):
                self._is_measured = False
                self._fail(processes, error)
                break
            if not self._is_measured and self._all_ranks(processes, lambda log: log.measured):
                self._is_measured = True
                self._watching_gpus.close()
            if self._has_ended_with_enough(processes):
                self._keep_the_steps_so_far()
            elif self._all_ranks(processes, lambda log: log.is_finished):
                processes.end_cleanly()
                self._is_over = True
            elif error := self._failure(processes):
                self._fail(processes, error)
            elif self._group and not self._has_paused and (cause := self._obstacle_to_turns(self._group)):
                raise NoTurns(cause)
            else:
                self._keep_up()
                if processes.is_paused():
                    self._has_paused = True
                    return True
        self.close()
        return False

    def close(self) -> None:
        """It saves the result, unless it is one of a group and has not started."""
        if self._result or (self._group and not self._processes):
            return
        status: Status = "completed" if self._is_measured else "interrupted"
        if self._error:
            status = self._error.status if isinstance(self._error, RunError) else "failed"
        self._stop()
        builder = self._builder
        if ranks := self._ranks():
            write_account(self._recorder, ranks, self._options, self._began)
        if self._protection and (changes := self._protection.changes):
            builder.update(files=changes)
        profile = builder.known.profile
        if self._options.profile and status == "completed" and not (profile and profile["operators"]):
            cause = ranks[0].profiled.failure if ranks[0].profiled else None
            code = "only_lines_profiled" if profile else "not_profiled"
            builder.notify([notice(code, cause=without_secrets(cause or self._why_not_profiled))])
        rate = builder.build(status, full_epoch_samples=0).summary["samples_per_second"]
        reports = [gpu.report(rate / len(self._gpus)) for gpu in self._gpus] if rate else []
        gpus = [report | {"rank": rank} for rank, report in enumerate(reports) if report]
        builder.update(telemetry=list(map(without_shared_readings, gpus)) if self._group else gpus)
        self._result = builder.build(status, str(self._error) if self._error else None, full_epoch_samples=0)
        self._subject.keep(self._result)
        if self._recorder.file and self._processes:
            self._recorder.file.save(self._result)

    def result(self) -> RunResult:
        assert self._result
        return self._result

    def _start(self, **more_settings: Any) -> ScriptProcesses:
        options, file, checkout = self._options, self._recorder.file, self._subject.checkout
        settings = ProbeSettings(
            package=str(PACKAGE),
            steps=options.steps,
            warmup_steps=options.warmup_steps,
            takes_turns=self._group is not None,
            profiles=options.profile,
            hurries=self._subject.hurries,
            report_seconds=min(REPORT_SECONDS, options.timeout / 10),
            start=str(checkout.start if checkout else Path.cwd()),
            checked_out=checkout.for_the_probe() if checkout else None,
            changes=parse_changes(options.changes),
            patched=self._subject.patched,
            **more_settings,
        )
        if not options.keep_writes:
            self._protection = Protection(file.path.with_suffix(".files") if file else None)
        self._processes = ScriptProcesses(self._subject.shell_line, settings, options.show_output, self._protection)
        self._cleanup.callback(self._processes.close)
        self._saved_at = self._checked_at = time.monotonic()
        self._began = time.time()
        return self._processes

    def _stop(self) -> None:
        """Lets it clean up first, as it would after Ctrl-C."""
        with self._cleanup:
            was_over, self._is_over = self._is_over, True
            if self._processes and not was_over:
                self._processes.interrupt()

    def _obstacle_to_turns(self, group: Group) -> str | None:
        ranks = self._ranks()
        if len(ranks) > 1 or any(log.process.backend or log.process.is_under_torchrun for log in ranks):
            return "a script has ranks, whose port and time limits allow no second one beside it"
        if any(log.process.has_exclusive_gpu for log in ranks):
            return EXCLUSIVE_GPU
        if not (ranks and ranks[0].paused_group and self._processes):  # the rest shows once it has warmed up
            return None
        if waits_for_workers(ranks[0]) and not self._subject.only_computes_to_load:
            return "a script may wait for its loader, and such waits would run out for free in a pause"
        if len(group.awakened) < len(group.subjects):
            gpu = ranks[0].warm
            if gpu and gpu.reserved_bytes and gpu.free_bytes < gpu.reserved_bytes + GPU_CONTEXT_BYTES:
                return TOO_LARGE
            if available_memory() < ROOM_FOR_ANOTHER * self._processes.resident_bytes():
                return TOO_LARGE
        return None

    def _ranks(self) -> list[ProcessLog]:
        """The processes that train together. A shell script may have run a shorter training before them."""
        logs = self._processes.logs if self._processes else {}
        stepping = {process_id: log for process_id, log in logs.items() if log.has_begun}
        ranks = [log for process_id, log in stepping.items() if log.measured or status_of(process_id)]
        if not ranks or self._is_over:
            furthest = {log.process.rank: log for log in sorted(stepping.values(), key=lambda log: len(log.steps))}
            ranks = [log for log in stepping.values() if log.measured] or list(furthest.values())
        return sorted(ranks, key=lambda log: log.process.rank)

    def _all_ranks(self, processes: ScriptProcesses, condition: Callable[[ProcessLog], object]) -> bool:
        ranks = self._ranks()
        is_starting = any(log.steps and not log.has_begun and status_of(pid) for pid, log in processes.logs.items())
        expected = max((log.process.local_ranks for log in ranks), default=1)
        return len(ranks) >= expected and all(map(condition, ranks)) and not is_starting

    def _has_ended_with_enough(self, processes: ScriptProcesses) -> bool:
        if processes.exit_code != 0 or self._is_measured or processes.has_printed(TRACEBACK):
            return False
        if any(log.fault or log.refusal for log in processes.logs.values()):
            return False
        return self._all_ranks(processes, lambda log: log.ended and len(log.steps) - log.warmup_steps >= FEWEST_STEPS)

    def _keep_the_steps_so_far(self) -> None:
        for log in (ranks := self._ranks()):
            log.measured = log.ended and log.ended.so_far
        steps = min(len(log.steps) - log.warmup_steps for log in ranks)
        self._builder.notify([notice("ended_early", steps=steps, asked=self._options.steps)])
        self._is_measured = self._is_over = True
        self._why_not_profiled = "it ended first"

    def _ran_other_code(self, processes: ScriptProcesses) -> BenchError | None:
        for file in filter(None, (log.other_code for log in processes.logs.values())):
            return ConfigError(
                f"`{self._subject.name}` used {file}, and not the revision's own. Install the project with `pip "
                "install -e .` or put its folder on PYTHONPATH, and name its files by paths relative to the current "
                "folder."
            )
        return None

    def _missed_patch(self, processes: ScriptProcesses) -> BenchError | None:
        """The user's own code must never be timed as the patched."""
        if not (self._subject.patched and any(log.warm for log in processes.logs.values())):
            return None
        ran = {file for log in processes.logs.values() for file in log.patched_files}
        if missed := sorted(self._subject.patched.keys() - ran):
            return RunError(f"`{self._subject.name}` trained without running the patched {Path(missed[0]).name}.")
        return None

    def _updates_by_hand(self, processes: ScriptProcesses) -> str | None:
        """Unless the user has chosen how long to wait."""
        if self._options.timeout != DEFAULT_TIMEOUT or self._idle_seconds < SHORTEST_WAIT_SECONDS:
            return None
        for early in filter(None, (log.no_update for log in processes.logs.values())):
            if early.backward_passes >= MOST_EARLY_PASSES[early.has_optimizer]:
                lacks = "stepped no optimizer" if early.has_optimizer else "made no optimizer"
                return f"has run at least {early.backward_passes:,} backward passes and {lacks}, and was ended"
        return None

    def _failure(self, processes: ScriptProcesses) -> BenchError | None:
        ranks, code, name = self._ranks(), processes.exit_code, f"`{self._subject.name}`"
        steps = min((len(log.steps) for log in ranks), default=0)
        is_exact = code is not None and 0 <= code < 128  # else its last steps may not have been reported
        when = f"after {'' if is_exact else 'at least '}{units.count(steps, 'optimizer step')}"
        when = when if steps else "before any optimizer step"
        try:
            processes.check_space()
        except DeviceError as error:
            return error
        for log in processes.logs.values():
            if cause := log.refusal:
                remedy = "Let the script open it read-only or work on a copy; or add --keep_writes."
                return DeviceError(f"{name} was stopped before a change that could not be undone: {cause}. {remedy}")
            if log.fault:
                return DeviceError(f"{name} cannot be watched: {without_secrets(log.fault)}")
        if code in NOT_RUNNABLE and not steps:
            return ConfigError(f"{name} cannot be run: the shell gave exit code {code}. Check the program's name.")
        if code:
            self._has_crashed = True
            return RunError(f"{name} {ending_words(code)} {when}.")
        if code == 0 and processes.has_printed(TRACEBACK):  # a pipe hides the exit code
            return RunError(f"{name} printed a traceback, and ended {when}.")
        if code == 0 and not steps:
            return RunError(f"{name} ended {when}. {NO_STEP.partition(' If')[0]}")
        if code == 0 and self._is_measured:
            return RunError(f"{name} ended within the profiled steps, which follow the measured ones.")
        if code == 0:
            warmup_steps = ranks[0].warmup_steps if ranks and ranks[0].warm else self._options.warmup_steps
            fewest = min(self._options.steps, FEWEST_STEPS)
            needed = f"{warmup_steps} of warm-up" if warmup_steps else "the warm-up"
            return RunError(
                f"{name} ended {when}, too few for {needed} and {fewest} measured ones. "
                "Lower --warmup_steps or --steps, or let it train for longer."
            )
        if time.monotonic() > min(self._subject.deadline, self._group.deadline if self._group else math.inf):
            return RunError(f"{name} was ended {when}, as the time was up.")
        if self._idle_seconds > self._options.timeout:
            remedy = "If it is only slow, or evaluates for that long, raise --timeout." if steps else NO_STEP
            return Hang(f"{name} took no step for {self._options.timeout:g} s, {when}, and was ended. {remedy}")
        if not steps and (cause := self._updates_by_hand(processes)):
            return RunError(f"{name} {cause}. {NO_STEP}")
        if not steps and time.monotonic() > self._checked_at + CHECK_SECONDS:
            self._checked_at = time.monotonic()
            if processes.trains_unwatched():
                return ConfigError(f"{name} {UNREACHED}")
        return None

    def _fail(self, processes: ScriptProcesses, error: BenchError) -> None:
        self._stop()
        if self._is_measured:  # its figures stand
            self._why_not_profiled = str(error).partition(". ")[0].rstrip(".")
            return
        if self._has_crashed and self._group and len(self._group.awakened) > 1:
            raise NoTurns("a command failed while another was alive")
        output = [printable(without_secrets(line.expandtabs())) for line in processes.output_tail()]
        if self._has_crashed and OUT_OF_MEMORY.search(" ".join(output)):
            error = OutOfMemory(f"{error} It ran out of memory; lower its batch size.")
        if isinstance(error, Hang):
            self._builder.notify([notice("hung")])
        self._error = error
        self.close()
        if not self._subject.raises:
            return
        # The script's own words are shown, and never stored: they may hold anything.
        tail = ["The end of its output:", *(f"  {line}" for line in output)] if output else ["It printed nothing."]
        files = [f"{label}: {words}." for label, words in file_rows(self.result())]
        where = f"In {self._subject.label}: " if self._subject.checkout else ""
        shown = type(error)("\n".join([printable(f"{where}{error}"), *tail, *files]))
        if isinstance(shown, RunError) and self.result().step_seconds:
            shown.result = self.result()
        raise shown

    def _keep_up(self) -> None:
        ranks = self._ranks()
        is_warm = bool(ranks) and all(log.warm for log in ranks)
        stage = f"Measuring {units.count(self._options.steps, 'step')}" if is_warm else "Warming up" if ranks else ""
        if stage != self._said and stage and self._options.is_one_run and not self._options.quiet:
            show(stage, sys.stderr)
        self._said = stage
        if not ranks and self._idle_seconds > self._mention_after and not self._options.quiet:
            self._mention_after = math.inf
            show(
                f"No optimizer has stepped yet. watch waits for {self._options.timeout:g} s; --show_output shows why.",
                sys.stderr,
            )
        if is_warm and not self._gpus and ranks[0].process.device != "cpu":
            self._start_telemetry(ranks)
        # Later steps can change how earlier ones are read. Saving only as they double keeps that work linear.
        is_due = self._seen_steps >= 2 * self._saved_steps and time.monotonic() > self._saved_at + SAVE_SECONDS
        if is_warm and is_due and self._recorder.file:
            write_account(self._recorder, ranks, self._options)
            self._recorder.save()
            self._saved_at, self._saved_steps = time.monotonic(), self._seen_steps

    def _start_telemetry(self, ranks: list[ProcessLog]) -> None:
        """From this process, as the script's environment may lack NVML's package."""
        from ignite_bench.machine.telemetry import Telemetry  # late, as it imports torch

        for log in ranks:
            gpu = self._cleanup.enter_context(closing(Telemetry(log.process.environment["devices"][0]["uuid"])))
            self._watching_gpus.enter_context(gpu.watch())
            self._gpus.append(gpu)


def ending_words(code: int) -> str:
    """A shell gives 128 more than the signal that ended its command."""
    if (number := -code if code < 0 else code - 128) in set(signal.Signals):
        return f"was ended by {signal.Signals(number).name}"
    return f"failed with exit code {code}"
