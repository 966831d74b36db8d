"""Listing folders, without the clutter that editors and operating systems leave in them."""

import os
from collections.abc import Iterator
from pathlib import Path

IMAGE_ENDINGS = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".gif")
UNREAD_ENDINGS = (".avif", ".heic", ".heif", ".jxl", ".jp2", ".dcm")
CLUTTER = (".", "__MACOSX", "__pycache__", "@eaDir", "lost+found", "Thumbs.db", "desktop.ini")


def entries(folder: Path | str) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        yield from (entry for entry in found if not entry.name.startswith(CLUTTER))


def subfolders(folder: Path) -> list[str]:
    names = sorted(entry.name for entry in entries(folder) if entry.is_dir())
    return sorted(names, key=int) if all(name.isdecimal() for name in names) else names


def images_below(
    folder: Path | str, prefix: str = "", passed_over: list[str] | None = None, _ancestors: tuple[str, ...] = ()
) -> Iterator[str]:
    """Paths relative to `folder`, after `prefix`, in no order. Links are followed, but not round a loop.

    Files that may be images of another kind are added to `passed_over`.
    """
    if (real := os.path.realpath(folder)) in _ancestors:
        return
    for entry in entries(folder):
        if entry.is_dir():
            yield from images_below(entry.path, f"{prefix}{entry.name}/", passed_over, (*_ancestors, real))
        elif is_image(entry):
            yield prefix + entry.name
        elif passed_over is not None and ("." not in entry.name or entry.name.lower().endswith(UNREAD_ENDINGS)):
            passed_over.append(entry.path)


def is_image(entry: os.DirEntry[str]) -> bool:
    return entry.name.lower().endswith(IMAGE_ENDINGS)


def has_an_image(folder: Path) -> bool:
    """Directly in it, or directly in images/ as in Tiny-ImageNet."""
    return any(any(map(is_image, entries(place))) for place in (folder, folder / "images") if place.is_dir())
