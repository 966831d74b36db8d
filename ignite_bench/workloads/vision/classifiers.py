"""Building a classifier, and seeing that it fits the images and classes."""

from dataclasses import replace

import torch
from torch import nn

from ignite_bench.common.errors import ConfigError, first_line
from ignite_bench.machine.torch_state import preserved_random_state
from ignite_bench.options.config import Settings
from ignite_bench.workloads.vision.adapting import initialise_with_xavier, widen_input
from ignite_bench.workloads.vision.factories import find_factory, is_torchvisions


def build_classifier(settings: Settings) -> nn.Module:
    factory, recipe = find_factory(settings.model), settings.chosen_recipe
    try:
        model = factory(settings.num_classes, settings.image_size)
        if not isinstance(model, nn.Module):
            raise ConfigError(f"--model {settings.model_name} gave a {type(model).__name__}. Return a torch.nn.Module.")
        model.cpu().train()
        if recipe.preprocessing.channels > 3:
            widen_input(model, recipe.preprocessing.channels)
        if recipe.xavier_initialisation:
            initialise_with_xavier(model)
        try_classifier(model, replace(settings, channels_last=False))
    except ConfigError:
        raise
    except Exception as error:
        raise _misfit(settings, error) from error
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ConfigError(f"--model {settings.model_name} has no parameter to train. Set requires_grad on some.")
    return model


def try_classifier(model: nn.Module, settings: Settings) -> None:
    """One pass in training mode that leaves the running statistics and the random state alone."""
    samples = min(2, settings.global_batch_size if settings.sync_bn else settings.batch_size)
    images = torch.zeros(
        samples, settings.chosen_recipe.preprocessing.channels, settings.image_size, settings.image_size
    )
    saved = [(buffer, buffer.clone()) for buffer in model.buffers() if not nn.parameter.is_lazy(buffer)]
    try:
        with torch.no_grad(), preserved_random_state(images.device):
            logits = model(images.contiguous(memory_format=torch.channels_last) if settings.channels_last else images)
    finally:
        for buffer, value in saved:
            buffer.detach().copy_(value)
    if not isinstance(logits, torch.Tensor) or logits.shape != (samples, settings.num_classes):
        gives = f"the shape {tuple(logits.shape)}" if isinstance(logits, torch.Tensor) else f"a {type(logits).__name__}"
        raise ConfigError(
            f"--model {settings.model_name} gives {gives} for {samples} images, not logits of the shape "
            f"{(samples, settings.num_classes)}. Let its factory take num_classes, or set --num_classes to match."
        )


def _misfit(settings: Settings, error: Exception) -> ConfigError:
    cause = first_line(error)
    remedy = "Try --image_size 224, the size that most models are made for."
    if "more than 1 value per channel" in cause:
        cause, remedy = "batch norm would see one value per channel", "Use --batch_size 2 or more."
    elif "allocate memory" in cause:
        cause, remedy = "there is not enough memory", "Lower --image_size or --num_classes."
    elif not is_torchvisions(settings.model):
        cause, remedy = f"{type(error).__name__}: {cause}", "Set --image_size to the model's; --debug shows where."
    return ConfigError(
        f"--model {settings.model_name} cannot train on {settings.image_size} px images "
        f"at batch {settings.batch_size}: {cause}. {remedy}"
    )
