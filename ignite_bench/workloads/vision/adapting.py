"""The changes that a recipe makes to a model."""

from torch import nn

CLASSIFIER_SIGMA = 0.01


def widen_input(model: nn.Module, channels: int) -> None:
    """Let the first convolution take more channels; the weights for the new ones start as zeros."""
    stem = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    if stem is None or stem.in_channels != 3:
        raise ValueError(f"it has no first convolution that could take {channels} channels")
    stem.weight = nn.Parameter(nn.functional.pad(stem.weight.detach(), (0, 0, 0, 0, 0, channels - 3)))
    stem.in_channels = channels


def initialise_with_xavier(model: nn.Module) -> None:
    """Xavier-uniform convolutions, and a classifier of small weights."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.xavier_uniform_(module.weight)
    for classifier in [module for module in model.modules() if isinstance(module, nn.Linear)][-1:]:
        nn.init.trunc_normal_(classifier.weight, std=CLASSIFIER_SIGMA, a=-2 * CLASSIFIER_SIGMA, b=2 * CLASSIFIER_SIGMA)
        if classifier.bias is not None:
            nn.init.zeros_(classifier.bias)
