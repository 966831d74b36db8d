"""The places in torch at which a script that knows nothing of us shows its steps, batches, evaluations and saves.

What runs in every step meets cold caches, where each call costs microseconds. So it makes few.
"""

import atexit
import functools
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ignite_bench.runner.watching.messages import Orders
from ignite_bench.runner.watching.probe import Probe

__all__ = ["Hooks", "Orders"]

SAVERS = {
    "torch": ("save",),
    "safetensors.torch": ("save_file",),
    "torch.distributed.checkpoint.state_dict_saver": ("save", "async_save"),
}
_STEP_WRAPPER = torch.optim.Optimizer.profile_hook_step(print).__code__  # it calls the hooks
_is_within_compile = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: True)


class Hooks:
    """They only watch: the script computes what it would without them."""

    savers = SAVERS

    def __init__(self, folder: Path, orders: Orders) -> None:
        self._new_probe = functools.partial(Probe, folder, orders)
        self._undo = ExitStack()
        self._start()
        os.register_at_fork(after_in_child=self._start)
        atexit.register(self.close)
        self._wrap(_BaseDataLoaderIter, "__init__", self._new_iterator)
        self._wrap(_BaseDataLoaderIter, "__next__", self._next_batch)
        self._wrap(DataLoader, "__iter__", self._start_pass)
        self._wrap(torch.autograd, "backward", self._backward)
        self._undo.enter_context(register_optimizer_step_post_hook(_never_compiled(self._after_update)))
        train, make_autocast = torch.nn.Module.train, torch.autocast.__init__

        @functools.wraps(train)
        def set_mode(module: torch.nn.Module, mode: bool = True) -> torch.nn.Module:
            if not is_dynamo_compiling() and (not mode or self.probe.is_evaluating):
                self.probe.note_mode(mode)
            return train(module, mode)

        @functools.wraps(make_autocast)
        def note_autocast(autocast: Any, *args: Any, **kwargs: Any) -> None:
            make_autocast(autocast, *args, **kwargs)
            if not is_dynamo_compiling() and autocast._enabled:
                self.probe.products.autocast_type = autocast.fast_dtype

        self._replace(torch.nn.Module, "train", set_mode)
        self._replace(torch.autocast, "__init__", note_autocast)

    def watch_saving(self, module: ModuleType) -> None:
        for name in SAVERS[module.__name__]:
            if original := getattr(module, name, None):
                self._wrap(module, name, self._save)
                if original.__module__ != module.__name__:  # or pickle could not find it by its name
                    self._replace(sys.modules[original.__module__], name, getattr(module, name))

    def close(self) -> None:
        atexit.unregister(self.close)
        self._undo.close()
        self.probe.close()

    def _start(self) -> None:
        self.probe, self._is_in_backward = self._new_probe(), False

    def _replace(self, owner: object, name: str, value: object) -> None:
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def _wrap(self, owner: object, name: str, watcher: Callable[..., Any]) -> None:
        """`watcher` gets the original, and then its arguments."""
        original = getattr(owner, name)
        self._replace(owner, name, functools.wraps(original)(_never_compiled(watcher, original)))

    def _new_iterator(self, original: Callable[..., None], iterator: Any, *args: Any, **kwargs: Any) -> None:
        original(iterator, *args, **kwargs)
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        if "torch.utils.data._utils.fetch" not in callers:  # else it is within the dataset of another loader
            try:
                self.probe.note_iterator(iterator, *args, *kwargs.values())
            except Exception:
                self._report_fault()

    def _start_pass(self, original: Callable[..., Any], loader: Any) -> Any:
        with self.probe.starting():
            return original(loader)

    def _next_batch(self, original: Callable[..., Any], iterator: Any) -> Any:
        asked = self.probe.mark()
        batch = original(iterator)
        try:
            self.probe.note_batch(iterator, batch, asked)
        except Exception:
            self._report_fault()
        return batch

    def _backward(self, original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_in_backward:  # as in reentrant checkpointing
            return original(tensors, *args, **kwargs)
        try:
            if not self.probe.is_warm:
                self.probe.products.note(tensors)
        except Exception:
            self._report_fault()
        self._is_in_backward = True
        try:
            original(tensors, *args, **kwargs)
        finally:
            self._is_in_backward = False
        return self.probe.note_backward()

    def _save(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.probe.saving():
            return original(*args, **kwargs)

    def _after_update(self, optimizer: torch.optim.Optimizer, arguments: object, keywords: object) -> None:
        """One optimizer may call another, or its own base class. Only the outermost call counts."""
        frame: FrameType | None = sys._getframe(2)
        calls = 0
        while frame:
            calls += frame.f_code is _STEP_WRAPPER
            frame = frame.f_back
        if calls <= 1:
            try:
                self.probe.note_update(optimizer)
            except Exception:
                self._report_fault()

    def _report_fault(self) -> None:
        """One of ours must not pass for one of the script's."""
        self.probe.send({"error": " ".join(traceback.format_exc().splitlines()[-3:])})


def _never_compiled(function: Callable[..., Any], *first: object) -> Callable[..., Any]:
    """torch.compiler.disable would import the compiler at once, and cost more than the function."""
    disabled = _disable_dynamo(lambda *args, **kwargs: function(*args, **kwargs))

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or _is_within_compile():
            return disabled(*first, *args, **kwargs)
        return function(*first, *args, **kwargs)

    return wrapper
