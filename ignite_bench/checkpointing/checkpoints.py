"""What a run saves, and when. An epoch counts as saved once every rank's file for it is on the disk."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ignite.distributed as idist
import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint

from ignite_bench.analysis.draft import Draft
from ignite_bench.checkpointing.folder import Folder
from ignite_bench.checkpointing.matching import FOLLOW_THE_MACHINE, check_same_run, moved_warnings
from ignite_bench.data.loaders import Loaders
from ignite_bench.engines.learner import Learner
from ignite_bench.handlers.metrics import EpochHistory
from ignite_bench.handlers.ranks import barrier, from_all_ranks
from ignite_bench.handlers.windows import LogWindows
from ignite_bench.records.config import RunConfig
from ignite_bench.records.errors import CheckpointError
from ignite_bench.records.result import Record
from ignite_bench.torch_state import RandomState

MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError)


class Checkpoints:
    """Idle without --checkpoint_dir. Every rank must make the same calls."""

    def __init__(self, config: RunConfig, draft: Draft) -> None:
        """With --resume, `draft` gets the earlier figures at once, so that no failure can leave an emptier result."""
        self._config, self._draft = config, draft
        self._folder: Folder | None = None
        self._saved_epoch: int | None = None
        if config.checkpoint_dir is None:
            return
        self._folder = Folder(Path(config.checkpoint_dir).expanduser(), idist.get_rank())
        try:
            self._folder.claim()
            self._take_stock(self._folder)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._folder:
            self._folder.close()

    def restore(
        self,
        trainer: Engine,
        learner: Learner,
        loaders: Loaders,
        windows: LogWindows,
        history: EpochHistory,
        device: torch.device,
    ) -> None:
        """Call it after warm-up."""
        self._parts: dict[str, Any] = {
            "model": learner.model,
            "optimizer": learner.optimizer,
            "precision": learner.precision,
            "sync": learner.sync,
            "phases": learner.phases,
            "loaders": loaders,
            "random": RandomState(device),
        }
        if self._folder:  # only now, so that a run that is refused removes nothing
            self._folder.keep_only(self._saved_epoch)
            self._folder.remove_unfinished_files()
            barrier()
        if not (self._folder and self._saved_epoch):
            return
        try:
            Checkpoint.load_objects(self._parts, self._folder.read(self._saved_epoch))
        except (*MALFORMED, RuntimeError) as error:
            raise self._folder.unreadable(self._saved_epoch, error) from error
        windows.continue_after(self._draft.steps)
        history.continue_after(self._draft.epochs)
        lengths = {"epoch_length": len(loaders.train), "max_epochs": self._config.max_epochs}
        trainer.load_state_dict({"epoch": self._saved_epoch} | lengths)

    def attach(self, trainer: Engine, warn: Callable[[Sequence[str]], None]) -> None:
        if (folder := self._folder) is None:
            return

        def save(content: Mapping[str, Any], name: str, metadata: object = None) -> None:
            faults = [fault for fault in from_all_ranks(_try_to_write(folder, name, content)) if fault]
            if faults:
                warn([f"A checkpoint could not be written to {folder.path}: {faults[0]}. The last good one is kept."])
            else:
                self._saved_epoch = trainer.state.epoch
            folder.keep_only(self._saved_epoch)

        # With n_saved, Ignite would remove the old file before it writes the new one.
        handler = Checkpoint(
            self._parts | {"run": self._draft},
            save,
            n_saved=None,
            global_step_transform=lambda engine, _: engine.state.epoch,
            filename_pattern=folder.name_pattern,
        )
        trainer.add_event_handler(Events.EPOCH_COMPLETED, handler)

    def _take_stock(self, folder: Folder) -> None:
        own = folder.epochs()
        everyones = from_all_ranks(own)
        if self._config.resume:
            self._saved_epoch = max(set.intersection(*everyones), default=None)
            if own:
                self._take_over(folder, self._saved_epoch or max(own))
            barrier()  # so that another number of ranks is reported as that, and not as missing files
            if self._saved_epoch is None and set.union(*everyones) - {1}:  # epoch 1 alone is a first save cut short
                found = "; ".join(
                    f"rank {rank} has {sorted(epochs) or 'none'}" for rank, epochs in enumerate(everyones)
                )
                raise CheckpointError(
                    f"No epoch in {folder.path} is there for every rank: {found}. "
                    "Put back the missing files, or move the folder away to start afresh."
                )
        elif any(everyones) and not self._config.overwrite:
            raise CheckpointError(
                f"{folder.path} already holds a checkpoint. Add --resume to continue it, or --overwrite to replace it."
            )

    def _take_over(self, folder: Folder, epoch: int) -> None:
        try:
            state = folder.read(epoch)["run"]
            check_same_run(state["fields"], self._draft.fields, folder.file(epoch))
            if self._saved_epoch:
                self._draft.load_state_dict(state)
                self._note_machines(state["fields"], epoch)
        except MALFORMED as error:
            raise folder.unreadable(epoch, error) from error

    def _note_machines(self, earlier: Record, epoch: int) -> None:
        draft = self._draft
        if draft.has_epochs_left:
            draft.warn(moved_warnings(earlier, draft.fields, epoch))
            return
        config = draft.fields["config"] | {name: earlier["config"][name] for name in FOLLOW_THE_MACHINE}
        draft.update(config=config, environment=earlier["environment"], process_id=earlier["process_id"])
        draft.warn(["The checkpoint's run had finished, so nothing was trained: timings and machine are its own."])


def _try_to_write(folder: Folder, name: str, content: Mapping[str, Any]) -> str | None:
    """Why it failed, if it did."""
    try:
        folder.write(name, dict(content))
    except (OSError, RuntimeError) as error:  # torch.save raises its own error on top of the system's
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        return getattr(cause, "strerror", None) or str(cause).partition("\n")[0]
    return None
