"""The passes that need only the model, for a loop that is the user's own.

Its loss and optimizer are unknown when `optimize` is called. So the passes are tried at the model's first call, and
again at the first step of each optimizer that holds its weights.
"""

import inspect
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.jit._trace import is_tracing
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves, tree_map_only

from ignite_bench.common.errors import ConfigError
from ignite_bench.machine.snapshots import TENSOR_HOOKS, Snapshot
from ignite_bench.machine.torch_state import uncompiled
from ignite_bench.training.fused import match_layouts
from ignite_bench.training.passes.base import ModelPass, Pass
from ignite_bench.training.passes.convolutions import convolutions
from ignite_bench.training.passes.table import PASSES
from ignite_bench.training.passes.trial import (
    Failure,
    Outcome,
    attempt,
    changes,
    disturb,
    passes_not_taken,
    samples_of,
    without_dropout,
)
from ignite_bench.workloads.nested import cloned

# With the passes that each has. A copy joins at its first call.
_models: weakref.WeakKeyDictionary[nn.Module, list[ModelPass]] = weakref.WeakKeyDictionary()
_tried_optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def optimize_model(model: nn.Module, undo: bool) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"optimize takes a torch.nn.Module, not a {type(model).__name__}. Give it the model.")
    if isinstance(model, nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        raise ConfigError("This model is wrapped by DDP or torch.compile, which know its layout. Call optimize first.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ConfigError("This model has lazy layers. Call it on one batch, and then call optimize.")
    if not undo and convolutions(model):
        _set_passes(model, _model_passes())
        _remove_hook(model, _try_first_call)
        model.register_forward_pre_hook(_try_first_call, with_kwargs=True)
    elif _with_plain_layout in model._forward_hooks.values():
        _set_passes(model, [])


def _model_passes() -> list[ModelPass]:
    return [each for each in PASSES if isinstance(each, ModelPass)]


def _set_passes(model: nn.Module, passes: Sequence[Pass]) -> None:
    _watch_optimizers()
    _tried_optimizers.clear()
    _models[model] = _rewrite(model, passes)
    _remove_hook(model, _with_plain_layout)
    if passes:
        model.register_forward_hook(_with_plain_layout)
    else:
        _remove_hook(model, _try_first_call)


def _rewrite(model: nn.Module, passes: Sequence[Pass]) -> list[ModelPass]:
    """Afterwards the model has these and no others."""
    for each in reversed(_model_passes()):
        if each not in passes:
            each.undo(model)
    kept = [each for each in _model_passes() if each in passes]
    for each in kept:
        each.rewrite(model, leaves_our_hands=True)
    return kept


def _try(model: nn.Module, steps: Sequence[Callable[[], Outcome]], *owners: object) -> None:
    """Drops the passes that fail the first of `steps` that the plain model can take. The real step shows any other."""
    device, passes = next(model.parameters()).device, _models.setdefault(model, _model_passes())
    half_type = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    causes = {}

    def trial(step: Callable[[], Outcome], chosen: Sequence[Pass], is_disturbed: bool) -> Outcome:
        try:
            _rewrite(model, chosen)
            _remove_observers(model, *owners)
            without_dropout(model)
            if is_disturbed:
                disturb(model, device, half_type or (torch.half if device.type == "cuda" else torch.float))  # for TF32
            return step()
        finally:
            start.restore()
            torch.clear_autocast_cache()  # or the next call would get these weights

    # Within activation checkpointing, the trial's tensors must not be taken for the real call's.
    is_checkpointed = torch._C._autograd._top_saved_tensors_default_hooks(False)
    own_saving = saved_tensors_hooks(Tensor.detach, Tensor.detach) if is_checkpointed else nullcontext()
    start = Snapshot(device, model, *owners, _written_by_forward_hooks(model))
    with closing(start), torch.inference_mode(False), uncompiled(), own_saving:
        for step in steps:
            if not isinstance(plain := attempt(partial(trial, step, (), False)), Failure):
                causes = passes_not_taken(passes, partial(trial, step), plain)
                break
    if causes:
        _set_passes(model, [each for each in passes if each not in causes])
        cause, names = next(iter(causes.values())), " and ".join(each.name for each in causes)
        warnings.warn(f"optimize is undone for this model, as to {names}: {cause}.", stacklevel=3)


def _remove_observers(model: nn.Module, *optimizers: Any) -> None:
    """The user's hooks on gradients and steps may count or sum what they see. The snapshot brings them back."""
    found = [getattr(weight, name) or {} for weight in model.parameters() for name in TENSOR_HOOKS]
    found += [hooks for module in model.modules() for hooks in (module._backward_hooks, module._backward_pre_hooks)]
    found += [
        hooks for each in optimizers for hooks in (each._optimizer_step_pre_hooks, each._optimizer_step_post_hooks)
    ]
    for hooks in found:
        hooks.clear()


def _written_by_forward_hooks(model: nn.Module) -> list[object]:
    """Such as a list of features. These hooks may be a part of the model, so a trial must run them."""
    found: list[object] = []
    for module in model.modules():
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            if isinstance(hook, partial):
                found += [hook.args, hook.keywords]
                hook = hook.func
            found.append(getattr(getattr(hook, "__self__", hook), "__dict__", None))
            if inspect.isfunction(hook) and hook.__module__ != __name__:
                variables = inspect.getclosurevars(hook)
                found += [*variables.nonlocals.values(), *variables.globals.values()]
    return found


def _try_first_call(model: nn.Module, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or is_tracing() or torch._C._are_functorch_transforms_active():
        return
    _remove_hook(model, _try_first_call)
    _watch_optimizers()  # the model may have been unpickled in this process

    def call(has_backward: bool) -> Outcome:
        own_args, own_kwargs = cloned((args, kwargs))
        with torch.set_grad_enabled(has_backward):
            outputs = [each for each in tree_leaves(model.forward(*own_args, **own_kwargs)) if isinstance(each, Tensor)]
        found = {f"output {number}": output for number, output in enumerate(outputs, 1)}
        if has_backward:
            weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
            outputs = [output for output in outputs if output.requires_grad]
            # Not `backward`, which would run the hooks of DDP and of an optimizer.
            gradients = torch.autograd.grad(outputs, [*weights.values()], outputs, allow_unused=True)
            found |= {
                f"the gradient of {name}": each
                for name, each in zip(weights, gradients, strict=True)
                if each is not None
            }
        return changes({}, samples_of(found))

    _try(model, [partial(call, True), partial(call, False)])


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    # PyTorch's own take any layout, except for LBFGS.
    is_known = type(optimizer).__module__.startswith("torch.optim") and not isinstance(optimizer, torch.optim.LBFGS)
    if any(group.get("fused") for group in optimizer.param_groups):
        match_layouts(optimizer)
    if is_known or torch.compiler.is_compiling() or optimizer in _tried_optimizers:
        return
    held = {weight for group in optimizer.param_groups for weight in group["params"]}
    has_closure = any(map(callable, (*args[1:], *kwargs.values())))
    for model, passes in list(_models.items()):
        if passes and not held.isdisjoint(model.parameters()):
            _try(model, [partial(_optimizer_step, model, optimizer, has_closure)], optimizer)
            match_layouts(optimizer)
    _tried_optimizers.add(optimizer)


def _optimizer_step(model: nn.Module, optimizer: torch.optim.Optimizer, has_closure: bool) -> Outcome:
    weights = dict(model.named_parameters())

    def closure() -> Tensor:
        """Not the user's, which may count or log its calls."""
        for weight in filter(lambda each: each.requires_grad, weights.values()):
            weight.grad = weight.detach().clone()
        return torch.ones(())

    _tried_optimizers.add(optimizer)
    match_layouts(optimizer)
    before = samples_of(weights)
    # Not `optimizer.step`, which would call the user's hooks.
    type(optimizer).step.__wrapped__(optimizer, *([closure] if has_closure else []))  # type: ignore[attr-defined]
    return changes(before, samples_of(weights))


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _with_plain_layout(model: nn.Module, args: Any, output: Any) -> Any:
    """So that the user's loss may take a `view` of it."""
    if isinstance(output, Tensor):
        return output.contiguous() if output.dim() == 4 else output
    return tree_map_only(Tensor, lambda tensor: tensor.contiguous() if tensor.dim() == 4 else tensor, output)


def _remove_hook(model: nn.Module, hook: object) -> None:
    """A handle would not follow the model through copying and pickling."""
    for hooks in (model._forward_pre_hooks, model._forward_hooks):
        for key in [key for key in hooks if hooks[key] is hook]:
            del hooks[key]
