from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

state = None
_amp_state = SimpleNamespace()


def initialize(
    models, optimizers=None, *, opt_level="O1", keep_batchnorm_fp32=None, loss_scale=None, num_losses=1, verbosity=1
):
    global state
    assert opt_level in ("O0", "O1", "O2", "O3")
    assert not isinstance(models, nn.parallel.DistributedDataParallel), "wrap the model afterwards"
    assert all(parameter.dtype == torch.float32 for parameter in models.parameters()), "give an fp32 model"
    assert not any(hasattr(each, "_amp_stash") for each in optimizers), "an optimizer is initialised once"
    assert opt_level != "O1" or keep_batchnorm_fp32 is None
    assert verbosity == 0, "Apex would print into the summary"

    scale = loss_scale or ("dynamic" if opt_level in ("O1", "O2") else 1.0)
    state = SimpleNamespace(level=opt_level, is_dynamic=scale == "dynamic")
    state.scales = [2.0**16 if state.is_dynamic else float(scale)] * num_losses
    vars(_amp_state).clear()  # only O1 has a handle
    forward = models.forward
    if opt_level == "O1":
        models.forward = _with_cached_casts(torch.autocast("cpu", torch.float16, cache_enabled=False)(forward))
    elif opt_level != "O0":
        keeps = opt_level == "O2" if keep_batchnorm_fp32 is None else keep_batchnorm_fp32
        for module in models.modules():
            if not (keeps and isinstance(module, nn.BatchNorm2d)):
                module._apply(lambda tensor: tensor.half() if tensor.is_floating_point() else tensor, recurse=False)
        models.forward = lambda *inputs: _cast(forward(*_cast(inputs, torch.float16)), torch.float32)
    for optimizer in optimizers:
        optimizer._amp_stash = SimpleNamespace(masters=None, verdict=None)
        optimizer.load_state_dict(optimizer.state_dict())
        _patch(optimizer)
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
        verdict, optimizer._amp_stash.verdict = optimizer._amp_stash.verdict, None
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
    if optimizer._amp_stash.masters is None:
        optimizer._amp_stash.masters = []
        for group in optimizer.param_groups if state.level == "O2" else ():
            for index, half in enumerate(group["params"]):
                if half.dtype == torch.float16:
                    master = group["params"][index] = half.detach().float()
                    optimizer.state[master] = optimizer.state.pop(half, {})
                    optimizer._amp_stash.masters.append((half, master))
        optimizer.load_state_dict(optimizer.state_dict())
    return optimizer._amp_stash.masters


def master_params(optimizer):
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


@contextmanager
def scale_loss(loss, optimizers, loss_id=0):
    assert all(hasattr(each, "_amp_stash") for each in optimizers), "initialize must come first"
    masters, scale = [pair for each in optimizers for pair in _masters(each)], state.scales[loss_id]
    yield loss.float() * scale
    if state.level == "O1":
        _amp_state.handle._clear_cache()
    for half, master in masters:
        master.grad = half.grad.float()
    gradients = [parameter.grad.div_(scale) for each in optimizers for parameter in master_params(each)]
    overflows = state.is_dynamic and not all(gradient.isfinite().all() for gradient in gradients)
    if overflows:
        state.scales[loss_id] /= 2
    for optimizer in optimizers:
        optimizer._amp_stash.verdict = "skip" if overflows else "apply"


def state_dict():
    return {f"loss_scaler{n}": {"loss_scale": scale, "unskipped": 0} for n, scale in enumerate(state.scales)}


def load_state_dict(state_dict):
    state.scales = [scaler["loss_scale"] for scaler in state_dict.values()]
