"""Tensors whose dimensions are stored in another order than they are indexed, as channels-last ones are."""

from torch import Tensor


def in_memory_order(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    """A view with the dimensions in the order in which `like`, or else the tensor itself, stores them."""
    model = tensor if like is None else like
    if model.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(model.dim()), key=model.stride, reverse=True))
