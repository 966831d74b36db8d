"""A result in the making. It holds plain values only, so a result can be had at any moment, also after a failure."""

import copy
import os
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from ignite_bench.analysis.limits import find_limit, utilisation
from ignite_bench.analysis.statistics import reaches, summarise, time_to_accuracy
from ignite_bench.records.errors import ResultFileError
from ignite_bench.records.result import Record, RunResult, finite_or_none, load

Step = tuple[float, int, float]  # seconds, samples, loss

KEPT_ON_RESTART = (
    *("started_at", "run_id", "restarts", "warmup_seconds", "dataset", "summary", "ranks"),
    *("phases", "telemetry", "skipped_steps", "passing_warnings", "arithmetic"),
)
ENDED_EARLY = ("interrupted", "out_of_memory", "failed")
_PROCESS_TOKEN = secrets.token_hex(4)


class Note(NamedTuple):
    """One change to a draft. Ranks send theirs to the process that started them, which keeps a copy."""

    fields: Record
    first_step: int
    steps: Sequence[Step]
    first_epoch: int
    epochs: Sequence[Record]


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def process_id() -> str:
    """Unlike the system's, it does not recur in the next container."""
    return f"{_PROCESS_TOKEN}-{os.getpid()}"


class Draft:
    def __init__(self, output: Path | None = None, overwrite: bool = False, **fields: Any) -> None:
        self.output, self.overwrite = output, overwrite
        self.listener: Callable[[Note], None] | None = None
        self.steps: list[Step] = []
        self.epochs: list[Record] = []
        self.fields: Record = {
            "started_at": now(),
            "run_id": secrets.token_hex(6),
            "config": {},
            "environment": {},
            "dataset": {},
            "world_size": 1,
            "emulated": False,
            "warmup_seconds": 0.0,
            "warnings": [],
            "passing_warnings": {},  # by topic; a later epoch may change them
            "summary": {},  # what steps and epochs do not tell
            "metrics": {},
            "skipped_steps": 0,
            "stage": "checking",  # then "begun", then "measured"
        } | fields

    @property
    def has_begun(self) -> bool:
        """Whether every check is passed, so that this run may replace what was in its file."""
        return bool(self.fields["stage"] != "checking")

    @property
    def has_epochs_left(self) -> bool:
        config = self.fields["config"]
        is_on_target = any(reaches(epoch, config["target_accuracy"]) for epoch in self.epochs)
        return len(self.epochs) < config["max_epochs"] and not is_on_target

    def apply(self, note: Note) -> None:
        self.fields |= note.fields
        self.steps[note.first_step :] = note.steps
        self.epochs[note.first_epoch :] = note.epochs
        if self.listener:
            self.listener(note)

    def update(self, **fields: Any) -> None:
        self.apply(Note(fields, len(self.steps), [], len(self.epochs), []))

    def warn(self, warnings: Sequence[str]) -> None:
        self.update(warnings=list(dict.fromkeys([*self.fields["warnings"], *warnings])))

    def revise_warnings(self, **by_topic: list[str]) -> None:
        self.update(passing_warnings=self.fields["passing_warnings"] | by_topic)

    def add_steps(self, steps: Sequence[Step]) -> None:
        self.apply(Note({}, len(self.steps), steps, len(self.epochs), []))

    def set_last_epoch(self, number: int, epoch: Record) -> None:
        self.apply(Note({}, len(self.steps), [], number - 1, [dict(epoch)]))

    def state_dict(self) -> Record:
        return {"fields": self.fields, "steps": self.steps, "epochs": self.epochs}

    def load_state_dict(self, state: Record) -> None:
        earlier = {name: state["fields"][name] for name in KEPT_ON_RESTART if name in state["fields"]}
        self.apply(Note(earlier, 0, state["steps"], 0, state["epochs"]))
        self.warn(state["fields"]["warnings"])

    def result(self, status: str, error: str | None = None) -> RunResult:
        fields, epochs = copy.deepcopy(self.fields), [*map(dict, self.epochs), *self._unfinished_epoch()]
        config, seconds = fields["config"], [step[0] for step in self.steps]
        full_epoch = fields["dataset"].get("full_epoch_steps", 0) * (config.get("global_batch_size") or 0)
        summary = summarise(epochs, seconds, full_epoch) | {"peak_memory_bytes": None} | fields.pop("summary")
        summary |= utilisation(fields.get("arithmetic"), summary["samples_per_second"])
        summary |= find_limit(epochs, config, fields.get("arithmetic"))
        if config.get("target_accuracy"):
            summary |= time_to_accuracy(epochs, config["target_accuracy"])
        del fields["stage"]
        fields["warnings"] += chain(*fields.pop("passing_warnings").values())
        losses = [finite_or_none(step[2]) for step in self.steps]
        if error is None and None in losses:
            status, remedy = "diverged", "Lower --lr, or try another --precision."
            error = f"The loss was not finite at step {losses.index(None) + 1}. {remedy}"
        measured = {"summary": summary, "epochs": epochs, "step_seconds": seconds, "step_losses": losses}
        return RunResult(status=status, error=error, **fields, **measured)

    def may_replace_output(self) -> bool:
        earlier = _result_in(self.output) if self.output else None
        return self._may_replace(earlier)

    def save(self, result: RunResult) -> None:
        if (path := self.output) is None:
            return
        earlier = _result_in(path)
        is_own = earlier is not None and earlier.run_id == result.run_id
        is_better = earlier and earlier.status == "completed" and len(earlier.step_seconds) >= len(result.step_seconds)
        if is_own and is_better and result.status != "completed":  # a finished job was requeued
            return
        if earlier and is_own and not (self.overwrite or self.steps) and any(e["complete"] for e in earlier.epochs):
            earlier.save(aside := path.with_name(f"{path.stem}-earlier-{secrets.token_hex(3)}.json"))
            self.warn([f"No checkpoint was found, so the run began again. Its earlier figures are in {aside}."])
            result.warnings.append(self.fields["warnings"][-1])
        replaces = self._may_replace(earlier)
        if not replaces and os.path.exists(path):  # noqa: PTH110 (it does not raise)
            result.warnings.append(f"{path} appeared during the run and was kept; this result is beside it.")
            path, replaces = path.with_name(f"{path.stem}-{result.run_id}.json"), True
        result.save(path, replaces)

    def _may_replace(self, earlier: RunResult | None) -> bool:
        """This run's own earlier state, or an attempt that measured nothing, as in a search for a batch that fits."""
        if self.overwrite or earlier is None:
            return self.overwrite
        is_empty = earlier.status in ENDED_EARLY and not (earlier.step_seconds or earlier.sweep)
        return is_empty or earlier.run_id == self.fields["run_id"]

    def _unfinished_epoch(self) -> list[Record]:
        if not (steps := self.steps[sum(epoch["steps"] for epoch in self.epochs) :]):
            return []
        seconds, samples, loss = map(sum, zip(*steps, strict=True))
        figures = {"seconds": seconds, "steps": len(steps), "samples": samples, "complete": False}
        return [figures | {"loss": loss / len(steps), "accuracy": None}]


def _result_in(path: Path) -> RunResult | None:
    with suppress(ResultFileError):
        return load(path)
    return None
