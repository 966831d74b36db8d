"""What results and comparisons can do in a notebook."""

from types import ModuleType
from typing import Any


class Displayable:
    def plot(self) -> Any:
        """A matplotlib Figure with the report's charts."""
        return _notebook().plot(self)

    def to_frame(self) -> Any:
        """A pandas DataFrame: a result has a row for each epoch, and a comparison one for each setting."""
        return _notebook().to_frame(self)

    def _repr_html_(self) -> str:
        return str(_notebook().to_html(self))


def _notebook() -> ModuleType:
    from ignite_bench.reports import notebook  # late, as it imports the classes that derive from this one

    return notebook
