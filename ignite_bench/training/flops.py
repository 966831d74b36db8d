"""Counting the multiplications and additions in a step's products: the model's own, and those that are executed.

torch's FlopCounterMode misses products that are added in place and the CPU's attention, and counts the weight's
gradient of a grouped convolution once per group.
"""

import math
import re
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode

from ignite_bench.kernels.lowering import LoweredConv2d


def _product(left: Tensor, right: Tensor) -> int:
    return 2 * left.numel() * right.shape[-1]


def _convolution(input: Tensor, weight: Tensor, output: Tensor, transposed: bool) -> int:
    return 2 * (input if transposed else output).numel() * weight[0].numel()


def _attention(query: Tensor, key: Tensor, value: Tensor) -> tuple[int, int]:
    """The products that give the scores, and the output."""
    pairs = query.shape[:-1].numel() * key.shape[-2]
    return 2 * pairs * query.shape[-1], 2 * pairs * value.shape[-1]


_ATTENTIONS = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")

# By ATen's name, from the arguments and the output.
FORMULAS: dict[str, Callable[[Any, Any], int]] = {
    **dict.fromkeys(("mm", "bmm"), lambda args, _: _product(*args[:2])),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_"), lambda args, _: _product(*args[1:3])),
    "_linear_pointwise": lambda args, _: _product(args[0], args[1].T),
    "convolution": lambda args, output: _convolution(args[0], args[1], output, args[6]),
    "convolution_backward": lambda args, _: _convolution(args[1], args[2], args[0], args[7]) * sum(args[10][:2]),
    **{f"_scaled_dot_product_{kind}": lambda args, _: sum(_attention(*args[:3])) for kind in _ATTENTIONS},
    **{f"_scaled_dot_product_{kind}_backward": lambda args, _: 2 * sum(_attention(*args[1:4])) for kind in _ATTENTIONS},
}
UNCOUNTED = re.compile("rnn|lstm|gru|attention|transformer|flash|grouped_mm|scaled_mm|trilinear|addbmm")


class Flops(NamedTuple):
    model: int = 0  # by the usual convention: no recomputation, and no discount for padding or a causal mask
    hardware: int = 0


class FlopCounter(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.uncounted: set[str] = set()  # operators with products that have no formula
        self.by_type: Counter[torch.dtype] = Counter()  # the model's own
        self.is_paused = False
        self._hardware, self._model, self._hooks = 0, model, ExitStack()
        # A lowered convolution counts to the model as the plain one, whichever products it executes.
        self._is_in_lowering, self._lowered_nodes = False, set[Node]()

    @property
    def flops(self) -> Flops:
        return Flops(self.by_type.total(), self._hardware)

    def __enter__(self) -> Any:
        for module in self._model.modules():
            if isinstance(module, LoweredConv2d):
                self._hooks.enter_context(module.register_forward_pre_hook(self._before_lowered))
                self._hooks.enter_context(module.register_forward_hook(self._after_lowered, prepend=True))
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        self._hooks.close()
        self._lowered_nodes.clear()
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs := kwargs or {}))
        if self.is_paused:
            return output
        if isinstance(func, torch._ops.HigherOrderOperator):  # such as torch.cond; no mode sees what it runs
            self.uncounted.add(func.name())
        elif formula := FORMULAS.get(name := func.overloadpacket.__name__):
            flops = formula(args, output)
            self._hardware += executed_flops(func, args, kwargs, output)
            is_lowered = self._is_in_lowering or torch._C._current_autograd_node() in self._lowered_nodes
            if not (is_lowered or _is_recomputing()):
                self.by_type[args[1].dtype] += flops
        elif UNCOUNTED.search(name):
            self.uncounted.add(name)
        return output

    def _before_lowered(self, *_: object) -> None:
        self._is_in_lowering = True

    def _after_lowered(self, module: LoweredConv2d, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        self._is_in_lowering = False
        flops, dtype = 2 * output.numel() * module.in_channels * math.prod(module.kernel_size), output.dtype
        if not _is_recomputing():
            self.by_type[dtype] += flops
        node = output.grad_fn
        while node and node.name().startswith(("ToCopy", "Permute", "AddBackward")):
            node = node.next_functions[0][0]
        if isinstance(node, BackwardCFunction):  # else autograd's own products are the plain ones
            operands = [each for each, _ in node.next_functions if each]
            self._lowered_nodes.add(node)
            node.register_prehook(lambda _: self.by_type.update({dtype: flops * sum(map(_gets_gradient, operands))}))


def _gets_gradient(node: Node) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # it is a leaf that autograd.grad was asked for
        return True


def executed_flops(func: Any, args: Any, kwargs: Any, output: Any) -> int:
    """Attention's fused kernels compute the scores again for the backward pass, and skip what a causal mask hides."""
    name = "" if isinstance(func, torch._ops.HigherOrderOperator) else func.overloadpacket.__name__
    flops = FORMULAS[name](args, output) if name in FORMULAS else 0
    if not (flops and "attention" in name):
        return flops
    named = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    if name.endswith("backward"):
        flops += _attention(*args[1:4])[0]
    return flops // 2 if named.get("is_causal") else flops


def _is_recomputing() -> bool:
    """Whether activation checkpointing is running a forward pass again, which is not the model's own arithmetic."""
    if (node := torch._C._current_autograd_node()) is None:
        return False
    saves_through_hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    is_non_reentrant = saves_through_hooks and "_recomputation_hook" in saves_through_hooks[0].__qualname__
    return bool(node.name() == "CheckpointFunctionBackward" or is_non_reentrant)
