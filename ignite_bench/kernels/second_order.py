"""A convolution's gradients in a form that autograd can differentiate again, as a gradient penalty needs."""

from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight


def differentiable_gradients(
    pixels: Tensor, taps: Tensor, gradient: Tensor, stride: tuple[int, int], padding: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Of the pixels and the taps. Every tensor has its channels last."""
    images, weight, gradient = (tensor.permute(0, 3, 1, 2) for tensor in (pixels, taps, gradient))
    of_images = conv2d_input(images.shape, weight, gradient, stride, padding)
    of_weight = conv2d_weight(images, weight.shape, gradient, stride, padding)
    return of_images.permute(0, 2, 3, 1), of_weight.permute(0, 2, 3, 1)
