"""The model's share of the speed-ups, for a loop that is the user's own."""

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit._trace import is_tracing
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map_only

from ignite_bench.common.errors import ConfigError, first_line
from ignite_bench.kernels.lowering import LoweredOnCpuConv2d, lower_convolutions, restore_convolutions
from ignite_bench.machine.torch_state import leaving_no_trace

NEEDS_PLAIN_LAYOUT = "view size is not compatible"


def optimize_model(model: nn.Module, undo: bool) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"optimize takes a torch.nn.Module, not a {type(model).__name__}. Give it the model.")
    if isinstance(model, nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        raise ConfigError("This model is wrapped by DDP or torch.compile, which know its layout. Call optimize first.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ConfigError("This model has lazy layers. Call it on one batch, and then call optimize.")
    _restore(model)
    if not undo and _convolutions(model):
        _lay_out(model, torch.channels_last)
        lower_convolutions(model, LoweredOnCpuConv2d)
        model.register_forward_pre_hook(_try_first_call, with_kwargs=True)
        model.register_forward_hook(_with_plain_layout)


def _restore(model: nn.Module) -> None:
    if _remove_hook(model, _with_plain_layout):
        _remove_hook(model, _try_first_call)
        _lay_out(model, torch.contiguous_format)
        restore_convolutions(model)


def _convolutions(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.ConvTranspose2d)]


def _lay_out(model: nn.Module, memory_format: torch.memory_format) -> None:
    """Not `model.to`, which fails on a tensor of five dimensions, and would change those that are no weights."""
    _guard_fused_optimizers()
    for convolution in _convolutions(model):
        for weight in convolution.parameters(recurse=False):
            if weight.dim() == 4:
                weight.data = weight.data.to(memory_format=memory_format)
                if weight.grad is not None:
                    weight.grad = weight.grad.to(memory_format=memory_format)


def _try_first_call(model: nn.Module, args: Any, kwargs: Any) -> None:
    """A model that takes a `view` of a feature map cannot have channels innermost, and only a call shows that."""
    if torch.compiler.is_compiling() or is_tracing():
        return
    _remove_hook(model, _try_first_call)
    _guard_fused_optimizers()  # the model may have been unpickled in this process
    try:
        with torch.no_grad(), leaving_no_trace(model, next(model.parameters()).device):
            args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))  # it may work in place
            model.forward(*args, **kwargs)
    except RuntimeError as error:  # the real call will show any other
        if NEEDS_PLAIN_LAYOUT in str(error):
            _restore(model)
            warnings.warn(f"optimize is undone for this model: {first_line(error)}.", stacklevel=2)
    torch.clear_autocast_cache()  # or the real call would get cast weights that have no gradient


def _with_plain_layout(model: nn.Module, args: Any, output: Any) -> Any:
    """So that the user's loss may take a `view` of it."""
    if isinstance(output, Tensor):
        return output.contiguous() if output.dim() == 4 else output
    return tree_map_only(Tensor, lambda tensor: tensor.contiguous() if tensor.dim() == 4 else tensor, output)


def _remove_hook(model: nn.Module, hook: object) -> bool:
    """Whether it was there. A handle would not follow the model through copying and pickling."""
    found = [
        (hooks, key)
        for hooks in (model._forward_pre_hooks, model._forward_hooks)
        for key in hooks
        if hooks[key] is hook
    ]
    for hooks, key in found:
        del hooks[key]
    return bool(found)


@cache
def _guard_fused_optimizers() -> None:
    register_optimizer_step_pre_hook(_match_layouts)


def _match_layouts(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Fused kernels pair elements by address. State from before `optimize`, or from a checkpoint, lies otherwise."""
    for group in optimizer.param_groups:
        for weight in group["params"] if group.get("fused") else ():
            if weight.dim() == 4 and weight.grad is not None:
                weight.grad = _laid_out_like(weight, weight.grad)
                state = optimizer.state.get(weight, {})
                state.update({name: _laid_out_like(weight, value) for name, value in state.items()})


def _laid_out_like(weight: Tensor, value: Any) -> Any:
    if not (isinstance(value, Tensor) and value.shape == weight.shape) or value.stride() == weight.stride():
        return value
    return torch.empty_like(weight, dtype=value.dtype).copy_(value)
