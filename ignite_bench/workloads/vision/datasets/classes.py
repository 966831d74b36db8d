"""Numbering the classes."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from ignite_bench.workloads.vision.datasets.names import comparable, composed


class Classes:
    """In the order of their names, numerically if all are numbers."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = sorted(set(names))
        if all(name.isdecimal() for name in self.names):
            self.names.sort(key=int)
        self._exact = {composed(name): number for number, name in enumerate(self.names)}
        spellings = Counter(map(comparable, self.names))  # a and A may be two classes
        self._loose = {key: n for n, name in enumerate(self.names) if spellings[key := comparable(name)] == 1}

    def __len__(self) -> int:
        return len(self.names)

    def find(self, name: str) -> int | None:
        return self._exact.get(composed(name), self._loose.get(comparable(name)))

    def numbers(self, names: Sequence[str]) -> NDArray[np.int64]:
        known = {name: self.find(name) for name in set(names)}
        return np.array([known[name] for name in names], np.int64)
