"""Between maps of (batch, height, width, channels) and their tiles, as (pixel in the tile, tiles, channels)."""

from itertools import product

from torch import Tensor
from torch.nn import functional

TILE = 4
WINDOW = TILE + 2  # what a 3x3 kernel reads for a tile


def count(side: int) -> int:
    return -(-side // TILE)


class Whole:
    """Each map is one tile, and its window is no larger, as the rest would be padding."""

    def cut(self, maps: Tensor) -> Tensor:
        return maps.flatten(1, 2).transpose(0, 1).contiguous()

    def join(self, tiles: Tensor, maps: Tensor) -> None:
        maps.flatten(1, 2).transpose(0, 1).copy_(tiles)

    cut_windows, join_windows = cut, join


class Tiled:
    """Tiles of 4x4, filled up with zeros at the far edges. Their windows overlap."""

    def cut(self, maps: Tensor) -> Tensor:
        return _flat(_grid(_padded(maps, 0), TILE))

    def cut_windows(self, maps: Tensor) -> Tensor:
        return _flat(_grid(_padded(maps, 1), WINDOW))

    def join(self, tiles: Tensor, maps: Tensor) -> None:
        _, height, width, _ = maps.shape
        fits = height % TILE == width % TILE == 0
        canvas = maps if fits else maps.new_empty(_padded_shape(maps, 0))
        grid = _grid(canvas, TILE)
        grid.copy_(tiles.view(grid.shape))
        if not fits:
            maps.copy_(canvas[:, :height, :width])

    def join_windows(self, windows: Tensor, maps: Tensor) -> None:
        """Sums where they overlap: the transpose of `cut_windows`."""
        canvas = maps.new_zeros(_padded_shape(maps, 1))
        grid = _grid(canvas, WINDOW)
        for rows, columns in product((slice(0, TILE), slice(TILE, WINDOW)), repeat=2):  # none overlaps itself
            grid[rows, columns].add_(windows.view(grid.shape)[rows, columns])
        maps.copy_(canvas[:, 1 : maps.shape[1] + 1, 1 : maps.shape[2] + 1])


WHOLE, TILED = Whole(), Tiled()


def _padded_shape(maps: Tensor, margin: int) -> tuple[int, int, int, int]:
    batch, height, width, channels = maps.shape
    return batch, count(height) * TILE + 2 * margin, count(width) * TILE + 2 * margin, channels


def _padded(maps: Tensor, margin: int) -> Tensor:
    below, right = (-side % TILE + margin for side in maps.shape[1:3])
    return functional.pad(maps, (0, 0, margin, right, margin, below)) if below or right else maps


def _grid(maps: Tensor, side: int) -> Tensor:
    """A view of (row in the tile, column in the tile, batch, tile's row, tile's column, channels)."""
    return maps.unfold(1, side, TILE).unfold(2, side, TILE).permute(4, 5, 0, 1, 2, 3)


def _flat(grid: Tensor) -> Tensor:
    return grid.contiguous().view(len(grid) ** 2, -1, grid.shape[5])
