"""What the user has said about how to read a dataset, and showing that reading goes on."""

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from ignite_bench.common.console import show
from ignite_bench.common.text import printable

SILENT_SECONDS = 2
PLAIN_LINE_SECONDS = 20


@dataclass(frozen=True, kw_only=True)
class Reading:
    labels: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    needs_test: bool = True
    skip_corrupt: bool = False
    quiet: bool = True

    @property
    def _is_silent(self) -> bool:
        return self.quiet or os.environ.get("LOCAL_RANK", "0") != "0"

    def say(self, text: str) -> None:
        if not self._is_silent:
            show(printable(text), sys.stderr)

    def progress(self, title: str, items: Iterable[Any] | None = None, total: int | None = None) -> "tqdm[Any]":
        interval = 0.2 if sys.stderr and sys.stderr.isatty() else PLAIN_LINE_SECONDS
        timing: dict[str, Any] = {"delay": SILENT_SECONDS, "mininterval": interval, "maxinterval": interval}
        return tqdm(items, title, total, leave=False, disable=self._is_silent, unit="", **timing)
