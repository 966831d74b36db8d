"""cifar10-fast as a user would write it: with nothing of ignite_bench but the names that it exports."""

from itertools import pairwise

import numpy as np
import torch
from ignite.metrics import Accuracy
from torch import nn
from torch.nn import functional

from ignite_bench import DataSource, WeightAveraging, Workload

MEAN, STD = torch.tensor([0.4914, 0.4822, 0.4465]), torch.tensor([0.2470, 0.2435, 0.2616])
DEFAULTS = {"global_batch_size": 1024, "max_epochs": 11, "precision": "amp", "loss_scale": 1024}
DEFAULTS |= {"lr": 1.5, "momentum": 0.85, "weight_decay": 0.0153 / 11.5}


class Resident(DataSource):
    """Its random draws are the recipe's, so that the losses can be compared."""

    def __init__(self, train, test):
        self.splits = {"train": train, "test": test}
        self.train_samples, self.test_samples = len(train[1]), len(test[1])

    def open(self, shard):
        self.shard, self.size = shard, shard.options.batch_size
        self.data = {
            split: (((pixels.to(shard.device) / 255 - MEAN) / STD).permute(0, 3, 1, 2), labels.to(shard.device))
            for split, (pixels, labels) in self.splits.items()
        }

    def random(self, *key):
        return np.random.default_rng(np.random.SeedSequence(self.shard.options.seed, spawn_key=key))

    def train_batches(self, epoch):
        positions, (images, labels) = self.shard.positions, self.data["train"]
        order = self.random(0, epoch).permutation(self.train_samples)[positions]
        corners = (5 * self.random(1, epoch).random((positions[-1] + 1, 26))[positions, :2]).astype(int)
        flips = (self.random(3, 0).random(self.train_samples)[order] + epoch / 2) % 1 < 0.5
        padded = functional.pad(images, (2, 2, 2, 2), "reflect")
        for rows in np.arange(len(order)).reshape(-1, self.size):
            crops = [padded[order[row]].narrow(1, corners[row, 0], 32).narrow(2, corners[row, 1], 32) for row in rows]
            crops = [crop.flip(2) if flips[row] else crop for row, crop in zip(rows, crops, strict=True)]
            yield torch.stack(crops).contiguous(memory_format=torch.channels_last), labels[order[rows]]

    def evaluation_batches(self, split):
        own = [part[self.shard.rank :: self.shard.options.world_size].split(self.size) for part in self.data[split]]
        return zip(*own, strict=True)


class Network(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.whitening = nn.Conv2d(3, 24, 2)
        self.whitening.weight.requires_grad_(False)
        nn.init.zeros_(self.whitening.bias)
        layers = []
        for inputs, width in pairwise((24, *widths)):
            for channels, pool in ((inputs, nn.MaxPool2d(2)), (width, nn.Identity())):
                convolution = nn.Conv2d(channels, width, 3, padding=1, bias=False)
                nn.init.dirac_(convolution.weight[:channels])
                norm = nn.BatchNorm2d(width, eps=1e-12, momentum=0.4)
                norm.weight.requires_grad_(False)
                layers += [convolution, pool, norm, nn.GELU()]
        self.rest = nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10, bias=False))

    def forward(self, images):
        return self.rest(functional.gelu(self.whitening(images))) * (1 / 9)


def param_groups(model):
    biases = [layer.bias for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    return [
        {"nesterov": True},
        {"params": [model.whitening.bias], "epochs": 3, "nesterov": True},
        {"params": biases, "lr_scale": 64, "weight_decay_scale": 1 / 64, "nesterov": True},
    ]


def six_views(model, batch):
    images, labels = batch
    padded = functional.pad(images, (1, 1, 1, 1), "reflect")
    views = ((images, 1 / 4), (padded[..., :-2, :-2], 1 / 8), (padded[..., 2:, 2:], 1 / 8))
    return sum(weight * (model(view) + model(view.flip(3))) for view, weight in views), labels


def make(train, test, widths):
    """A split is its uint8 pixels, channels last, and its labels."""
    source = Resident(train, test)

    def whiten(model):
        images = source.data["train"][0][source.random(2, 0).permutation(source.train_samples)[:5000]]
        patches = [
            each.unfold(2, 2, 1).unfold(3, 2, 1).movedim(1, 3).reshape(-1, 12) for each in images.split(source.size)
        ]
        products = torch.stack([each.T @ each for each in patches]).sum(0).double() / sum(map(len, patches))
        variances, directions = torch.linalg.eigh(products)
        filters = (directions / (variances + 5e-4).sqrt()).T.flip(0).view(12, 3, 2, 2)
        model.whitening.weight.copy_(torch.cat([filters, -filters]))

    return Workload(
        Network(widths),
        source,
        lambda model, batch: functional.cross_entropy(model(batch[0]).float(), batch[1], label_smoothing=0.2),
        unit="images",
        predict=six_views,
        metrics={"accuracy": Accuracy()},
        defaults=DEFAULTS,
        param_groups=param_groups,
        schedule=lambda done: float(np.interp(done, (0, 0.23, 1), (0.2, 1, 0.07))),
        averaging=WeightAveraging(5, lambda done: 0.95**5 * done**3),
        set_up=whiten,
    )
