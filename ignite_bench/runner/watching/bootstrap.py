"""Every Python that a watched command starts imports a copy of this file as `sitecustomize`.

It does nothing until torch is imported, and then starts the probe. That Python need not have ignite_bench, or may have
another version of it, so our modules are loaded from our own folder and left out of `sys.modules`.
"""

import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys
import types
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
OLDEST_PYTHON = (3, 10)


class AfterImport:
    """A finder that finds nothing itself, and hands certain modules to the probe once they have run."""

    def __init__(self) -> None:
        self._probe: Any = None
        self._awaited, self._searching = {"torch"}, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in self._awaited or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            run = spec.loader.exec_module

            def run_and_watch(module: types.ModuleType) -> None:
                run(module)
                self._imported(module)

            vars(spec.loader)["exec_module"] = run_and_watch
        return spec

    def _imported(self, module: types.ModuleType) -> None:
        try:
            if module.__name__ == "torch":
                self._probe = start_probe()
                self._awaited = set(self._probe.savers)
            self._probe.watch_saving(module)
        except Exception as error:
            cause = f"Python {sys.version.split()[0]} with torch {getattr(module, '__version__', '')}: {error!r}"
            with (FOLDER / f"{os.getpid()}.log").open("a") as log:
                log.write(json.dumps({"error": cause}) + "\n")


def start_probe() -> Any:
    if sys.version_info < OLDEST_PYTHON:
        raise RuntimeError("watch needs Python 3.10 or later")
    orders = json.loads((FOLDER / "orders.json").read_text())
    theirs = _take_out_modules()
    try:
        # Their __init__ would import libraries that this Python may lack.
        for name in ("ignite_bench", "ignite_bench.handlers"):
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = [str(Path(orders["package"], *name.split(".")[1:]))]
        hooks = importlib.import_module("ignite_bench.runner.watching.hooks")
        return hooks.Hooks(FOLDER, hooks.Orders(**orders))
    finally:
        _take_out_modules()
        sys.modules.update(theirs)


def _take_out_modules() -> "dict[str, types.ModuleType]":
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "ignite_bench"}


def run_the_users_own() -> None:
    sys.path[:] = [entry for entry in sys.path if Path(entry) != FOLDER]
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = this


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, AfterImport())
    run_the_users_own()
