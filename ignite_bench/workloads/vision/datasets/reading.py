"""What the user has said about how to read a dataset, and showing that reading goes on."""

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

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

    def progress(self, title: str, items: Iterable[Any] | None = None, total: int | None = None) -> "tqdm[Any]":
        interval = 0.2 if sys.stderr and sys.stderr.isatty() else PLAIN_LINE_SECONDS
        is_silent = self.quiet or os.environ.get("LOCAL_RANK", "0") != "0"
        timing: dict[str, Any] = {"delay": SILENT_SECONDS, "mininterval": interval, "maxinterval": interval}
        return tqdm(items, title, total, leave=False, disable=is_silent, unit="", **timing)
