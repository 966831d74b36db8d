"""The passes for 2-D convolutions: channels innermost, and matrix products in the library's place."""

import torch
from torch import nn

from ignite_bench.kernels.lowering import LoweredConv2d, LoweredOnCpuConv2d, lower_convolutions, restore_convolutions
from ignite_bench.training.passes.base import ModelPass


class _ConvolutionPass(ModelPass):
    def finds_work_in(self, model: nn.Module) -> bool:
        return any(isinstance(module, nn.Conv2d) for module in model.modules())


class ChannelsLast(_ConvolutionPass):
    name = "channels_last"
    notice_code = "channels_last_dropped"

    def rewrite(self, model: nn.Module, leaves_our_hands: bool = False) -> None:
        _lay_out(model, torch.channels_last)

    def undo(self, model: nn.Module) -> None:
        _lay_out(model, torch.contiguous_format)


class Lowering(_ConvolutionPass):
    name = "lower_convs"
    follows = "channels_last"  # its outputs have that layout, and its gain was measured with it

    def rewrite(self, model: nn.Module, leaves_our_hands: bool = False) -> None:
        lower_convolutions(model, LoweredOnCpuConv2d if leaves_our_hands else LoweredConv2d)

    def undo(self, model: nn.Module) -> None:
        restore_convolutions(model)


def convolutions(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.ConvTranspose2d)]


def _lay_out(model: nn.Module, memory_format: torch.memory_format) -> None:
    """Not `model.to`, which fails on a tensor of five dimensions, and would change those that are no weights."""
    for convolution in convolutions(model):
        for weight in convolution.parameters():  # a re-parametrised one has them in a layer of its own
            if not nn.parameter.is_lazy(weight) and weight.dim() == 4:
                weight.data = weight.data.to(memory_format=memory_format)
                if weight.grad is not None:
                    weight.grad = weight.grad.to(memory_format=memory_format)
