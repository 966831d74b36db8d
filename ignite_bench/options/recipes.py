"""The defaults of each recipe, which follow a published benchmark. workloads/ builds each one's Workload.

They stand here because the help, sweeps and the first checks need them before torch is imported or any data is read.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ignite_bench.options.option import Trait

PHOTO_SIDE = 224
DEFAULT_RECIPE = "cifar100"
LANGUAGE_RECIPE = "language-model"
LANGUAGE_MODELS = ("llama-tiny", "gpt2", "llama-1b", "llama-8b")
# For whatever a workload leaves open.
DEFAULTS: dict[str, Any] = {
    "seed": 0,
    "batch_size": 32,
    "max_epochs": 1,
    "evaluate": "end",
    "optimizer": "sgd",
    "lr_schedule": "constant",
    "lr_warmup_epochs": 0.0,
    "precision": "fp32",
    "phases": False,
}
SGD_DEFAULTS = {"lr": 0.01, "momentum": 0.0, "weight_decay": 0.0}
ADAMW_DEFAULTS = {"lr": 0.001, "weight_decay": 0.01}


@dataclass(frozen=True)
class Recipe:
    defaults: Mapping[str, object]
    precision_options: Mapping[str, object] = field(default_factory=dict)  # dropped with the recipe's precision
    fixed_batch_steps: int | None = None  # if set, it reads no files, and an epoch repeats one batch this often
    refuses: Trait = Trait.NEEDS_TOKENS  # the options that mean nothing to it
    quick_on_a_cpu: Mapping[str, object] = field(default_factory=dict)  # for `bench`


_CIFAR100 = DEFAULTS | SGD_DEFAULTS | {"model": "wide_resnet50_2", "batch_size": 256, "max_epochs": 10}
_RESNET50 = DEFAULTS | {"model": "resnet50", "image_size": PHOTO_SIDE, "momentum": 0.9, "weight_decay": 1e-5}
_IMAGENET = _RESNET50 | {"num_classes": 1001, "batch_size": 256, "max_epochs": 2, "seed": 1, "log_every": 20}
_AIRBENCH = DEFAULTS | {"image_size": 32, "num_classes": 10, "global_batch_size": 1024, "lr_schedule": "triangle"}
# airbench sums the loss over its batch of 1,024. These are its rate, decay and fp16 gradients for the mean.
_AIRBENCH |= {"lr": 1.5, "momentum": 0.85, "weight_decay": 0.0153 / 11.5, "precision": "amp", "loss_scale": 1024.0}
# The batch, the length, the rate and the precision follow the model and the device.
_LANGUAGE = {"model": "llama-tiny", "optimizer": "adamw", "weight_decay": 0.1, "clip_grad_norm": 1.0, "seed": 0}

RECIPES = {
    "cifar100": Recipe(_CIFAR100 | {"num_classes": 100}),
    "synthetic-resnet50": Recipe(
        _RESNET50 | {"num_classes": 1000, "lr": 0.1, "evaluate": "none", "phases": True}, fixed_batch_steps=100
    ),
    "cifar10-resnet50": Recipe(_RESNET50 | {"num_classes": 10, "max_epochs": 5, "lr": 0.005, "evaluate": "epoch"}),
    "imagenet-resnet50": Recipe(
        _IMAGENET | {"lr": 0.8, "lr_schedule": "linear", "weight_decay": 1e-4, "precision": "amp-o2"},
        precision_options={"keep_batchnorm_fp32": False, "loss_scale": 1024},
    ),
    "cifar10-fast": Recipe(_AIRBENCH | {"model": "airbench93", "max_epochs": 11}),
    "cifar10-fast-94": Recipe(_AIRBENCH | {"model": "airbench94", "max_epochs": 10}),
    LANGUAGE_RECIPE: Recipe(_LANGUAGE, refuses=Trait.NEEDS_IMAGES),
}
# With no --recipe, the number of classes follows the data.
UNNAMED = Recipe(_CIFAR100 | {"recipe": DEFAULT_RECIPE}, quick_on_a_cpu={"model": "resnet18", "batch_size": 64})
# Its defaults are known only once its factory has been called.
FROM_A_FACTORY = Recipe({}, refuses=Trait.BUILT_IN)
