"""A file with no name, through which a rank gets its order and answers. What it has posted outlives it."""

import os
import pickle
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import IO, Any

from ignite_bench.common.files import scratch_file
from ignite_bench.results.builder import Change

TOUCHED = 1  # as the time of access, which tells it from a write


class Mailbox:
    of_this_rank: "Mailbox"

    def __init__(self, file: IO[bytes] | None = None) -> None:
        self._file = file or scratch_file()

    def post(self, message: object) -> None:
        pickle.dump(message, self._file)
        self._file.flush()

    def touch(self) -> None:
        """The rank's watchdog does so all the time, which shows that Python still runs there."""
        os.utime(self.fileno(), (TOUCHED, time.time()))

    def last_touched(self) -> float | None:
        status = os.fstat(self.fileno())
        return status.st_mtime if status.st_atime == TOUCHED else None

    def fileno(self) -> int:
        return self._file.fileno()

    def changes(self) -> Iterator[Change]:
        return (message for message in self.messages() if isinstance(message, Change))

    def outcome(self) -> Any:
        """What follows the order and the changes; None if the rank did not get that far."""
        return next((message for message in islice(self.messages(), 1, None) if not isinstance(message, Change)), None)

    def close(self) -> None:
        self._file.close()

    def messages(self) -> Iterator[Any]:
        """Both ends share one position, so read only while the other is not at work. Only our own code writes here."""
        self._file.seek(0)
        with suppress(EOFError, pickle.UnpicklingError):  # the last one may be cut short
            while True:
                yield pickle.load(self._file)
