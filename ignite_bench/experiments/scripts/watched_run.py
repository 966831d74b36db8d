"""One run of a watched command, from its start to its result, however it ends."""

import secrets
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from ignite_bench.common import units
from ignite_bench.common.errors import OUT_OF_MEMORY, BenchError, ConfigError, DeviceError, Hang, OutOfMemory, RunError
from ignite_bench.common.redaction import without_secrets
from ignite_bench.common.text import printable, show
from ignite_bench.launch.scripts import PACKAGE, ScriptProcesses, is_alive
from ignite_bench.machine.cgroups import available_memory
from ignite_bench.options.declarations import PROFILED_STEPS
from ignite_bench.options.kinds import Tags
from ignite_bench.options.watching import WatchOptions
from ignite_bench.results.builder import ResultBuilder
from ignite_bench.results.faults import without_shared_readings
from ignite_bench.results.file import ResultFile
from ignite_bench.results.notices import notice
from ignite_bench.results.recorder import StepRecorder
from ignite_bench.results.records import Status
from ignite_bench.results.result import RunResult
from ignite_bench.runner.watching.account import waits_for_workers, write_account
from ignite_bench.runner.watching.messages import REPORT_SECONDS, Orders
from ignite_bench.runner.watching.reading import ProcessLog

SAVE_SECONDS, CHECK_SECONDS = 10, 3
NOT_RUNNABLE = (126, 127)  # a shell's exit codes
ROOM_FOR_ANOTHER = 1.5  # times this one's memory
NO_STEP = (
    "It must step a torch.optim.Optimizer, in the foreground, on this machine and outside a container. If it only "
    "takes long to start, raise --timeout."
)
UNREACHED = (
    "runs torch in a Python that watch cannot reach. Keep the old value where it sets PYTHONPATH, as in "
    'PYTHONPATH="$PYTHONPATH:src", and leave out python\'s -I, -E and -S.'
)


class WatchedRun:
    def __init__(self, command: str, options: WatchOptions, path: Path | None, **fields: Any) -> None:
        """`fields` are for its result."""
        self._command, self._options, self.name = command, options, without_secrets(command)
        given = {name: getattr(options, name) for name in ("steps", "warmup_steps", "unit", "units_per_step")}
        given = {"command": self.name} | {name: value for name, value in given.items() if value}
        config = {"own_engine": True, "command": self.name, "steps": options.steps, "model": None, "precision": None}
        self.builder = ResultBuilder(
            config=config | {"tags": options.tags, "price": options.price},
            given_options=given,
            tags=Tags.as_dict(options.tags) or None,
            process_id=secrets.token_hex(6),
            **fields,
        )
        file = ResultFile(path, options.overwrite, self.builder) if path else None
        if file:
            file.check()
        self._recorder = StepRecorder(self.builder, file, partial(show, stream=sys.stderr))
        self._cleanup, self._watching_gpus, self._gpus = ExitStack(), ExitStack(), list[Any]()
        self._processes: ScriptProcesses | None = None
        self._seen_steps, self._idle_seconds, self._said = 0, 0.0, ""
        self.error: BenchError | None = None
        self._why_not_profiled = "it was ended first"
        self.output: list[str] = []  # its last lines, after an error
        self.has_crashed = self.is_over = self._is_measured = False

    def start(self, takes_turns: bool) -> None:
        options = self._options
        report_seconds = min(REPORT_SECONDS, options.timeout / 10)
        orders = Orders(str(PACKAGE), options.steps, options.warmup_steps, takes_turns, options.profile, report_seconds)
        self._processes = ScriptProcesses(self._command, orders, options.show_output)
        self._cleanup.callback(self._processes.close)
        self._saved_at = self._checked_at = time.monotonic()

    def advance(self, for_good: bool = False) -> bool:
        """Lets it run until it pauses, and then gives True; or until it is over. `for_good` ends its turns."""
        processes = self._processes
        assert processes
        if not self.is_over:
            processes.resume(for_good)
        while not self.is_over:
            began = time.monotonic()
            processes.listen()
            steps = sum(len(log.steps) for log in processes.logs.values())
            self._idle_seconds = 0 if steps > self._seen_steps else self._idle_seconds + time.monotonic() - began
            self._seen_steps = steps
            if not self._is_measured and self._all_have(processes, "measured"):
                self._is_measured = True
                self._watching_gpus.close()
            if self._all_have(processes, "finished"):
                processes.end_cleanly()
                self.close()
            elif error := self._failure(processes):
                self._fail(processes, error)
            elif not processes.is_paused():
                self._keep_up()
            elif for_good:
                processes.resume(for_good)
            else:
                self._keep_up()
                return True
        return False

    @property
    def progress(self) -> int:
        return max((len(log.steps) - log.warmup_steps for log in self._ranks()), default=0)

    def obstacle_to_turns(self, needs_room: bool) -> str | None:
        """Once it has warmed up. `needs_room` if another command is still to be started."""
        ranks = self._ranks()
        if causes := [cause for log in ranks if (cause := log.facts.get("obstacle_to_turns"))]:
            return str(causes[0])
        if len(ranks) > 1:
            return "a script trains in several processes"
        if any(map(waits_for_workers, ranks)):
            return "a script may wait for its loader, and such waits would run out for free in a pause"
        if needs_room and self._processes and available_memory() < ROOM_FOR_ANOTHER * self._processes.resident_bytes():
            return "they do not fit in memory together"
        return None

    def stop(self) -> None:
        """Lets it clean up first, as it would after Ctrl-C."""
        if self._processes and not self.is_over:
            self._processes.interrupt()
        self.close()

    def close(self) -> None:
        """Afterwards, none of its processes is left."""
        self.is_over = True
        self._cleanup.close()

    def finish(self) -> RunResult:
        """Ends it if it still runs, and saves its result."""
        status: Status = "completed" if self._is_measured else "interrupted"
        if self.error:
            status = self.error.status if isinstance(self.error, RunError) else "failed"
        self.stop()
        self._write_account()
        if self._options.profile and status == "completed" and not self.builder.known.profile:
            cause = without_secrets(self._ranks()[0].facts.get("not_profiled", self._why_not_profiled))
            self.builder.notify([notice("not_profiled", cause=cause)])
        rate = self.builder.build(status, full_epoch_samples=0).summary["samples_per_second"]
        reports = [gpu.report(rate / len(self._gpus)) for gpu in self._gpus] if rate else []
        gpus = [report | {"rank": rank} for rank, report in enumerate(reports) if report]
        self.builder.update(telemetry=list(map(without_shared_readings, gpus)) if self.builder.known.turns else gpus)
        result = self.builder.build(status, str(self.error) if self.error else None, full_epoch_samples=0)
        if self._recorder.file:
            self._recorder.file.save(result)
        return result

    def _ranks(self) -> list[ProcessLog]:
        """The processes that train together. A shell script may have run a shorter training before them."""
        logs = self._processes.logs if self._processes else {}
        stepping = {process_id: log for process_id, log in logs.items() if "environment" in log.facts}
        ranks = [log for process_id, log in stepping.items() if log.facts.get("measured") or is_alive(process_id)]
        if not ranks or self.is_over:
            ranks = [log for log in stepping.values() if log.facts.get("measured")] or _latest(stepping.values())
        return sorted(ranks, key=lambda log: log.facts["rank"]["rank"])

    def _all_have(self, processes: ScriptProcesses, fact: str) -> bool:
        ranks = self._ranks()
        is_starting = any("environment" not in log.facts and is_alive(pid) for pid, log in processes.logs.items())
        expected = max((log.facts["rank"]["local_ranks"] for log in ranks), default=1)
        return len(ranks) >= expected and all(log.facts.get(fact) for log in ranks) and not is_starting

    def _failure(self, processes: ScriptProcesses) -> BenchError | None:
        ranks, code, name = self._ranks(), processes.exit_code, f"`{self.name}`"
        steps = min((len(log.steps) for log in ranks), default=0)
        is_exact = code is not None and 0 <= code < 128  # else its last steps may not have been reported
        when = f"after {'' if is_exact else 'at least '}{units.count(steps, 'optimizer step')}"
        when = when if steps else "before any optimizer step"
        for log in processes.logs.values():
            if "error" in log.facts:
                return DeviceError(f"{name} cannot be watched: {without_secrets(log.facts['error'])}")
        if code in NOT_RUNNABLE and not steps:
            return ConfigError(f"{name} cannot be run: the shell gave exit code {code}. Check the program's name.")
        if code:
            self.has_crashed = True
            return RunError(f"{name} {_ending(code)} {when}.")
        if code == 0 and processes.has_printed("Traceback (most recent call last):"):  # a pipe hides the exit code
            return RunError(f"{name} printed a traceback, and ended {when}.")
        if code == 0 and not steps:
            return RunError(f"{name} ended {when}. {NO_STEP.partition(' If')[0]}")
        if code == 0 and self._is_measured:
            return RunError(f"{name} ended within the {PROFILED_STEPS} steps after the measured ones.")
        if code == 0:
            warmup_steps = ranks[0].facts.get("warmup_steps") or self._options.warmup_steps
            needed = f"{warmup_steps} of warm-up" if warmup_steps else "the warm-up"
            return RunError(
                f"{name} ended {when}, too few for {needed} and {self._options.steps} measured ones. "
                "Lower --steps or --warmup_steps, or let it train for longer."
            )
        if self._idle_seconds > self._options.timeout:
            remedy = "If it is only slow, or evaluates for that long, raise --timeout." if steps else NO_STEP
            return Hang(f"{name} took no step for {self._options.timeout:g} s, {when}, and was ended. {remedy}")
        if not steps and time.monotonic() > self._checked_at + CHECK_SECONDS:
            self._checked_at = time.monotonic()
            if processes.trains_unwatched():
                return ConfigError(f"{name} {UNREACHED}")
        return None

    def _fail(self, processes: ScriptProcesses, error: BenchError) -> None:
        self.stop()
        if self._is_measured:  # its figures stand
            self.has_crashed, self._why_not_profiled = False, str(error).partition(". ")[0].rstrip(".")
            return
        self.output = [printable(without_secrets(line.expandtabs())) for line in processes.output_tail()]
        if self.has_crashed and OUT_OF_MEMORY.search(" ".join(self.output)):
            error = OutOfMemory(f"{error} It ran out of memory; lower its batch size.")
        if isinstance(error, Hang):
            self.builder.notify([notice("hung")])
        self.error = error

    def _keep_up(self) -> None:
        ranks = self._ranks()
        is_warm = bool(ranks) and all("warmup_steps" in log.facts for log in ranks)
        stage = f"Measuring {units.count(self._options.steps, 'step')}" if is_warm else "Warming up" if ranks else ""
        if stage != self._said and stage and self._options.is_one_run and not self._options.quiet:
            show(stage, sys.stderr)
        self._said = stage
        if is_warm and not self._gpus and ranks[0].facts["rank"]["device"] != "cpu":
            self._start_telemetry(ranks)
        if is_warm and time.monotonic() > self._saved_at + SAVE_SECONDS and self._recorder.file:
            self._write_account()
            self._recorder.save()
            self._saved_at = time.monotonic()

    def _write_account(self) -> None:
        if ranks := self._ranks():
            write_account(self._recorder, ranks, self._options)

    def _start_telemetry(self, ranks: list[ProcessLog]) -> None:
        """From this process, as the script's environment may lack NVML's package."""
        from ignite_bench.machine.telemetry import Telemetry  # late, as it imports torch

        for log in ranks:
            telemetry = Telemetry(log.facts["environment"]["devices"][0]["uuid"])
            self._cleanup.callback(telemetry.close)
            self._watching_gpus.enter_context(telemetry.watch())
            self._gpus.append(telemetry)


def _latest(logs: Iterable[ProcessLog]) -> list[ProcessLog]:
    """Of each rank, the process that got furthest."""
    return list({log.facts["rank"]["rank"]: log for log in sorted(logs, key=lambda log: len(log.steps))}.values())


def _ending(code: int) -> str:
    """A shell gives 128 more than the signal that ended its command."""
    if (number := -code if code < 0 else code - 128) in set(signal.Signals):
        return f"was ended by {signal.Signals(number).name}"
    return f"failed with exit code {code}"
