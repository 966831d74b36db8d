"""A 1x1 convolution for a CPU in full precision, with the faster library for each of its three products."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ignite_bench.kernels.products import onednn_product, onednn_takes, product
from ignite_bench.machine.devices import favours_onednn_products

# Below these, repacking the weight for oneDNN costs more than its kernels gain.
FEWEST_ROWS_FOR_CONVOLUTION, FEWEST_ROWS_FOR_PRODUCT = 1024, 256
# By the kind of CPU and not by a timing, so that a run repeats bit for bit.
USES_ONEDNN_PRODUCTS = favours_onednn_products()


def pointwise(pixels: Tensor, weight: Tensor) -> Tensor:
    """`linear` over the channels of (batch, height, width, channels)."""
    if pixels.shape[:3].numel() < (FEWEST_ROWS_FOR_PRODUCT if _takes_product(weight) else FEWEST_ROWS_FOR_CONVOLUTION):
        return functional.linear(pixels, weight)
    result: Tensor = _Pointwise.apply(pixels, weight)
    return result


class _Pointwise(torch.autograd.Function):
    """oneDNN beats BLAS on tall matrices, but on most CPUs not for the weight's gradient."""

    @staticmethod
    def forward(ctx: Any, pixels: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(pixels, weight)
        return _by_onednn(pixels, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        pixels, weight = ctx.saved_tensors
        gradient = gradient.contiguous()
        factors = gradient.flatten(0, 2).T, pixels.flatten(0, 2)
        if torch.is_grad_enabled():  # create_graph=True
            return gradient @ weight, torch.mm(*factors)
        return _by_onednn(gradient, weight.T), product(*factors)


def _takes_product(weight: Tensor) -> bool:
    return USES_ONEDNN_PRODUCTS and onednn_takes(weight)


def _by_onednn(pixels: Tensor, weight: Tensor) -> Tensor:
    result = onednn_product(pixels, weight.T) if _takes_product(weight) else _convolve_as_one_image(pixels, weight)
    return result.detach()  # autograd refuses in-place work, such as a ReLU, on a view made inside a Function


def _convolve_as_one_image(pixels: Tensor, weight: Tensor) -> Tensor:
    """With the batch as the height, oneDNN blocks over all pixels instead of over one tiny map at a time."""
    image = pixels.flatten(1, 2)[None].permute(0, 3, 1, 2)
    result = functional.conv2d(image, weight.contiguous()[:, :, None, None]).permute(0, 2, 3, 1)
    return result.reshape(*pixels.shape[:3], -1)
