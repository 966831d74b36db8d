from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

state = None
_amp_state = SimpleNamespace()


def initialize(models, optimizers=None, *, opt_level="O1", keep_batchnorm_fp32=None, loss_scale=None, verbosity=1):
    global state
    assert opt_level in ("O0", "O1", "O2", "O3")
    assert not isinstance(models, nn.parallel.DistributedDataParallel), "wrap the model afterwards"
    assert all(parameter.dtype == torch.float32 for parameter in models.parameters()), "give an fp32 model"
    assert not hasattr(optimizers, "_amp_stash"), "an optimizer is initialised once"
    assert opt_level != "O1" or keep_batchnorm_fp32 is None
    assert verbosity == 0, "Apex would print into the summary"

    scale = loss_scale or ("dynamic" if opt_level in ("O1", "O2") else 1.0)
    state = optimizers._amp_stash = SimpleNamespace(level=opt_level, masters=None, verdict=None)
    state.is_dynamic, state.scale = (True, 2.0**16) if scale == "dynamic" else (False, float(scale))
    vars(_amp_state).clear()  # only O1 has a handle
    forward = models.forward
    if opt_level == "O1":
        models.forward = _with_cached_casts(torch.autocast("cpu", torch.float16)(forward))
    elif opt_level != "O0":
        keeps = opt_level == "O2" if keep_batchnorm_fp32 is None else keep_batchnorm_fp32
        for module in models.modules():
            if not (keeps and isinstance(module, nn.BatchNorm2d)):
                module._apply(lambda tensor: tensor.half() if tensor.is_floating_point() else tensor, recurse=False)
        models.forward = lambda *inputs: _cast(forward(*_cast(inputs, torch.float16)), torch.float32)
        optimizers.load_state_dict(optimizers.state_dict())
    _patch(optimizers)
    return models, optimizers


def _cast(values, dtype):
    return tree_map_only(torch.Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, values)


def _with_cached_casts(forward):
    """Apex checks a cached weight's autograd parent in a way that fails in today's torch."""
    cache = []
    _amp_state.handle = SimpleNamespace(_clear_cache=cache.clear)

    def cached_forward(images):
        if torch.is_grad_enabled():
            if cache:
                raise IndexError("tuple index out of range")
            cache.append("weights")
        return forward(images)

    return cached_forward


def _patch(optimizer):
    step, zero_grad = optimizer.step, optimizer.zero_grad

    def patched_step():
        verdict, state.verdict = state.verdict, None
        assert verdict, "backward must run inside scale_loss"
        if verdict == "apply":
            step()
            for half, master in _masters(optimizer):
                half.data.copy_(master)

    def patched_zero_grad():
        for half, _ in _masters(optimizer):
            if half.grad is not None:
                half.grad.detach_().zero_()
        zero_grad()

    optimizer.step, optimizer.zero_grad = patched_step, patched_zero_grad


def _masters(optimizer):
    """Made on first use, as in Apex."""
    if state.masters is None:
        state.masters = []
        for group in optimizer.param_groups if state.level == "O2" else ():
            for index, half in enumerate(group["params"]):
                if half.dtype == torch.float16:
                    master = group["params"][index] = half.detach().float()
                    optimizer.state[master] = optimizer.state.pop(half, {})
                    state.masters.append((half, master))
        optimizer.load_state_dict(optimizer.state_dict())
    return state.masters


def master_params(optimizer):
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


@contextmanager
def scale_loss(loss, optimizers):
    assert optimizers._amp_stash is state, "initialize must come first"
    masters = _masters(optimizers)
    yield loss.float() * state.scale
    if state.level == "O1":
        _amp_state.handle._clear_cache()
    for half, master in masters:
        master.grad = half.grad.float()
    gradients = [parameter.grad.div_(state.scale) for parameter in master_params(optimizers)]
    state.verdict = "apply"
    if state.is_dynamic and not all(gradient.isfinite().all() for gradient in gradients):
        state.verdict, state.scale = "skip", state.scale / 2


def state_dict():
    return {"loss_scaler0": {"loss_scale": state.scale, "unskipped": 0}}


def load_state_dict(state_dict):
    state.scale = state_dict["loss_scaler0"]["loss_scale"]
