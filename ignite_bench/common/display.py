"""What results and comparisons can do in a notebook."""

from typing import Any, ClassVar, Protocol


class Views(Protocol):
    def plot(self, shown: Any) -> Any: ...

    def to_frame(self, shown: Any) -> Any: ...

    def to_html(self, shown: Any) -> str: ...

    def format_summary(self, result: Any) -> str: ...


class Displayable:
    _views: ClassVar[Views]  # api.py sets it, since reports are built on the classes that derive from this one

    def plot(self) -> Any:
        """A matplotlib Figure with the report's charts."""
        return self._views.plot(self)

    def to_frame(self) -> Any:
        """A pandas DataFrame: a result has a row for each epoch, and a comparison one for each setting."""
        return self._views.to_frame(self)

    def _repr_html_(self) -> str:
        return self._views.to_html(self)
