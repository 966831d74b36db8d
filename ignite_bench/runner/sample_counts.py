"""How many samples a batch of the user's own loop holds, and whether its ranks divide the data."""

import sys
import traceback
from collections.abc import Mapping, Sized
from contextlib import suppress
from typing import Any

import torch

from ignite_bench.common.errors import ConfigError

LIST_OF_SAMPLES = -1, 0
ASK = "Pass batch_size=, a function that counts a batch."


class SampleCounter:
    """The first batch shows where a batch has the size that the loader announces. Later ones are read at that place."""

    def __init__(self, loader: object) -> None:
        self._announced = announced_batch_size(loader)
        self._first_size = min(self._announced or 0, length_of(getattr(loader, "dataset", None)) or sys.maxsize)
        self._first_size = min(
            self._first_size, length_of(getattr(getattr(loader, "batch_sampler", None), "sampler", None)) or sys.maxsize
        )
        self._place: tuple[int, int] | None = None  # a member of the batch, and its dimension

    def __call__(self, batch: Any) -> int:
        if self._place is None:
            is_list = isinstance(batch, list) and len(batch) > 3 and all(map(_is_an_image, batch))
            if is_list and len(batch) != self._first_size:
                raise ConfigError(
                    "The batch looks like a list of single images. Pass batch_size=, a function such as len."
                )
            self._place = LIST_OF_SAMPLES if is_list else self._find_place(_shapes(batch, bool(self._announced)))
        if self._place == LIST_OF_SAMPLES:
            return len(batch)
        shapes = _shapes(batch, bool(self._announced))
        member, dimension = self._place
        if member >= len(shapes) or dimension >= len(shapes[member]):
            raise ConfigError(f"A batch is laid out unlike the first. {ASK}")
        size = int(shapes[member][dimension])
        if self._announced and size > self._announced:
            raise ConfigError(
                f"A batch seems to hold {size} samples, and the loader's batch size is {self._announced}. {ASK}"
            )
        return size

    def _find_place(self, shapes: list[tuple[int, ...]]) -> tuple[int, int]:
        if not shapes:
            raise ConfigError(f"Found no tensor in the batch to count samples by. {ASK}")
        first, places = shapes[0], [(member, dimension) for dimension in (0, 1) for member in range(len(shapes))]
        if self._announced:
            fitting = [(m, d) for m, d in places if shapes[m][d : d + 1] == (self._first_size,)]
            if not fitting:
                raise ConfigError(
                    f"The loader's batch size is {self._announced}, and the batch's first tensor has the shape "
                    f"{first}. {ASK}"
                )
            # Where a length happens to equal the batch size, a tensor of labels has no second reading.
            return min(fitting, key=lambda place: sum(member == place[0] for member, _ in fitting))
        others = {shape[0] for shape in shapes[1:]}
        if others and first[0] not in others and first[1:2] and first[1] in others and len(first) < 4:
            raise ConfigError(
                f"A batch whose first tensor has the shape {first} may hold {first[0]} samples or {first[1]}. {ASK}"
            )
        return 0, 0


def announced_batch_size(loader: object) -> int | None:
    sizes = (getattr(owner, "batch_size", None) for owner in (loader, getattr(loader, "batch_sampler", None)))
    size = next((each for each in sizes if isinstance(each, int)), None)
    return size if isinstance(loader, torch.utils.data.DataLoader) else None


def check_is_divided(loader: object) -> None:
    """Accelerate and Lightning divide a DataLoader among the ranks, and pass over anything else in silence."""
    if (
        not (torch.distributed.is_available() and torch.distributed.is_initialized())
        or torch.distributed.get_world_size() == 1
    ):
        return
    size, samples = announced_batch_size(loader), length_of(getattr(loader, "dataset", None))
    if not (size and samples and (batches := length_of(loader)) and batches > 1 and batches >= samples // size):
        return
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in traceback.walk_stack(None)}
    if packages & {"lightning", "pytorch_lightning", "lightning_fabric"}:
        raise ConfigError("Lightning cannot divide a recorder among the ranks. Give its loader a DistributedSampler.")
    if getattr(getattr(sys.modules.get("accelerate.state"), "PartialState", None), "_shared_state", None):
        raise ConfigError(
            "Accelerate cannot divide a recorder among the ranks. Use record(accelerator.prepare(loader))."
        )


def _shapes(batch: Any, with_lists: bool) -> list[tuple[int, ...]]:
    """Of its members. One that is a list, such as a detector's images, has only its length."""
    members = batch if isinstance(batch, list | tuple) else batch.values() if isinstance(batch, Mapping) else [batch]
    shapes = []
    for member in members:
        if shape := getattr(member, "shape", None):
            shapes.append(tuple(shape))
        elif with_lists and isinstance(member, list | tuple):
            shapes.append((len(member),))
    return shapes


def _is_an_image(value: Any) -> bool:
    return getattr(value, "ndim", 0) == 3 and len(value) in (1, 3)


def length_of(value: object) -> int | None:
    with suppress(TypeError, NotImplementedError):  # a loader of a stream has the method, and raises
        return len(value) if isinstance(value, Sized) else None
    return None
