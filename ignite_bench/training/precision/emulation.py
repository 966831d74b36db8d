"""Half precision on a device without hardware for it.

Tensor cores take half-precision operands, accumulate in fp32 and round the result. Doing the same with casts
around an fp32 kernel gives their rounding and overflow without PyTorch's very slow fallback kernels. Autograd
reverses each cast, so gradients are rounded at the same places.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ignite_bench.kernels.lowering import lowered_conv2d

PRODUCTS = (
    functional.conv2d,
    lowered_conv2d,
    functional.linear,
    functional.scaled_dot_product_attention,
    functional.multi_head_attention_forward,  # as a whole: a mode does not see the calls inside it
    torch.addmm,
    torch.baddbmm,
    torch.bmm,
    torch.einsum,
    torch.matmul,
    torch.Tensor.matmul,
    torch.Tensor.__matmul__,
)


class EmulatedHalf(TorchFunctionMode):
    """Autocast, or the model's own type, still decides the type of every other operation."""

    def __init__(self, half_type: torch.dtype) -> None:
        super().__init__()
        self._half_type = half_type

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in PRODUCTS:
            return func(*args, **kwargs)
        first = next(value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
        with torch.autocast(first.device.type, enabled=False):
            result = func(*map(self._operand, args), **{name: self._operand(value) for name, value in kwargs.items()})
        return tuple(map(self._rounded, result)) if isinstance(result, tuple) else self._rounded(result)

    def _operand(self, value: Any) -> Any:
        return value.to(self._half_type).float() if _is_real_tensor(value) else value

    def _rounded(self, value: Any) -> Any:
        return value.to(self._half_type) if _is_real_tensor(value) else value


def _is_real_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
