"""Each recipe is a function that returns a Workload. options/recipes.py has the defaults that it gets in `config`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from ignite.metrics import Accuracy, Loss, TopKCategoricalAccuracy
from torch import nn
from torch.nn.functional import cross_entropy

from ignite_bench.common.errors import ConfigError
from ignite_bench.options.config import RunConfig
from ignite_bench.options.recipes import PHOTO_SIDE
from ignite_bench.workloads.vision import airbench
from ignite_bench.workloads.vision.classifiers import (
    build_classifier,
    check_classifier,
    classification_loss,
    initialise_with_xavier,
    logits_and_labels,
)
from ignite_bench.workloads.vision.datasets.dataset import Dataset, PixelSplit
from ignite_bench.workloads.vision.pipelines.plan import Preprocessing
from ignite_bench.workloads.vision.source import ImageSource
from ignite_bench.workloads.workload import WeightAveraging, Workload

CIFAR10_MEAN = (0.4914, 0.4822, 0.4465)
# Enough to see that everything works, in about a minute.
SYNTHETIC_CPU_LENGTH = {"max_epochs": 2, "epoch_length": 4}


def cifar100(config: RunConfig, data: Dataset, device: torch.device) -> Workload:
    return _classification(config, data, device, Preprocessing(padding=4, erase_probability=0.5))


def synthetic_resnet50(config: RunConfig, data: Dataset, device: torch.device) -> Workload:
    return _classification(config, data, device, Preprocessing())


def cifar10_resnet50(config: RunConfig, data: Dataset, device: torch.device) -> Workload:
    images = Preprocessing(mean=CIFAR10_MEAN, std=(0.2023, 0.1994, 0.2010), padding=4, padding_mode="symmetric")
    return _classification(config, data, device, images)


def imagenet_resnet50(config: RunConfig, data: Dataset, device: torch.device) -> Workload:
    def param_groups(model: nn.Module) -> list[dict[str, Any]]:
        return [{"params": [weight for weight in model.parameters() if weight.dim() <= 1], "weight_decay": 0.0}]

    images = Preprocessing(photo_crops=True, channels=4)
    workload = _classification(config, data, device, images, initialise=initialise_with_xavier)
    return replace(workload, param_groups=param_groups)


def cifar10_fast(config: RunConfig, data: Dataset, device: torch.device) -> Workload:
    images = Preprocessing(
        mean=CIFAR10_MEAN, std=(0.2470, 0.2435, 0.2616), padding=2, padding_mode="reflect", alternates_flips=True
    )
    workload = _classification(config, data, device, images, has_whitening=True)
    assert workload.predict
    return replace(
        workload,
        loss=partial(classification_loss, classes=workload.defaults["num_classes"], label_smoothing=0.2),
        predict=partial(airbench.predict_on_six_views, workload.predict),
        param_groups=airbench.param_groups,
        averaging=WeightAveraging(every=5, decay=airbench.averaging_decay),
        set_up=partial(airbench.fit_whitening, workload.data),
        # It only saves time. The compiler would compile again, on the clock, and a graph would not notice it.
        before_epoch=None if config.compile or config.cuda_graph else airbench.skip_frozen_gradients,
    )


RECIPES: dict[str, Callable[[RunConfig, Dataset, torch.device], Workload]] = {
    "cifar100": cifar100,
    "synthetic-resnet50": synthetic_resnet50,
    "cifar10-resnet50": cifar10_resnet50,
    "imagenet-resnet50": imagenet_resnet50,
    "cifar10-fast": cifar10_fast,
    "cifar10-fast-94": cifar10_fast,
}


def _classification(
    config: RunConfig,
    data: Dataset,
    device: torch.device,
    images: Preprocessing,
    initialise: Callable[[nn.Module], None] | None = None,
    has_whitening: bool = False,
) -> Workload:
    if isinstance(config.model, str) and config.model in airbench.WIDTHS and not has_whitening:
        raise ConfigError(
            f"--model {config.model} needs its first layer fitted to the data. Add --recipe cifar10-fast."
        )
    own_side = data.train.images.shape[1] if isinstance(data.train, PixelSplit) else PHOTO_SIDE
    classes = config.num_classes or data.num_classes
    defaults = {"num_classes": classes, "image_size": config.image_size or own_side}
    config = config.with_defaults(defaults)
    if data.format == "generated" and device.type == "cpu":
        defaults |= SYNTHETIC_CPU_LENGTH
    return Workload(
        partial(build_classifier, config, images.channels, initialise),
        ImageSource(data, images),
        partial(classification_loss, classes=classes),
        unit="images",
        predict=partial(logits_and_labels, classes=classes),
        infer=lambda model, batch: model(batch[0]),
        metrics={
            "accuracy": Accuracy(device=device),
            "top5": TopKCategoricalAccuracy(k=min(5, classes), device=device),
            "loss": Loss(cross_entropy, device=device),
        },
        defaults=defaults,
        check=partial(check_classifier, config=config, channels=images.channels, device=device),
    )
