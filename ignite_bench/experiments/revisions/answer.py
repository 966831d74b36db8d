"""What `bisect` found, and its text."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ignite_bench.common import units
from ignite_bench.common.git import WORKING_TREE, name_of, short
from ignite_bench.common.text import printable, shortened, wrapped
from ignite_bench.comparison.comparison import Comparison
from ignite_bench.comparison.explanation import SOURCE_LENGTH, LineCause, profiles_of
from ignite_bench.comparison.gate import PASSED, UNDECIDED
from ignite_bench.comparison.intervals import Estimate
from ignite_bench.comparison.likeness import other_work
from ignite_bench.comparison.lines import line_changes
from ignite_bench.comparison.sides import Side
from ignite_bench.experiments.revisions.search import SMALLEST_LOSS, Verdict
from ignite_bench.results.records import Record

MOST_LISTED, SUBJECT_LENGTH = 10, 72
MOST_GROWN, LEAST_GROWTH = 3, 0.01  # lines, and as a share of the step


def as_share(loss: Estimate | None) -> Estimate | None:
    """Of the speed, from the search's logarithm."""
    if loss is None:
        return None
    return Estimate(*(None if end is None else -math.expm1(-end) for end in (loss.value, loss.low, loss.high)))  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class Slowdown:
    """One step of the loss."""

    good: str  # the commit that it was raced against
    bad: str
    commits: Sequence[Mapping[str, str]]  # that may have caused it, each with its subject, author and date
    loss: Estimate | None  # as a share of the speed. None where no race of the two has shown it.
    doubt: str | None  # why no commit is named
    merges: Sequence[str]  # that brought it in
    reverted_by: str | None = None
    comparison: Comparison | None

    @property
    def commit(self) -> str | None:
        return None if self.doubt else self.bad

    @property
    def causes(self) -> list[str]:
        """The lines and modules that grew, and any change of the work."""
        if not self.comparison:
            return []
        old, new = (row.side for row in self.comparison.rows[:2])
        sentences = [sentence for each in self.comparison.explanations for sentence in each.sentences()]
        if not any(each.lines for each in self.comparison.explanations) and (grown := _largest_growths(new, old)):
            sentences.append(f"These lines grew most, though by no more than the noise: {'; '.join(grown)}.")
        if unlike := other_work(new, old):
            sentences.append(f"It does other work: {', '.join(unlike)}.")
        return sentences

    def to_dict(self) -> Record:
        explanations = self.comparison.explanations if self.comparison else []
        return {
            **{name: getattr(self, name) for name in ("commit", "good", "bad", "commits", "doubt", "merges", "causes")},
            "reverted_by": self.reverted_by,
            "loss": self.loss and asdict(self.loss),
            "explanation": asdict(explanations[0]) if explanations else None,
        }

    def lines(self) -> Iterator[str]:
        if self.doubt:
            size = f"The loss of {_percent(self.loss)}" if self.loss else "A loss, which is not confirmed,"
            place = f"after {name_of(self.good)}, up to {name_of(self.bad)}"
            yield f"{size} lies {place}. No commit is named, as {self.doubt}."
        else:
            assert self.loss
            name = "The working tree" if self.bad == WORKING_TREE else short(self.bad)
            yield f"{name} lost {_percent(self.loss)} of the speed of its parent."
        for each in self.commits[-MOST_LISTED:]:
            by = f" ({each['author']}, {each['date']})" if each["author"] else ""
            yield f"  {short(each['commit'])} {shortened(each['subject'], SUBJECT_LENGTH)}{by}"
        if len(self.commits) > MOST_LISTED:
            yield f"  and {units.count(len(self.commits) - MOST_LISTED, 'earlier commit')}"
        if self.merges:
            yield f"  It came in with the merge {short(self.merges[0])}."
        if self.reverted_by:
            yield f"  It was reverted by {short(self.reverted_by)}."
        yield from (f"  {sentence}" for sentence in self.causes)


@dataclass(kw_only=True, repr=False)
class Bisection:
    """`print` gives the command line's text."""

    command: str
    good: str
    bad: str
    verdict: Verdict  # on the two ends
    loss: Estimate | None  # from one to the other, as a share of the speed
    slowdowns: Sequence[Slowdown]  # the oldest first
    skipped: Mapping[str, str]  # commits, with the causes
    is_out_of_time: bool
    seconds: float
    folder: Path | None
    warnings: list[str] = field(default_factory=list)

    @property
    def first_slow_commit(self) -> str | None:
        """None unless it was confirmed."""
        return self.slowdowns[0].commit if self.slowdowns else None

    @property
    def exit_code(self) -> int:
        is_open = self.verdict is Verdict.UNCLEAR or any(each.doubt for each in self.slowdowns)
        return UNDECIDED if is_open else PASSED

    def to_dict(self) -> Record:
        return {
            **{name: getattr(self, name) for name in ("command", "good", "bad", "first_slow_commit")},
            "verdict": self.verdict.value,
            "loss": self.loss and asdict(self.loss),
            "slowdowns": [each.to_dict() for each in self.slowdowns],
            **{name: getattr(self, name) for name in ("skipped", "is_out_of_time", "warnings", "seconds")},
        }

    def __str__(self) -> str:
        blocks = [[self.command], [self._on_the_ends()], *(list(each.lines()) for each in self.slowdowns)]
        blocks.append([f"Skipped {short(commit)}: {cause}" for commit, cause in self.skipped.items()])
        blocks.append([f"Warning: {warning}" for warning in self.warnings])
        ending = f"It took {units.rough_duration(self.seconds)}."
        if self.folder:
            ending += f" The races are in {self.folder}."
        if self.is_out_of_time:
            ending += " The same command goes on from them." if self.folder else " Raise --budget."
        return "\n\n".join("\n".join(map(_wrapped, block)) for block in [*blocks, [ending]] if block)

    __repr__ = __str__

    def _on_the_ends(self) -> str:
        ends = f"From {name_of(self.good)} to {name_of(self.bad)}"
        if not self.loss:
            return f"{ends}, nothing was measured, as the budget was spent."
        if self.verdict is Verdict.SLOWER:
            return f"{ends}, it lost {_percent(self.loss)} of its speed."
        if self.verdict is Verdict.SAME:
            return (
                f"{ends}, it has not lost {SMALLEST_LOSS:.0%} of its speed, so no commit is named. The races gave a "
                f"loss of {_percent(self.loss)}."
            )
        remedy = "the budget was spent" if self.is_out_of_time else "the races vary too much. Raise --steps"
        if (self.loss.low or 0) > 0:
            return f"{ends}, a loss of {_percent(self.loss)} is not confirmed: {remedy}."
        return f"{ends}, it cannot tell a loss of {_percent(self.loss)} from none: {remedy}."


def _largest_growths(new: Side, old: Side) -> list[str]:
    """The loss itself is confirmed, so even these are worth a look."""
    own, base = ([each for each in profiles_of(side) if "lines" in each] for side in (new, old))
    if not (own and base):
        return []
    changes = line_changes(own, base, 1)
    least = LEAST_GROWTH * sum(each.before for each in changes)
    grown = sorted((LineCause.of(each) for each in changes), key=lambda cause: -cause.seconds)[:MOST_GROWN]
    return [
        f"{each.file}:{each.line} `{shortened(each.source, SOURCE_LENGTH)}` +{units.duration(each.seconds)}"
        for each in grown
        if each.seconds > least
    ]


def _percent(loss: Estimate) -> str:
    interval = "" if loss.low is None else f" (95% interval {loss.low:.1%} to {loss.high:.1%})"
    return f"{loss.value:.1%}{interval}"


def _wrapped(line: str) -> str:
    return wrapped(printable(line.lstrip()), "  " if line.startswith(" ") else "")
