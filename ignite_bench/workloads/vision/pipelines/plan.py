"""Which images an epoch shows, and how each is augmented.

Every random choice is made here, from the seed, the epoch and the position alone. The loaders only carry the
plan out, so they all give the same batches, with any number of workers and on any device.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

# torchvision's RandomErasing
ERASED_AREA = (0.02, 0.33)
ERASED_ASPECT = (0.3, 3.3)
ERASE_ATTEMPTS = 10

Plan = NDArray[np.int64]  # a row per sample: Choices' fields, or for a photograph its index and a seed
Positions = NDArray[np.int64]  # in the epoch, rising


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """Small training images are padded, cropped, flipped, normalised and erased; others only normalised."""

    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)  # ImageNet's
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    padding: int = 0
    padding_mode: Literal["constant", "symmetric", "reflect"] = "constant"  # torchvision's names
    alternates_flips: bool = False  # else each epoch draws them anew
    erase_probability: float = 0.0
    photo_crops: bool = False  # random resized crops instead, which photographs get under any recipe
    channels: int = 3  # those after the third are zeros


class Choices(NamedTuple):
    """One row of a plan, or with tensors its columns. All zeros after `sample` leave the image as it is."""

    sample: Any
    shift_down: Any  # of the crop, from the centre of the padded image
    shift_right: Any
    flip: Any
    erase_top: Any
    erase_left: Any
    erase_height: Any
    erase_width: Any


class Stream(IntEnum):
    ORDER = 0
    AUGMENTATION = 1
    TRAIN_SUBSET = 2
    FIRST_FLIPS = 3


def plain_plan(samples: int) -> Plan:
    """Every image once, in order and unchanged."""
    plan = np.zeros((samples, len(Choices._fields)), np.int64)
    plan[:, 0] = np.arange(samples)
    return plan


def train_subset(total: int, samples: int, seed: int) -> NDArray[np.int64]:
    return _generator(seed, Stream.TRAIN_SUBSET, epoch=0).permutation(total)[:samples]


def photo_plan(total: int, positions: Positions, seed: int, epoch: int) -> Plan:
    """A crop depends on the photograph's size, which only the worker learns. So it gets a seed to draw from."""
    seeds = _generator(seed, Stream.AUGMENTATION, epoch).integers(2**63, size=positions[-1] + 1)
    return np.column_stack([_generator(seed, Stream.ORDER, epoch).permutation(total)[positions], seeds[positions]])


def training_plan(total: int, positions: Positions, side: int, recipe: Preprocessing, seed: int, epoch: int) -> Plan:
    order, samples = _generator(seed, Stream.ORDER, epoch).permutation(total)[positions], len(positions)
    # A fixed number of draws per row makes a row's choices independent of how many rows there are.
    draws = _generator(seed, Stream.AUGMENTATION, epoch).random((positions[-1] + 1, 6 + 2 * ERASE_ATTEMPTS))[positions]
    shift, flip, erase, corner, attempts = np.split(draws, [2, 3, 4, 6], axis=1)
    size = _erased_sizes(attempts.reshape(samples, -1, 2), erase[:, 0] < recipe.erase_probability, side)
    shift = np.floor(shift * (2 * recipe.padding + 1)) - recipe.padding
    corner = np.floor(corner * (side - size + 1))
    if recipe.alternates_flips:
        flip = (_generator(seed, Stream.FIRST_FLIPS, epoch=0).random(total)[order] + epoch / 2) % 1
    return np.column_stack([order, shift, flip < 0.5, corner, size]).astype(np.int64)


def _erased_sizes(attempts: NDArray[np.float64], is_erased: NDArray[np.bool_], side: int) -> NDArray[np.float64]:
    """The first (height, width) that fits inside the image; zeros if none does."""
    sizes = np.zeros((len(attempts), 2))
    pending = np.flatnonzero(is_erased)
    for attempt in range(ERASE_ATTEMPTS):
        area = side * side * np.interp(attempts[pending, attempt, 0], (0, 1), ERASED_AREA)
        aspect = np.exp(np.interp(attempts[pending, attempt, 1], (0, 1), np.log(ERASED_ASPECT)))
        size = np.sqrt(np.column_stack([area * aspect, area / aspect])).round()
        fits = (size < side).all(axis=1)
        sizes[pending[fits]] = size[fits]
        pending = pending[~fits]
    return sizes


def _generator(seed: int, stream: Stream, epoch: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(stream), epoch)))
