from dataclasses import dataclass, field

from ignite_bench.reports.summary import Rows, table


@dataclass
class Section:
    title: str
    rows: Rows = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return "\n".join([self.title, table(self.rows + [("FAULT", fault) for fault in self.faults])])
