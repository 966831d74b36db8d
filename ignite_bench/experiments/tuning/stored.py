"""A finished tuning as something to compare or report."""

import os
from pathlib import Path

from ignite_bench.comparison.comparison import Comparison
from ignite_bench.comparison.sources import gather
from ignite_bench.experiments.tuning.answer import Tuning
from ignite_bench.experiments.tuning.folder import ANSWER


def tuned_comparison(source: object) -> Comparison | None:
    """Its confirmation, or else its starting point, with its answer. None if the source is no tuning."""
    if isinstance(source, Tuning):
        return Comparison(gather([source.comparison]), tuning=str(source))
    if not isinstance(source, str | os.PathLike):
        return None
    folder = Path(os.path.expanduser(source))  # noqa: PTH111 (these two never raise)
    if not (os.path.isfile(folder / ANSWER) and os.path.isdir(folder / "start")):  # noqa: PTH112, PTH113
        return None
    stage = "confirmation" if any(folder.glob("confirmation/*.json")) else "start"
    return Comparison(gather([folder / stage]), tuning=(folder / ANSWER).read_text("utf-8", "replace").rstrip())
