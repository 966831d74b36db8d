"""Reading pickles of plain values and numpy arrays without running anything that they name.

Even numpy's own constructors can be made to treat a file's bytes as pointers, so the allowed names lead to inert
stand-ins, and arrays are built here, from numeric types only.
"""

import io
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")


class _PickledType:
    def __init__(self, code: object, *flags: object) -> None:
        self._code, self._byte_order = _text(code), "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._byte_order = _text(state[1])

    def build(self) -> np.dtype[Any]:
        name = self._byte_order + self._code
        if not re.fullmatch(r"[<>|=][iuf][1248]", name):
            raise ValueError(f"it holds values of type {self._code}, not numbers")
        return np.dtype(name)


class _PickledArray:
    """Built on demand, since arrays that we never use (file names) may hold objects."""

    def __init__(self, *ignored: object) -> None:
        self._state: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._state = state[-4:]

    def build(self) -> NDArray[Any]:
        shape, dtype, is_fortran, content = self._state
        return np.frombuffer(content, _PickledType.build(dtype)).reshape(shape, order="F" if is_fortran else "C")


def _from_buffer(content: object, dtype: object, shape: object, order: object) -> _PickledArray:
    array = _PickledArray()
    array.__setstate__((shape, dtype, _text(order) == "F", content))
    return array


def _scalar(dtype: object, content: object) -> _PickledArray:
    return _from_buffer(content, dtype, (), "C")


def _latin1_bytes(text: str, encoding: object) -> bytes:
    return text.encode("latin1")


ALLOWED: dict[tuple[str, str], Any] = {
    ("numpy", "dtype"): _PickledType,
    ("numpy", "ndarray"): _PickledArray,
    ("numpy.core.multiarray", "_reconstruct"): _PickledArray,
    ("numpy.core.multiarray", "scalar"): _scalar,
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    ("_codecs", "encode"): _latin1_bytes,
    ("collections", "OrderedDict"): OrderedDict,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = ALLOWED.get((module.replace("numpy._core", "numpy.core"), name))
        if allowed is None:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and loading a dataset never runs code")
        # A fresh function each time: a pickle can set attributes on whatever it is given.
        return lambda *arguments: allowed(*arguments)


def read_arrays(pickled: bytes, names: tuple[str, ...]) -> dict[str, NDArray[Any]]:
    """Those of `names` that the pickled dictionary has, as arrays. Any fault is a ValueError."""
    return _read(pickled, names, _array)


def read_texts(pickled: bytes, name: str) -> list[str]:
    return _read(pickled, (name,), lambda values: list(map(_text, values))).get(name, [])


def _read(pickled: bytes, names: tuple[str, ...], convert: Callable[[Any], T]) -> dict[str, T]:
    try:
        content = _Unpickler(io.BytesIO(pickled), encoding="bytes").load()
        if not isinstance(content, dict):
            raise ValueError("it does not hold a dictionary")
        return {_text(key): convert(value) for key, value in content.items() if _text(key) in names}
    except Exception as error:  # damaged pickles raise nearly anything
        cause = "it ends too early" if isinstance(error, EOFError) else str(error) or type(error).__name__
        raise ValueError(cause) from error


def _array(value: object) -> NDArray[Any]:
    if isinstance(value, _PickledArray):
        return value.build()
    if not isinstance(value, list | tuple) or not all(isinstance(item, int | float | _PickledArray) for item in value):
        raise ValueError("an entry is neither an array nor a list of numbers")
    items = [item.build() if isinstance(item, _PickledArray) else item for item in value]
    if len({np.shape(item) for item in items}) > 1:
        raise ValueError("its rows differ in length")
    return np.array(items)


def _text(value: object) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else value if isinstance(value, str) else ""
