"""A peer's side of taking turns: it times each step, and between two stops until it is continued."""

import os
import signal
import time
from pathlib import Path


class Stopwatch:
    def __init__(self, progress_file: str | None, steps: int) -> None:
        """Without a file it only times."""
        self._file, self._steps = progress_file, steps
        self.seconds, self._done, self._since = 0.0, 0, 0.0
        self._wait(-1)

    def start(self) -> None:
        self._wait(0)

    def lap(self) -> None:
        self.seconds, self._done = self.seconds + time.perf_counter() - self._since, self._done + 1
        self._wait(self._done / self._steps)

    def _wait(self, progress: float) -> None:
        if self._file:
            Path(self._file).write_text(str(progress))
            os.killpg(0, signal.SIGSTOP)
        self._since = time.perf_counter()
