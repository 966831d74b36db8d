"""What this machine and a dataset can run, and what is wrong with them."""

from dataclasses import dataclass, field

from ignite_bench.reports.summary import Rows, table
from ignite_bench.results.records import Figure, Record


@dataclass
class Section:
    title: str
    rows: Rows = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)  # for --output, as are the facts
    facts: dict[str, Record] = field(default_factory=dict)

    def note(self, host: str, device: str | None, name: str, value: float, unit: str) -> None:
        self.figures.append(Figure(host=host, device=device, name=name, value=value, unit=unit))

    def __str__(self) -> str:
        return "\n".join([self.title, table(self.rows + [("FAULT", fault) for fault in self.faults])])
