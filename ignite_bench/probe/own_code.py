"""Making a checked-out revision import its own code, and reporting any that it still takes from elsewhere.

An editable install, PYTHONPATH and a link all lead to the user's working tree. Each such import is taken from the same
place in the checkout instead. A Python environment within that tree is no part of any revision.
"""

from __future__ import annotations

import filecmp
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

LEAST_SHARE_OF_MODULES = 0.5  # that another copy of a package has in common with it
# Beyond so many files or bytes it is data, and comparing that would lengthen the steps.
MOST_OPENED, LARGEST_COMPARED = 100, 2**20


class OwnCode:
    def __init__(self, tree: str, checkout: str, modules: Mapping[str, str], report: Callable[[str], object]) -> None:
        """`modules` has the paths of those that the checkout would install. `report` gets a file that is not its."""
        self._tree, self._checkout, self._modules, self._report = tree, checkout, modules, report
        self._prefixes = [
            each for each in map(os.path.realpath, (sys.prefix, sys.base_prefix)) if not _lies_in(tree, each)
        ]
        sys.path[:] = [self._counterpart(entry) or entry if entry else entry for entry in sys.path]
        self._opened: set[Path] = set()  # by their whole paths, in the working tree
        self._folder_counterpart = functools.lru_cache(maxsize=None)(self._counterpart)
        sys.addaudithook(self._audit)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        later = (each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        if not spec or _is_loading_the_probe():
            return spec
        if spec.has_location and spec.origin:
            return self._own_module(name, spec, spec.origin)
        folders = list(spec.submodule_search_locations or ())
        if any(map(self._counterpart, folders)):  # a namespace package
            spec.submodule_search_locations = [self._counterpart(each) or each for each in folders]
        return spec

    def _own_module(self, name: str, spec: ModuleSpec, file: str) -> ModuleSpec:
        is_package = spec.submodule_search_locations is not None
        if own := self._counterpart(file):
            place = Path(own).parent if is_package else Path(own)
            # An install may give a folder another name.
            found = PathFinder.find_spec(place.name.partition(".")[0], [str(place.parent)])
            if not found:
                raise ModuleNotFoundError(f"No module named {name!r} in this revision", name=name)
            found.name = name
            if found.loader:
                vars(found.loader)["name"] = name
            else:
                found.submodule_search_locations = [str(place)]
            return found
        is_elsewhere = name in self._modules and not _lies_in(os.path.realpath(file), self._checkout)
        if is_elsewhere and self._is_a_copy(Path(file), Path(self._modules[name]), is_package):
            self._report(file)
        return spec

    def _is_a_copy(self, found: Path, own: Path, is_package: bool) -> bool:
        """Or else it is another library of the same name. pip notes the folder from which it has installed one."""
        if is_package:
            names = [path.name for path in own.glob("*.py") if path.name != "__init__.py"]
            shared = sum((found.parent / name).exists() for name in names)
            return own.is_dir() and shared >= LEAST_SHARE_OF_MODULES * len(names)
        origins = found.parent.glob("*.dist-info/direct_url.json")
        ours = (origin.with_name("RECORD") for origin in origins if Path(self._tree).as_uri() in origin.read_text())
        return any(f"\n{found.name}," in f"\n{record.read_text()}" for record in ours)

    def _counterpart(self, path: str) -> str | None:
        """In the checkout, if the path is in the working tree and the two are not the same file."""
        real = os.path.realpath(path)
        if not _lies_in(real, self._tree) or any(_lies_in(real, each) for each in (self._checkout, *self._prefixes)):
            return None
        own = self._checkout + real[len(self._tree) :]  # no removeprefix in Python 3.8
        return None if os.path.realpath(own) == real else own

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """A file may also be run or read by its path, with no import."""
        if event == "exec" and not _is_loading_the_probe():
            file = getattr(arguments[0], "co_filename", "")
            if self._counterpart(file) and Path(file).is_file():
                self._report(file)
        elif event == "open" and isinstance(arguments[0], (str, os.PathLike)) and len(self._opened) < MOST_OPENED:
            path = Path(os.fsdecode(arguments[0]))
            if path.is_absolute() and path not in self._opened and self._folder_counterpart(str(path.parent)):
                self._opened.add(path)  # what it writes is its own from then on, and comparing opens it again
                if arguments[2] & os.O_ACCMODE == os.O_RDONLY and not _is_loading_the_probe() and self._differs(path):
                    self._report(str(path))

    def _differs(self, file: Path) -> bool:
        """From the revision's own."""
        own = self._counterpart(str(file))
        if not (own and Path(own).is_file() and file.is_file()):
            return False
        size = file.stat().st_size
        return size != Path(own).stat().st_size or (size <= LARGEST_COMPARED and not filecmp.cmp(file, own))


def _lies_in(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def _is_loading_the_probe() -> bool:
    """Our own package may lie in the working tree. bootstrap.py loads it under a parent that has no spec."""
    return "ignite_bench" in sys.modules and sys.modules["ignite_bench"].__spec__ is None
