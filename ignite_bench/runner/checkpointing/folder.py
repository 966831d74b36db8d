"""A folder of checkpoints: one file for each rank, so that nodes need no shared disk."""

import os
import re
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from ignite_bench.common.errors import BenchError, CheckpointError, OutOfMemory, RunError
from ignite_bench.common.files import UNFINISHED_FILES, atomic_file, check_writable

FORMAT_VERSION = 2
SHARDS = ".shards"  # the ending of a folder beside a sharded run's file


def holds_checkpoint(folder: Path) -> bool:
    return any(folder.glob("epoch-*.pt"))


class Folder:
    def __init__(self, path: Path, rank: int) -> None:
        self.path, self._rank = path, rank
        self.name_pattern = "epoch-{global_step}" + (f"-rank-{rank}.pt" if rank else ".pt")
        self._lock: int | None = None

    def claim(self) -> None:
        """Call it before any rank writes."""
        check_writable(self.file(0), overwrite=True, option="checkpoint_dir")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if self._rank == 0:
                self._lock = os.open(self.path, os.O_RDONLY)
                _lock_if_possible(self._lock)
        except BlockingIOError:
            raise CheckpointError(f"Another run is using {self.path}. Give each its own --checkpoint_dir.") from None
        except OSError as error:
            raise CheckpointError(f"Cannot use {self.path}: {error.strerror}. Check --checkpoint_dir.") from error

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)

    def file(self, epoch: int) -> Path:
        return self.path / self.name_pattern.format(global_step=epoch)

    def epochs(self) -> set[int]:
        name = re.escape(self.name_pattern).replace(re.escape("{global_step}"), "([1-9][0-9]*)")
        return {int(found[1]) for path in self.path.iterdir() if (found := re.fullmatch(name, path.name))}

    def keep_only(self, epoch: int | None) -> None:
        for other in self.epochs() - {epoch}:
            self.file(other).unlink(missing_ok=True)
        for shards in set(self.path.glob(f"epoch-*{SHARDS}")) - {self.path / f"epoch-{epoch}{SHARDS}"}:
            shutil.rmtree(shards, ignore_errors=True)

    def remove_unfinished_files(self) -> None:
        """Call it while no rank writes."""
        for path in self.path.glob(UNFINISHED_FILES):
            path.unlink(missing_ok=True)

    def write(self, epoch_file: str, content: dict[str, Any]) -> None:
        had_checksums = torch.serialization.get_crc32_options()
        torch.serialization.set_crc32_options(True)
        try:
            with atomic_file(self.path / epoch_file, overwrite=True) as file:
                torch.save({"format_version": FORMAT_VERSION} | content, file)
        finally:
            torch.serialization.set_crc32_options(had_checksums)

    def read(self, epoch: int) -> dict[str, Any]:
        path = self.file(epoch)
        try:
            with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
                if archive.testzip():
                    raise ValueError("a checksum is wrong")
            content: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
            is_newer = content["format_version"] > FORMAT_VERSION
        except Exception as error:
            raise self.unreadable(epoch, error) from error
        if is_newer:
            raise CheckpointError(
                f"{path} has format {content['format_version']}, newer than {FORMAT_VERSION}. Upgrade ignite_bench."
            )
        return content

    def load(self, epoch: int, parts: Mapping[str, Any]) -> dict[str, Any]:
        """The states of these parts, by their names."""
        content = self.read(epoch)
        if content["format_version"] == 1 and content["model"].keys() != parts["model"].state_dict().keys():
            # It stored a user's model within the module that calls the loss.
            consume_prefix_in_state_dict_if_present(content["model"], "model.")
        return content

    def unreadable(self, epoch: int, error: Exception) -> BenchError:
        if isinstance(error, BenchError):
            return error
        if isinstance(lack := RunError.caused_by(error), OutOfMemory):
            return lack
        if isinstance(error, OSError) and error.filename:
            return CheckpointError(f"Cannot read {self.file(epoch)}: {error.strerror}. Check the disk, and try again.")
        return CheckpointError(
            f"{self.file(epoch)} is damaged, or is not this run's ({type(error).__name__}; --debug shows more). "
            "Put back an intact copy, or move the folder away to start afresh."
        )


def _lock_if_possible(descriptor: int) -> None:
    import fcntl  # late, as only Unix has it

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:  # many network file systems have no locks
        pass
