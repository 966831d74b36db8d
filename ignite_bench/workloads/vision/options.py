"""The options whose defaults follow the images, and those that the images rule out."""

from ignite_bench.common.errors import ConfigError
from ignite_bench.machine.cores import RankShare
from ignite_bench.options.config import RunConfig, Settings, options_with
from ignite_bench.options.option import Trait
from ignite_bench.options.recipes import DEFAULT_RECIPE, PHOTO_SIDE
from ignite_bench.workloads.batching import check_length
from ignite_bench.workloads.defaults import workers_for_a_gpu
from ignite_bench.workloads.vision.airbench.network import WIDTHS
from ignite_bench.workloads.vision.datasets.dataset import Dataset, NoiseSplit, PixelSplit
from ignite_bench.workloads.vision.pipelines.loaders import gets_photo_crops


def with_data_defaults(config: RunConfig, data: Dataset, share: RankShare) -> RunConfig:
    recipe, tuned = config.chosen_recipe, not config.stock
    photos, is_noise = gets_photo_crops(data, recipe), isinstance(data.train, NoiseSplit)
    own_side = data.train.images.shape[1] if isinstance(data.train, PixelSplit) else PHOTO_SIDE
    evaluation = "epoch" if config.target_accuracy else recipe.defaults["evaluate"] if len(data.test) else "none"
    evaluation = "none" if config.inference else evaluation
    config = config.with_defaults(
        {
            "dataset": data.name,
            "num_classes": data.num_classes,
            "image_size": own_side if config.recipe == DEFAULT_RECIPE else recipe.defaults["image_size"],
            "evaluate": evaluation,
            "resident_data": is_noise or (tuned and not photos),
            **dict.fromkeys(options_with(Trait.NEEDS_PHOTOS), tuned and photos),
        }
    )
    if config.resident_data:
        workers = 0
    elif share.device.type == "cuda":
        workers = workers_for_a_gpu(share)
    else:  # workers take their cores from the model, which needs far more
        workers = max(1, share.cores // 8) if photos else 0
    return config.with_defaults({"num_workers": workers})


def check_fit(settings: Settings, data: Dataset) -> None:
    check_length(settings, len(data.train), "images")
    if isinstance(settings.model, str) and settings.model in WIDTHS and not settings.chosen_recipe.is_airbench:
        raise ConfigError(
            f"--model {settings.model} needs its first layer fitted to the data. Add --recipe cifar10-fast."
        )
    if (highest := data.highest_label) >= settings.num_classes:
        raise ConfigError(
            f"--num_classes {settings.num_classes} is too few for this dataset, which has the label {highest}. "
            f"Use at least {highest + 1}."
        )
    if settings.target_accuracy and not len(data.test):
        raise ConfigError("--target_accuracy needs test images, and there are none. Leave it out.")
    if settings.evaluate != "none" and not len(data.test):
        raise ConfigError(f"--evaluate {settings.evaluate} needs test images, and there are none. Use --evaluate none.")


def check_loading(settings: Settings, data: Dataset) -> None:
    photos = gets_photo_crops(data, settings.chosen_recipe)
    if photos and settings.resident_data:
        raise ConfigError("--resident_data cannot make the random crops that this run needs. Leave it out.")
    if isinstance(data.train, NoiseSplit) and not settings.resident_data:
        raise ConfigError(
            f"--recipe {settings.recipe} always keeps its batch on the device. Leave out --resident_data."
        )
    for name in options_with(Trait.NEEDS_PHOTOS):
        if getattr(settings, name) and not photos:
            raise ConfigError(f"--{name} applies to photographs only. Leave it out.")
    if settings.resident_data and settings.num_workers:
        raise ConfigError("--num_workers has no effect on resident data. Add --resident_data=false, or leave it out.")
