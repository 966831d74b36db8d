"""Carrying out `watch`: one run, or repeats of several commands that take turns where that is valid."""

import hashlib
import math
import secrets
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from ignite_bench.common.errors import BenchError, Interrupted, ResultFileError, RunError
from ignite_bench.common.files import check_writable, expanded, new_result_path
from ignite_bench.common.redaction import without_secrets
from ignite_bench.common.signals import StopSignals
from ignite_bench.common.text import printable, show
from ignite_bench.comparison.comparison import Comparison
from ignite_bench.comparison.sources import gather, results_in_folder
from ignite_bench.experiments.scripts.watched_run import WatchedRun
from ignite_bench.experiments.sweeps.folder import clear, note_whether_it_measures
from ignite_bench.experiments.sweeps.progress import outcome_words
from ignite_bench.experiments.trials import Stopping
from ignite_bench.options.declarations import DEFAULT_REPEATS
from ignite_bench.options.watching import WatchOptions
from ignite_bench.results.notices import notice
from ignite_bench.results.records import SweepPlace
from ignite_bench.results.result import RunResult

MOST_REPEATS = 1000


def watch_commands(options: WatchOptions, parent: Path | None, prints: bool) -> RunResult | Comparison:
    """`parent` is the folder for a default output. With `prints`, the answer is shown, also before an error."""
    output = expanded(options.output) if options.output else None
    with StopSignals().caught() as signals:
        if options.is_one_run:
            return _run_once(options, output or (parent and new_result_path(parent)), signals, prints)
        folder = output or (parent and parent / f"watch-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}")
        return Race(options, folder).run(prints)


def _run_once(options: WatchOptions, path: Path | None, signals: StopSignals, prints: bool) -> RunResult:
    run, error = WatchedRun(options.commands[0], options, path), None
    if not options.quiet:
        show(printable(f"Starting {run.name}"), sys.stderr)
    try:
        run.start(takes_turns=False)
        run.advance()
    except KeyboardInterrupt:
        error = Interrupted()
    finally:
        signals.defer()
        result = run.finish()
    if prints and result.step_seconds:
        show(str(result), sys.stdout)
    if error:
        error.result = result if result.step_seconds else None
        raise error
    if run.error:
        raise _with_output(run, result)
    return result


def _with_output(run: WatchedRun, result: RunResult) -> BenchError:
    """The script's own words are shown, and never stored: they may hold anything."""
    assert run.error
    tail = ["The end of its output:", *(f"  {line}" for line in run.output)] if run.output else ["It printed nothing."]
    error = type(run.error)("\n".join([printable(run.error), *tail]))
    if isinstance(error, RunError) and result.step_seconds:
        error.result = result
    return error


class Race:
    def __init__(self, options: WatchOptions, folder: Path | None) -> None:
        self._options, self._folder = options, folder
        self._names = [without_secrets(command) for command in options.commands]
        self._id = hashlib.sha256(repr((self._names, options.steps, options.unit)).encode()).hexdigest()[:8]
        self._results: dict[tuple[int, int], RunResult] = {}
        self._takes_turns, self._obstacle = options.turns and len(options.commands) > 1, ""

    def run(self, prints: bool) -> Comparison:
        options, fewest = self._options, self._options.repeats or DEFAULT_REPEATS
        self._claim_folder()
        deadline = time.monotonic() + (options.budget or math.inf)
        stopping = Stopping(fewest, options.within, deadline, self._compare, self._warn)
        try:
            for repeat in range(MOST_REPEATS if options.budget else fewest):
                if stopping.is_enough(repeat):
                    break
                self._say(f"Repeat {repeat + 1}" + ("" if options.budget else f"/{fewest}"))
                with stopping.timing_a_repeat():
                    self._repeat(repeat, 1 if options.budget else fewest)
        finally:
            if prints and any(result.step_seconds for result in self._results.values()):
                show(str(self._compare()), sys.stdout)
        return self._compare()

    def _claim_folder(self) -> None:
        """A race is never continued, as its scripts may have changed since."""
        if not (folder := self._folder):
            return
        if folder.exists() and not folder.is_dir():
            raise ResultFileError(f"{folder} is a file, and several runs need a folder. Choose another --output.")
        check_writable(folder / "result.json", overwrite=True)
        for earlier in results_in_folder(folder) if folder.exists() else []:
            if not (earlier.sweep and self._options.overwrite):
                note_whether_it_measures(folder, False)
                remedy = ", or add --overwrite" if earlier.sweep else ""
                raise ResultFileError(f"{earlier.path} is from an earlier command. Choose another --output{remedy}.")
        clear(folder)
        note_whether_it_measures(folder, True)
        self._say(f"The results go into {folder}")

    def _repeat(self, repeat: int, planned: int) -> None:
        positions = range(len(self._names))[:: -1 if repeat % 2 else 1]
        runs = {position: self._new_run(position, repeat, planned) for position in positions}
        started: list[WatchedRun] = []
        try:
            if self._takes_turns and not self._in_turns(list(runs.values()), started):
                for run in started:
                    run.stop()
                runs, started = {position: self._new_run(position, repeat, planned) for position in positions}, []
                self._one_by_one(list(runs.values()), started)
                if not any(run.error for run in started):
                    self._give_up_turns("a command failed while another was alive")
            else:
                self._one_by_one(list(runs.values()), started)
        finally:
            for run in started:  # all of them, before anything can fail
                run.stop()
            for position, run in sorted(runs.items()):
                if run in started:
                    if self._obstacle and not run.builder.known.turns:
                        run.builder.notify([notice("no_turns", cause=self._obstacle)])
                    self._results[position, repeat] = run.finish()
                    self._say(f"  {run.name}: {outcome_words(self._results[position, repeat])}")
        for position, run in sorted(runs.items()):
            if run.error:
                raise _with_output(run, self._results[position, repeat])

    def _new_run(self, position: int, repeat: int, planned: int) -> WatchedRun:
        setting = {"command": self._names[position]}
        place = SweepPlace(id=self._id, position=position, repeat=repeat, repeats=planned, setting=dict(setting))
        if self._options.within:
            place["sequential"] = True
        path = self._folder and self._folder / f"{position + 1}-repeat{repeat + 1}.json"
        return WatchedRun(self._options.commands[position], replace(self._options, overwrite=True), path, sweep=place)

    def _in_turns(self, runs: Sequence[WatchedRun], started: list[WatchedRun]) -> bool:
        """They warm up one by one, and then the one that is least far goes next. False if one may have failed for that.

        Where one shows an obstacle, they are left for `_one_by_one`.
        """
        for run in runs:
            started.append(run)
            run.start(takes_turns=True)
            is_paused = run.advance()
            if run.error:
                return not (run.has_crashed and len(started) > 1)
            if (obstacle := run.obstacle_to_turns(needs_room=run is not runs[-1])) or not is_paused:
                self._give_up_turns(obstacle or "a script did not pause")
                return True
        identity = secrets.token_hex(6)
        for run in runs:
            run.builder.update(turns={"id": identity, "others": [other.name for other in runs if other is not run]})
        waiting = list(runs)
        while waiting:
            # A tie goes to the one that ran last, which gives the order ABBA.
            waiting.remove(run := min(waiting, key=lambda run: run.progress))
            if run.advance():
                waiting.insert(0, run)
            elif run.has_crashed:
                return False
        return True

    def _one_by_one(self, runs: Sequence[WatchedRun], started: list[WatchedRun]) -> None:
        for run in reversed(started):  # first the one whose pause must stay short
            run.advance(for_good=True)
        for run in runs:
            if run not in started:
                started.append(run)
                run.start(takes_turns=False)
                run.advance()

    def _give_up_turns(self, cause: str) -> None:
        self._takes_turns, self._obstacle = False, cause
        self._say(notice("no_turns", cause=cause)["text"])

    def _compare(self) -> Comparison:
        return Comparison(gather([[self._results[place] for place in sorted(self._results)]]))

    def _say(self, text: str) -> None:
        if not self._options.quiet:
            show(printable(text), sys.stderr)

    def _warn(self, text: str) -> None:
        show(f"Warning: {text}", sys.stderr)
