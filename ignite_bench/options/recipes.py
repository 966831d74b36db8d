"""Recipes: named sets of defaults, each following a published benchmark."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

Channels = tuple[float, float, float]

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CIFAR10_MEAN = (0.4914, 0.4822, 0.4465)
PHOTO_SIDE = 224


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """Small training images are padded, cropped, flipped, normalised and erased; others only normalised."""

    mean: Channels = IMAGENET_MEAN
    std: Channels = IMAGENET_STD
    padding: int = 0
    padding_mode: Literal["constant", "symmetric", "reflect"] = "constant"  # torchvision's names
    alternates_flips: bool = False  # else each epoch draws them anew
    erase_probability: float = 0.0
    photo_crops: bool = False  # random resized crops instead, which photographs get under any recipe
    channels: int = 3  # those after the third are zeros


@dataclass(frozen=True, kw_only=True)
class Recipe:
    defaults: Mapping[str, object]
    num_classes: int
    preprocessing: Preprocessing
    precision_options: Mapping[str, object] = field(default_factory=dict)  # dropped with the recipe's precision
    fixed_batch_steps: int | None = None  # if set, an epoch repeats one batch of noise this often
    decays_only_weights: bool = False  # not batch norm or biases
    xavier_initialisation: bool = False
    nesterov: bool = False
    loss_scale: float | None = None  # in place of a dynamic one
    is_airbench: bool = False  # see workloads/vision/airbench/


DEFAULT_RECIPE = "cifar100"
ADAMW_DEFAULTS = {"lr": 0.001, "weight_decay": 0.01, "momentum": None}  # the recipes' values are SGD's
OWN_WORKLOAD_DEFAULTS = {"batch_size": 32, "max_epochs": 1}

_SHARED = {
    "seed": 0,
    "optimizer": "sgd",
    "lr_schedule": "constant",
    "lr_warmup_epochs": 0.0,
    "precision": "fp32",
    "phases": False,
}
_RESNET50 = _SHARED | {"model": "resnet50", "image_size": PHOTO_SIDE, "momentum": 0.9}
# airbench sums the loss over its batch of 1,024. These are its rate, decay and fp16 gradients for the mean.
_AIRBENCH = Recipe(
    defaults=_SHARED
    | {
        "model": "airbench93",
        "image_size": 32,
        "global_batch_size": 1024,
        "max_epochs": 11,
        "evaluate": "end",
        "lr": 1.5,
        "momentum": 0.85,
        "weight_decay": 0.0153 / 11.5,
        "lr_schedule": "triangle",
        "precision": "amp",
    },
    num_classes=10,
    preprocessing=Preprocessing(
        mean=CIFAR10_MEAN, std=(0.2470, 0.2435, 0.2616), padding=2, padding_mode="reflect", alternates_flips=True
    ),
    nesterov=True,
    loss_scale=1024.0,
    is_airbench=True,
)

RECIPES = {
    "cifar100": Recipe(
        defaults=_SHARED
        | {
            "model": "wide_resnet50_2",
            "image_size": 32,
            "batch_size": 256,
            "max_epochs": 10,
            "evaluate": "end",
            "lr": 0.01,
            "momentum": 0.0,
            "weight_decay": 0.0,
        },
        num_classes=100,
        preprocessing=Preprocessing(padding=4, erase_probability=0.5),
    ),
    "synthetic-resnet50": Recipe(
        defaults=_RESNET50
        | {"batch_size": 32, "max_epochs": 1, "evaluate": "none", "lr": 0.1, "weight_decay": 1e-5, "phases": True},
        num_classes=1000,
        preprocessing=Preprocessing(),
        fixed_batch_steps=100,
    ),
    "cifar10-resnet50": Recipe(
        defaults=_RESNET50
        | {"batch_size": 32, "max_epochs": 5, "evaluate": "epoch", "lr": 0.005, "weight_decay": 1e-5},
        num_classes=10,
        preprocessing=Preprocessing(
            mean=CIFAR10_MEAN, std=(0.2023, 0.1994, 0.2010), padding=4, padding_mode="symmetric"
        ),
    ),
    "imagenet-resnet50": Recipe(
        defaults=_RESNET50
        | {
            "batch_size": 256,
            "seed": 1,
            "max_epochs": 2,
            "evaluate": "end",
            "lr": 0.8,
            "lr_schedule": "linear",
            "weight_decay": 1e-4,
            "precision": "amp-o2",
            "log_every": 20,
        },
        precision_options={"keep_batchnorm_fp32": False, "loss_scale": 1024},
        num_classes=1001,
        preprocessing=Preprocessing(photo_crops=True, channels=4),
        decays_only_weights=True,
        xavier_initialisation=True,
    ),
    "cifar10-fast": _AIRBENCH,
    "cifar10-fast-94": replace(_AIRBENCH, defaults={**_AIRBENCH.defaults, "model": "airbench94", "max_epochs": 10}),
}
