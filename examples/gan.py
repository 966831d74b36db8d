"""A GAN: two models, two optimizers, and a step that updates one after the other.

python -m ignite_bench sweep --workload examples.gan:make --args "width=32,64"
"""

import torch
from torch import nn
from torch.nn.functional import softplus

import ignite_bench

NOISE = 32


def make(width: int = 32) -> ignite_bench.Workload:
    generator = nn.Sequential(
        nn.ConvTranspose2d(NOISE, 2 * width, 4),
        nn.BatchNorm2d(2 * width),
        nn.ReLU(),
        nn.ConvTranspose2d(2 * width, width, 4, 2, 1),
        nn.ReLU(),
        nn.ConvTranspose2d(width, 3, 4, 2, 1),
        nn.Tanh(),
    )
    critic = nn.Sequential(
        nn.Conv2d(3, width, 4, 2, 1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(width, 2 * width, 4, 2, 1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(2 * width, 1, 4),
    )
    return ignite_bench.Workload(
        model=nn.ModuleDict({"g": generator, "d": critic}),
        data=torch.rand(1024, 3, 16, 16) * 2 - 1,  # any Dataset of images
        optimizers=lambda model: {
            name: torch.optim.Adam(part.parameters(), 2e-4, betas=(0.5, 0.999)) for name, part in model.items()
        },
        step=step,
        unit="images",
    )


def step(model, images, train):
    with train.autocast():
        fakes = model["g"](torch.randn(len(images), NOISE, 1, 1, device=images.device))
        loss = softplus(-model["d"](images).float()).mean() + softplus(model["d"](fakes.detach()).float()).mean()
    train.update(loss, "d")
    with train.autocast():
        loss = softplus(-model["d"](fakes).float()).mean()
    train.update(loss, "g")
    return loss
