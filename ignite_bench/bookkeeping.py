"""Keeping a run's draft, and its file, up to date while it trains. All of it happens outside the clock."""

from collections.abc import Sequence
from contextlib import ExitStack

import ignite.distributed as idist
import torch
from ignite.engine import Engine, Events

from ignite_bench.advice import skipped_image_warnings, skipped_step_warnings
from ignite_bench.analysis.draft import Draft, now, process_id
from ignite_bench.analysis.limits import can_get_ahead
from ignite_bench.analysis.stragglers import find_stragglers, straggler_warnings
from ignite_bench.data.dataset import Dataset
from ignite_bench.data.loaders import Loaders
from ignite_bench.engines.learner import Learner
from ignite_bench.environment import describe_environment, describe_rank
from ignite_bench.handlers.memory import PeakMemory
from ignite_bench.handlers.metrics import EpochHistory
from ignite_bench.handlers.progress import Progress
from ignite_bench.handlers.ranks import from_all_ranks
from ignite_bench.handlers.timers import EpochTimer
from ignite_bench.handlers.watching import watch_epochs
from ignite_bench.handlers.windows import LogWindows, WindowEvents
from ignite_bench.records.config import RunConfig
from ignite_bench.records.errors import ResultFileError
from ignite_bench.records.result import Record
from ignite_bench.telemetry import Telemetry, telemetry_warnings


def describe_run(config: RunConfig, data: Dataset, device: torch.device) -> Record:
    """Every rank must call it."""
    counts = {"full_epoch_steps": data.full_epoch_steps(config.global_batch_size), "skipped_images": len(data.skipped)}
    return {
        "process_id": process_id(),
        "config": config.to_dict(),
        "environment": describe_environment(device),
        "dataset": data.describe() | counts,
        "world_size": idist.get_world_size(),
        "emulated": config.emulate,
    }


class Bookkeeper:
    """Create it before the model, whose memory it counts. Every rank must make the same calls, except `warn`."""

    def __init__(self, draft: Draft, device: torch.device, progress: Progress) -> None:
        self._draft, self._device, self._progress = draft, device, progress
        self._has_ranks = draft.fields["config"]["backend"] is not None
        self._peak_memory = PeakMemory(device)
        self._peak_memory.bytes = draft.fields["summary"].get("peak_memory_bytes", 0)  # before a restart
        self._telemetry = Telemetry(device, draft.fields.get("telemetry", []))
        self._watching = ExitStack()
        self._could_save = True

    def open(self, learner: Learner, loaders: Loaders) -> None:
        self._learner, self._loaders = learner, loaders
        self._draft.update(stage="begun", parameters=sum(weight.numel() for weight in learner.model.parameters()))
        self._progress.warn(self._draft.fields["warnings"])
        self.warn(learner.precision.warnings)
        self.save()

    def close(self) -> None:
        self._watching.close()
        self._telemetry.close()

    def warn(self, warnings: Sequence[str]) -> None:
        self._progress.warn([warning for warning in warnings if warning not in self._draft.fields["warnings"]])
        self._draft.warn(warnings)

    def note_warm_up(self, seconds: float, solo: EpochTimer | None) -> None:
        if resumed_after := len(self._draft.epochs):
            restart = {"at": now(), "after_epoch": resumed_after, "warmup_seconds": seconds}
            self._draft.update(restarts=[*self._draft.fields.get("restarts", []), restart])
            self._progress.say(f"Resuming after epoch {resumed_after}")
        else:
            self._draft.update(warmup_seconds=seconds)
        if self._has_ranks and self._draft.has_epochs_left:
            own = describe_rank(idist.get_rank(), self._device) | {
                "solo_step_seconds": solo.step_seconds if solo else []
            }
            fields = self._draft.fields
            if solo and solo.backlog_seconds is not None and can_get_ahead(fields["config"], fields.get("arithmetic")):
                own["solo_backlog_seconds"] = solo.backlog_seconds
            ranks = from_all_ranks(own)
            self._draft.update(ranks=ranks)
            self.warn(straggler_warnings(ranks))

    def attach(self, trainer: Engine, windows: LogWindows, history: EpochHistory) -> None:
        """Attach it after `history`, and before whatever else follows an epoch."""
        self._watching = watch_epochs(trainer, self._peak_memory.watch, self._telemetry.watch)
        trainer.add_event_handler(WindowEvents.WINDOW_COMPLETED, lambda: self._draft.add_steps(windows.latest_steps()))

        @trainer.on(Events.EPOCH_COMPLETED | Events.TERMINATE)
        def note_epoch() -> None:
            self._draft.set_last_epoch(len(history.epochs), history.epochs[-1])
            self._note_totals()

    def note_scores(self, **metrics: Record) -> None:
        """The last of the measurement."""
        self._draft.update(metrics=metrics, stage="measured")
        self._note_skipped_images()
        self.save()

    def save(self) -> None:
        """A failure is only mentioned, as the next try may succeed and the summary does not depend on it."""
        if idist.get_rank() > 0 or self._draft.output is None:
            return
        try:
            self._draft.save(self._draft.result("running"))
        except ResultFileError as error:
            if self._could_save:
                self._progress.warn([f"{str(error).rpartition('. ')[0]}. The run goes on, and will try again."])
            self._could_save = False

    def _note_totals(self) -> None:
        draft, learner = self._draft, self._learner
        summary: Record = {"peak_memory_bytes": max(from_all_ranks(self._peak_memory.bytes))}
        if self._has_ranks:
            stragglers = find_stragglers(draft.fields["ranks"])
            summary |= {"sync_bytes_per_step": learner.sync.bytes_per_step, "stragglers": stragglers}
        rate = sum(epoch["samples"] for epoch in draft.epochs) / sum(epoch["seconds"] for epoch in draft.epochs)
        gpus, skipped = self._telemetry.reports(rate), max(from_all_ranks(learner.precision.skipped_steps))
        draft.update(summary=summary, phases=learner.phases.mean_seconds(), telemetry=gpus, skipped_steps=skipped)
        counted_steps = sum(epoch["steps"] for epoch in draft.epochs)
        draft.revise_warnings(telemetry=telemetry_warnings(gpus), scaling=skipped_step_warnings(skipped, counted_steps))
        self._note_skipped_images()

    def _note_skipped_images(self) -> None:
        skipped = set[str]().union(*from_all_ranks(self._loaders.skipped))
        self._draft.update(dataset=self._draft.fields["dataset"] | {"skipped_images": len(skipped)})
        self._draft.revise_warnings(images=skipped_image_warnings(skipped))
