"""What a worker does to one image, with torchvision's functions and a row of the plan in place of random state."""

import math
import random
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate
from torchvision.transforms import functional

from ignite_bench.workloads.vision.datasets.dataset import Source
from ignite_bench.workloads.vision.datasets.images import open_image
from ignite_bench.workloads.vision.pipelines.plan import Choices, Preprocessing

# torchvision's RandomResizedCrop
CROP_AREA = (0.08, 1.0)
CROP_ASPECT = (3 / 4, 4 / 3)
CROP_ATTEMPTS = 10
EVALUATION_ZOOM = 256 / 224

Pixels = NDArray[np.uint8]  # (height, width, 3)


@dataclass(frozen=True)
class PadAndCrop:
    recipe: Preprocessing
    image_size: int

    def __call__(self, source: Source, row: list[int]) -> Tensor:
        choices, padding = Choices(*row), self.recipe.padding
        image = open_image(source)
        side = image.width
        image = functional.pad(image, padding, padding_mode=self.recipe.padding_mode)
        image = functional.crop(image, padding + choices.shift_down, padding + choices.shift_right, side, side)
        if choices.flip:
            image = functional.hflip(image)
        tensor = _normalised(image, self.recipe)
        if choices.erase_height:
            box = (choices.erase_top, choices.erase_left, choices.erase_height, choices.erase_width)
            tensor = functional.erase(tensor, *box, v=0)
        if self.image_size != side:
            tensor = functional.resize(tensor, [self.image_size, self.image_size])
        return tensor


@dataclass(frozen=True, kw_only=True)
class PhotoCrop:
    recipe: Preprocessing
    image_size: int
    training: bool
    as_uint8: bool  # (height, width, 3), and left for the device to normalise
    fast_crops: bool

    def __call__(self, source: Source, row: list[int]) -> Tensor:
        size = [self.image_size, self.image_size]
        if self.training:
            draws = random.Random(row[1])
            crop = _random_crop(source, draws, stop_below=self.fast_crops)
            pixels = (_resized_by_torch if self.fast_crops else _resized_by_pillow)(crop, size, draws.random() < 0.5)
        else:
            zoomed = functional.resize(open_image(source), round(self.image_size * EVALUATION_ZOOM))
            pixels = np.array(functional.center_crop(zoomed, size))
        return torch.from_numpy(pixels) if self.as_uint8 else _normalised(pixels, self.recipe)


def _random_crop(source: Source, draws: random.Random, stop_below: bool) -> Image.Image:
    box: list[int] = []

    def choose(height: int, width: int) -> int:
        box.extend(random_box(height, width, draws))
        return box[0] + box[2]

    image = open_image(source, choose if stop_below else None)
    top, left, height, width = box or random_box(image.height, image.width, draws)
    return image.crop((left, top, left + width, top + height))


def _resized_by_pillow(image: Image.Image, size: list[int], flip: bool) -> Pixels:
    image = functional.resize(image, size)
    return np.array(functional.hflip(image) if flip else image)


def _resized_by_torch(image: Image.Image, size: list[int], flip: bool) -> Pixels:
    """The same filter in vector instructions, with fewer bits for its weights."""
    pixels = torch.from_numpy(np.array(functional.hflip(image) if flip else image))
    resized = interpolate(pixels[None].permute(0, 3, 1, 2), size, mode="bilinear", antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def random_box(height: int, width: int, draws: random.Random) -> tuple[int, int, int, int]:
    """Top, left, height and width. If no attempt fits, the largest central box with an allowed aspect."""
    narrowest, widest = CROP_ASPECT
    for _ in range(CROP_ATTEMPTS):
        area = height * width * draws.uniform(*CROP_AREA)
        aspect = narrowest * (widest / narrowest) ** draws.random()
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            return draws.randint(0, height - rows), draws.randint(0, width - columns), rows, columns
    rows, columns = min(height, round(width / narrowest)), min(width, round(height * widest))
    return (height - rows) // 2, (width - columns) // 2, rows, columns


def _normalised(image: Image.Image | Pixels, recipe: Preprocessing) -> Tensor:
    tensor: Tensor = functional.normalize(functional.to_tensor(image), recipe.mean, recipe.std)
    return tensor
