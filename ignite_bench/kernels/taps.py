"""A convolution as one matrix product per tap of the kernel, over only those pixels that the tap really meets."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ignite_bench.kernels.products import add_product, differentiable_gradients, product

Pair = tuple[int, int]
Region = tuple[slice, slice, slice]  # batch, rows, columns


class Reach(NamedTuple):
    """Along one axis: the outputs to which a tap adds, and the pixels that it reads for them."""

    tap: int
    outputs: slice
    pixels: slice


def tap_conv(pixels: Tensor, taps: Tensor, stride: Pair, padding: Pair) -> Tensor:
    """`pixels` is (batch, height, width, in), `taps` (out, height, width, in); the result is laid out as `pixels`."""
    if torch.is_autocast_enabled(pixels.device.type):  # it does not reach into a Function's backward
        half_type = torch.get_autocast_dtype(pixels.device.type)
        pixels, taps = pixels.to(half_type), taps.to(half_type)
    result: Tensor = _TapConv.apply(pixels, taps, stride, padding)
    return result


class _TapConv(torch.autograd.Function):
    """Autograd would keep a copy of every slice, and fill a whole gradient with zeros for each."""

    @staticmethod
    def forward(ctx: Any, pixels: Tensor, taps: Tensor, stride: Pair, padding: Pair) -> Tensor:
        ctx.save_for_backward(pixels, taps)
        ctx.geometry = stride, padding
        height, width = (_output_size(pixels.shape[1 + i], taps.shape[1 + i], stride[i], padding[i]) for i in (0, 1))
        result = _accumulator(pixels, (len(pixels), height, width, len(taps)))
        for row, column, outputs, read in _reaches(pixels, taps, stride, padding):
            _add_rows(result[outputs], product(_rows(pixels[read]), taps[:, row, column].T))
        return result.to(pixels.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        pixels, taps = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph=True
            return *differentiable_gradients(pixels, taps, gradient, *ctx.geometry), None, None
        pixels_gradient, taps_gradient = _accumulator(pixels, pixels.shape), taps.new_zeros(taps.shape)
        for row, column, outputs, read in _reaches(pixels, taps, *ctx.geometry):
            rows = _rows(gradient[outputs])
            add_product(taps_gradient[:, row, column], rows.T, _rows(pixels[read]))
            _add_rows(pixels_gradient[read], product(rows, taps[:, row, column]))
        return pixels_gradient.to(pixels.dtype), taps_gradient, None, None


def _reaches(pixels: Tensor, taps: Tensor, stride: Pair, padding: Pair) -> Iterator[tuple[int, int, Region, Region]]:
    axes = [_along_axis(pixels.shape[1 + i], taps.shape[1 + i], stride[i], padding[i]) for i in (0, 1)]
    for row, column in itertools.product(*axes):
        yield row.tap, column.tap, (slice(None), row.outputs, column.outputs), (slice(None), row.pixels, column.pixels)


def _along_axis(size: int, kernel: int, stride: int, padding: int) -> list[Reach]:
    reaches = []
    for tap in range(kernel):
        offset = tap - padding
        met = [i for i in range(_output_size(size, kernel, stride, padding)) if 0 <= i * stride + offset < size]
        if met:
            pixels = slice(met[0] * stride + offset, met[-1] * stride + offset + 1, stride)
            reaches.append(Reach(tap, slice(met[0], met[-1] + 1), pixels))
    return reaches


def _output_size(size: int, kernel: int, stride: int, padding: int) -> int:
    if kernel > size + 2 * padding:
        raise ValueError(f"a kernel of {kernel} is larger than its padded input of {size + 2 * padding}")
    return (size + 2 * padding - kernel) // stride + 1


def _accumulator(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    return like.new_zeros(shape, dtype=torch.promote_types(like.dtype, torch.float32))


def _rows(region: Tensor) -> Tensor:
    return region.flatten(0, 2)


def _add_rows(region: Tensor, rows: Tensor) -> None:
    region.add_(rows.view(region.shape))
