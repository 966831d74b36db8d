"""Putting modules and optimizers back as they were, after steps that must leave no trace.

A `state_dict` is not enough: it leaves out Python attributes, hooks and some buffers, and cannot load a tensor whose
shape has changed. Everything is restored in place, so DDP, torch.compile and CUDA graphs find what they refer to.
"""

import mmap
import operator
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from copy import deepcopy
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from ignite_bench.common.errors import ConfigError, first_line
from ignite_bench.machine.torch_state import RandomState

CONTAINERS = (dict, list, set, deque)
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class Snapshot:
    """Covers the random generators, and all that `held_by(*owners)` finds."""

    @torch.inference_mode(False)  # or its own tensors could not be written to outside that mode
    def __init__(self, device: torch.device, *owners: object, parts: Sequence[Any] = ()) -> None:
        """`parts` are restored through their `state_dict`."""
        self._states = [(part, part.state_dict()) for part in (*parts, RandomState(device))]
        held = held_by(*owners, [state for _, state in self._states[:-1]])
        self._generators = [(each, each.get_state()) for each in held if isinstance(each, torch.Generator)]
        self._arrays = [(each, each.copy()) for each in held if type(each) is np.ndarray and each.flags.writeable]
        self._extra_states = [(each, deepcopy(each.get_extra_state())) for each in held if _has_extra_state(each)]
        self._lazy_layers = list(filter(_is_lazy_layer, held))
        self._classes = [
            (each, type(each)) for each in held if isinstance(each, nn.Module) and not _is_lazy_layer(each)
        ]
        self._containers = [(each, _contents(each)) for each in held if isinstance(each, CONTAINERS)]
        self._tensors = [_SavedTensor(each) for each in held if isinstance(each, Tensor)]

        # Not on the device, which the model may only just fit, nor on the heap, whose peak would rise.
        sizes = [len(live) for live in self._live()]
        memory = torch.frombuffer(mmap.mmap(-1, sum(sizes) + 1), dtype=torch.uint8)
        self._copies = [copy.copy_(live) for copy, live in zip(memory[1:].split(sizes), self._live(), strict=True)]

    def _live(self) -> list[Tensor]:
        return [live for saved in self._tensors if (live := saved.live_bytes()) is not None]

    def restore(self) -> None:
        try:
            self._restore()
        except Exception as error:  # a trial would take it for a fault of its step, and go on with a changed model
            raise ConfigError(
                f"The model could not be put back as it was after a trial step: {first_line(error)}. "
                "Make its tensors writable, and let `set_extra_state` take what `get_extra_state` gives."
            ) from error

    @torch.no_grad()
    def _restore(self) -> None:
        for module, kind in self._classes:
            if type(module) is not kind:
                module.__class__ = kind
        for container, contents in self._containers:
            _refill(container, contents)
        for saved in self._tensors:
            saved.restore()
        for live, copy in zip(self._live(), self._copies, strict=True):
            if not (live.is_cpu and torch.equal(live, copy)):  # it may be mapped from a read-only file
                live.copy_(copy)
        for array, values in self._arrays:
            array[...] = values
        for module, extra_state in self._extra_states:
            module.set_extra_state(deepcopy(extra_state))
        for layer in self._lazy_layers:
            if hasattr(layer, "reset_running_stats"):
                layer.reset_running_stats()
        for generator, position in self._generators:
            generator.set_state(position)
        for part, state in self._states:
            part.load_state_dict(state)

    def close(self) -> None:
        """Gives the memory back now, as it would count to a run's peak."""
        vars(self).clear()


@contextmanager
def preserved(device: torch.device, *owners: object) -> Iterator[None]:
    """What happens to them within it is undone, except that lazy layers keep the weights that they get."""
    with closing(Snapshot(device, *owners)) as snapshot:
        try:
            yield
        finally:
            snapshot.restore()


def held_by(*owners: object) -> list[Any]:
    """Each once: the modules, optimizers, tensors, arrays, generators and containers that these lead to.

    Of other objects it enters only their helpers: those from the same package, and any that has a `state_dict`.
    """
    found: dict[int, Any] = {}
    pending, packages = list(owners), set[str]()
    while pending:
        if id(each := pending.pop()) in found:
            continue
        if isinstance(each, Tensor):
            if nn.parameter.is_lazy(each):
                continue
            pending += [each.grad] if each.is_leaf else []
        elif isinstance(each, nn.Module):
            # A TorchScript module has its tensors and layers outside its attributes.
            pending += chain(each.parameters(recurse=False), each.buffers(recurse=False), each.children())
            pending += [] if _is_lazy_layer(each) else [vars(each)]
            packages.add(_package_of(each))
        elif isinstance(each, torch.optim.Optimizer):
            pending.append(vars(each))
            packages.add(_package_of(each))
        elif isinstance(each, (*CONTAINERS, tuple)):
            pending += _contents(each)
        elif _is_helper(each, packages):
            pending.append(vars(each))
        elif not isinstance(each, torch.Generator | np.ndarray):
            continue
        found[id(each)] = each
    return list(found.values())


class _SavedTensor:
    """All but the values of an ordinary tensor, which lie in `live_bytes`."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._data = tensor, tensor.data
        self._requires_grad, self._gradient = tensor.requires_grad, tensor.grad if tensor.is_leaf else None
        self._hooks = {name: _contents(getattr(tensor, name) or {}) for name in TENSOR_HOOKS}
        self._bytes = _bytes_of(self._data) if is_ordinary(self._data) else None
        is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad  # it may be large, and quantised
        self._values = self._data.clone() if self.live_bytes() is None and not is_frozen else None

    def live_bytes(self) -> Tensor | None:
        """A shard is looked up anew, as FSDP may move it in its first step."""
        shard = local_part(self._tensor)
        return _bytes_of(shard.data) if shard is not self._tensor and is_ordinary(shard) else self._bytes

    def restore(self) -> None:
        tensor = self._tensor
        if self._values is not None:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(self._values)
        elif self._bytes is not None and _place(tensor) != _place(self._data):
            tensor.data = self._data.data
        if tensor.is_leaf:
            tensor.grad = self._gradient
            if tensor.requires_grad != self._requires_grad:
                tensor.requires_grad_(self._requires_grad)
        for name, hooks in self._hooks.items():
            if (present := getattr(tensor, name)) is not None:
                _refill(present, hooks)


def local_part(tensor: Tensor) -> Tensor:
    """Of a DTensor, this rank's shard."""
    return getattr(tensor, "_local_tensor", tensor)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is a strided view of its own storage: not sparse, nested, quantised, or a wrapper of others."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (
        tensor.is_nested or tensor.is_quantized or tensor.is_meta or is_wrapper
    )


def _bytes_of(tensor: Tensor) -> Tensor:
    """From its first element to its last. Unlike the tensor, they can be written even where elements overlap."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start, length = (
        int(tensor.storage_offset()) * tensor.itemsize,
        (last + 1) * tensor.itemsize if tensor.numel() else 0,
    )
    storage = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return storage[start : start + length]


def _is_helper(value: object, packages: set[str]) -> bool:
    is_their_own = _package_of(value) in packages and _package_of(value) != "torch"
    return (is_their_own or hasattr(type(value), "state_dict")) and hasattr(value, "__dict__")


def _has_extra_state(value: object) -> bool:
    return isinstance(value, nn.Module) and type(value).set_extra_state is not nn.Module.set_extra_state


def _package_of(value: object) -> str:
    return str(type(value).__module__).partition(".")[0]


def _place(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _is_lazy_layer(value: object) -> bool:
    return isinstance(value, LazyModuleMixin) and hasattr(value, "_initialize_hook")


def _contents(container: Any) -> list[Any]:
    """Of a dict, its keys and values in turn."""
    return list(chain.from_iterable(container.items()) if isinstance(container, dict) else container)


def _refill(container: Any, contents: list[Any]) -> None:
    now = _contents(container)
    if len(now) == len(contents) and all(map(operator.is_, now, contents)):
        return  # torch.compile would take a dict that was written to for another
    container.clear()
    if isinstance(container, dict):
        container.update(dict(zip(contents[::2], contents[1::2], strict=True)))
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
