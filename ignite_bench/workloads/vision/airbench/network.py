"""A frozen layer that whitens patches, and three blocks of two convolutions."""

from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor, nn

WIDTHS = {"airbench93": (64, 128, 128), "airbench94": (64, 256, 256)}
PATCH_SIDE = 2
PATCH_VALUES = 3 * PATCH_SIDE**2
ADDED_TO_EIGENVALUES = 5e-4
LOGIT_SCALE = 1 / 9


class Airbench(nn.Module):
    def __init__(self, widths: tuple[int, ...], num_classes: int) -> None:
        super().__init__()
        self.whitening = nn.Conv2d(3, 2 * PATCH_VALUES, PATCH_SIDE)
        self.whitening.weight.requires_grad_(False)
        assert self.whitening.bias is not None
        self.whitening_bias_is_frozen = False
        nn.init.zeros_(self.whitening.bias)
        self.blocks = nn.Sequential(*(_block(*pair) for pair in pairwise((2 * PATCH_VALUES, *widths))))
        self.head = nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(widths[-1], num_classes, bias=False))

    def forward(self, images: Tensor) -> Tensor:
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.whitening_bias_is_frozen):
            maps = nn.functional.gelu(self.whitening(images))
        logits: Tensor = self.head(self.blocks(maps)) * LOGIT_SCALE
        if self.whitening_bias_is_frozen and self.whitening.bias is not None:
            return logits + 0 * self.whitening.bias[0]  # DDP waits for a gradient of every parameter
        return logits


def whitening_filters(batches: Iterable[Tensor]) -> Tensor:
    """Their outputs are uncorrelated on the patches of these images. Each comes with both signs, for GELU's sake."""
    products, count = [], 0
    for images in batches:
        windows = images.unfold(2, PATCH_SIDE, 1).unfold(3, PATCH_SIDE, 1)
        patches = windows.permute(0, 2, 3, 1, 4, 5).reshape(-1, PATCH_VALUES)
        products.append(patches.T @ patches)
        count += len(patches)
    variances, directions = torch.linalg.eigh(torch.stack(products).sum(0).cpu().double() / count)
    filters = (directions / (variances + ADDED_TO_EIGENVALUES).sqrt()).T.flip(0).float()
    return torch.cat([filters, -filters]).view(-1, 3, PATCH_SIDE, PATCH_SIDE)


def _block(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        _convolution(inputs, width),
        nn.MaxPool2d(2),
        _norm(width),
        nn.GELU(),
        _convolution(width, width),
        _norm(width),
        nn.GELU(),
    )


def _convolution(inputs: int, width: int) -> nn.Conv2d:
    """Its first filters start by passing the input on."""
    layer = nn.Conv2d(inputs, width, 3, padding=1, bias=False)
    nn.init.dirac_(layer.weight[:inputs])
    return layer


def _norm(width: int) -> nn.BatchNorm2d:
    layer = nn.BatchNorm2d(width, eps=1e-12, momentum=0.4)
    layer.weight.requires_grad_(False)
    return layer
