"""A model that predicts the noise in an image, with an averaged copy that is the one evaluated.

python -m ignite_bench amp --workload examples.diffusion:make --clip_grad_norm 1
"""

import copy

import torch
from torch import nn

import ignite_bench

DECAY = 0.9


def make(width: int = 32) -> ignite_bench.Workload:
    network = nn.Sequential(
        nn.Conv2d(4, width, 3, padding=1),
        nn.SiLU(),
        nn.Conv2d(width, width, 3, padding=1),
        nn.SiLU(),
        nn.Conv2d(width, 3, 3, padding=1),
    )
    images = torch.rand(1088, 3, 1, 1).expand(-1, -1, 16, 16) * 2 - 1  # any Dataset of images
    return ignite_bench.Workload(
        model=nn.ModuleDict({"network": network, "average": copy.deepcopy(network).requires_grad_(False)}),
        data=images[64:],
        test_data=images[:64],
        step=step,
        loss=lambda model, images: denoising_loss(model["average"], images),  # beside a step, only for evaluation
        defaults={"optimizer": "adamw"},
        unit="images",
    )


def denoising_loss(network, images):
    """The fourth channel tells how much noise there is."""
    level, noise = torch.rand(len(images), 1, 1, 1, device=images.device), torch.randn_like(images)
    noisy = (1 - level).sqrt() * images + level.sqrt() * noise
    return nn.functional.mse_loss(network(torch.cat([noisy, level.expand_as(images[:, :1])], 1)).float(), noise)


def step(model, images, train):
    with train.autocast():
        loss = denoising_loss(model["network"], images)
    if train.update(loss):  # False while --accumulate has more batches
        with torch.no_grad():
            for average, weight in zip(model["average"].parameters(), model["network"].parameters(), strict=True):
                average.lerp_(weight, 1 - DECAY)
    return loss
