"""The optimizers, with the repairs that PyTorch's fused SGD needs."""

import copy
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ignite_bench.common.errors import ConfigError
from ignite_bench.machine.apex_install import import_from_apex
from ignite_bench.options.config import Settings
from ignite_bench.workloads.workload import Workload

Groups = list[dict[str, Any]]

SGD_SETTINGS = ("lr", "momentum", "weight_decay", "dampening", "nesterov", "maximize")


def build_optimizer(
    workload: Workload, model: nn.Module, weights: Sequence[Tensor], settings: Settings
) -> torch.optim.Optimizer:
    """`weights` stand for the model's trained parameters. Call it once they have their final device and layout."""
    if settings.inference:
        return torch.optim.SGD([{"params": []}])
    groups = _param_groups(workload, model, weights)
    if workload.optimizer:
        optimizer = workload.optimizer(groups if workload.param_groups else list(weights))
        _check_own(optimizer, set(weights), settings)
    else:
        optimizer = OPTIMIZERS[settings.optimizer](groups, settings, settings.fused_optimizer)
    for group in optimizer.param_groups:
        for name in ("lr", "weight_decay"):
            if (scale := group.pop(f"{name}_scale", None)) is not None:
                group[name] = group[name] * scale
        group["initial_lr"] = copy.copy(group.get("lr"))  # for a schedule, also after resuming
    return optimizer


def _param_groups(workload: Workload, model: nn.Module, weights: Sequence[Tensor]) -> Groups:
    """The first has the parameters that the workload puts in none. Each keeps the model's order."""
    trained = dict(zip((each for each in model.parameters() if each.requires_grad), weights, strict=True))
    given = list(workload.param_groups(model)) if workload.param_groups else []
    if not all(isinstance(group, Mapping) for group in given):
        raise ConfigError('The workload\'s param_groups are no dicts. Give such as {"params": [...], "lr_scale": 0.1}.')
    rest: dict[str, Any] = {}
    groups, placed, known = [rest], set[Tensor](), set(model.parameters())
    for group in given:
        if "params" not in group:
            rest.update(group)
            continue
        members = {group["params"]} if isinstance(group["params"], Tensor) else set(group["params"])
        if members & placed or members - known:
            raise ConfigError("The workload's param_groups must hold parameters of their argument, each at most once.")
        placed |= members
        groups.append({**group, "params": [weight for each, weight in trained.items() if each in members]})
    rest["params"] = [weight for each, weight in trained.items() if each not in placed]
    return [group for group in groups if group["params"]]


def _check_own(optimizer: object, weights: set[Tensor], settings: Settings) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigError(f"The workload's optimizer gave a {type(optimizer).__name__}. Return a torch Optimizer.")
    for group in optimizer.param_groups:
        if group.get("lr") is None and (settings.lr_schedule != "constant" or settings.lr_warmup_epochs):
            raise ConfigError("The workload's optimizer has no lr to schedule. Leave out the --lr_ options.")
        if any(weight.requires_grad and weight not in weights for weight in group["params"]):
            raise ConfigError(
                "The workload's optimizer holds tensors that are not trained. Build it from its argument."
            )


def match_layouts(optimizer: torch.optim.Optimizer) -> None:
    """Fused kernels pair elements by address. State from a checkpoint, or from before a pass, may lie otherwise."""
    for weight in (weight for weight in _weights_of(optimizer) if weight.dim() == 4):
        weight.grad = _laid_out_like(weight, weight.grad)
        state = optimizer.state.get(weight, {})
        state.update({name: _laid_out_like(weight, value) for name, value in state.items()})


def _weights_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"] if not is_lazy(weight)]


def _laid_out_like(weight: Tensor, value: Any) -> Any:
    if not (isinstance(value, Tensor) and value.shape == weight.shape) or value.stride() == weight.stride():
        return value
    return torch.empty_like(weight, dtype=value.dtype).copy_(value)


def _sgd(groups: Groups, settings: Settings, fused: bool) -> torch.optim.Optimizer:
    if not fused:
        return torch.optim.SGD(groups, **_sgd_arguments(groups, settings))
    kind = CpuFusedSGD if groups[0]["params"][0].is_cpu else torch.optim.SGD
    optimizer = kind(groups, **_sgd_arguments(groups, settings), fused=True)
    _skips_half_weights()  # now, so that no step tries it
    # Fused SGD leaves these uninitialised if the scaler skips the first step. From zeros, step 1 is unchanged.
    for group in optimizer.param_groups:
        for weight in group["params"] if group["momentum"] else ():
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return optimizer


def _adamw(groups: Groups, settings: Settings, fused: bool) -> torch.optim.Optimizer:
    # fused=False would also turn off the foreach kernels, which plain PyTorch uses on CUDA.
    optimizer = torch.optim.AdamW(groups, settings.lr, weight_decay=settings.weight_decay, fused=fused or None)
    # AdamW would make these in its first step: on the clock, since warm-up is undone, and unknown to a CUDA graph.
    for weight in _weights_of(optimizer):
        optimizer.state[weight] = {
            "step": torch.zeros((), dtype=torch.float32, device=weight.device if fused else "cpu"),
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
        }
    return optimizer


def _apex_sgd(groups: Groups, settings: Settings, fused: bool) -> torch.optim.Optimizer:
    optimizer: torch.optim.Optimizer = import_from_apex("optimizers").FusedSGD(
        groups, **_sgd_arguments(groups, settings)
    )
    return optimizer


def _sgd_arguments(groups: Groups, settings: Settings) -> dict[str, Any]:
    for group in groups:
        if not group.get("momentum", settings.momentum):  # Nesterov's method needs some
            group.pop("nesterov", None)
    return {"lr": settings.lr, "momentum": settings.momentum, "weight_decay": settings.weight_decay}


OPTIMIZERS = {"sgd": _sgd, "adamw": _adamw, "apex_sgd": _apex_sgd}


class CpuFusedSGD(torch.optim.SGD):
    """Hands the kernel every tensor as a contiguous one, in its parameter's memory order.

    The CPU kernel pairs elements by address, so a gradient with other strides would give a wrong update. It also
    makes a slow, unused copy of each gradient that is not contiguous, as channels-last ones are not.
    """

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights, gradients, buffers = [], [], []
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    weights.append(in_memory_order(parameter.data))
                    gradients.append(in_memory_order(gradient, like=parameter).contiguous())
                    if group["momentum"]:
                        buffers.append(in_memory_order(self.state[parameter]["momentum_buffer"], like=parameter))
            if weights:
                tensors = [weights, gradients, buffers]
                in_fp32 = _skips_half_weights() and any(weight.itemsize < 4 for weight in weights)
                updated = [[tensor.float() for tensor in some] for some in tensors] if in_fp32 else tensors
                torch._fused_sgd_(
                    *updated,
                    **{name: group[name] for name in SGD_SETTINGS},
                    is_first_step=False,  # the buffers start as zeros
                    grad_scale=getattr(self, "grad_scale", None),  # GradScaler sets these two for the call
                    found_inf=getattr(self, "found_inf", None),
                )
                if in_fp32:
                    torch._foreach_copy_(weights + buffers, updated[0] + updated[2])


@cache
def _skips_half_weights() -> bool:
    """In torch 2.9 and 2.11, the CPU's fused SGD silently leaves most of a half-precision tensor as it was."""
    weight = torch.ones(64, dtype=torch.float16, device="cpu")
    weight.grad = weight.clone()
    torch.optim.SGD([weight], lr=1, fused=True).step()
    return bool(weight.any())


def in_memory_order(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    """A view with the dimensions in the order in which `like`, or else the tensor itself, stores them."""
    model = tensor if like is None else like
    if model.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(model.dim()), key=model.stride, reverse=True))
