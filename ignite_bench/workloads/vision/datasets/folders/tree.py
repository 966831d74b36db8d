"""One pass over the files below a folder, after which masks and nested copies are set aside."""

import filecmp
import os
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ignite_bench.common import units
from ignite_bench.workloads.vision.datasets.dataset import Reading
from ignite_bench.workloads.vision.datasets.files import IMAGE_ENDINGS, UNREAD_ENDINGS, entries
from ignite_bench.workloads.vision.datasets.names import IMAGE_WORDS, MASK_WORDS, split_of, words

Folder = tuple[str, ...]  # the names on the way from the root

TABLE_ENDINGS = (".csv", ".tsv", ".txt", ".lst", ".list", ".jsonl")
UNREAD_TABLE_ENDINGS = (".json", ".mat", ".xls", ".xlsx", ".ods", ".parquet", ".pkl")
MOST_TABLES_IN_A_FOLDER = 100  # more are one for each image, such as captions or boxes
MASK_FILE = re.compile(r"(.+)[ _.-](mask|seg|segmentation|gt)([ _-]?\d+)?\.\w+", re.IGNORECASE)


@dataclass
class Tree:
    root: Path
    images: dict[Folder, list[str]] = field(default_factory=dict)  # sorted, and never empty
    tables: list[Folder] = field(default_factory=list)  # each ends with its file's name, as in the next
    unread_tables: list[Folder] = field(default_factory=list)
    odd_files: list[str] = field(default_factory=list)  # perhaps images of another kind, or broken links
    empty: list[Folder] = field(default_factory=list)
    forbidden: dict[Folder, OSError] = field(default_factory=dict)
    set_aside: list[str] = field(default_factory=list)  # in words
    _files: dict[Folder, list[str]] = field(default_factory=dict)  # so that a million paths are made only once

    def path(self, folder: Folder) -> Path:
        return self.root.joinpath(*folder)

    def count(self, folders: Iterable[Folder]) -> int:
        return sum(len(self.images[folder]) for folder in folders)

    def files(self, folder: Folder) -> list[str]:
        """Relative to the root."""
        if folder not in self._files:
            prefix = "".join(f"{name}/" for name in folder)
            self._files[folder] = [prefix + name for name in self.images[folder]]
        return self._files[folder]


def scan(root: Path, reading: Reading) -> Tree:
    tree = Tree(root)
    with reading.progress("Listing files") as bar:
        _add_folder(tree, (), (), bar.update)
    for kind, find in (("mask or other annotation", _mask_folders), ("copy", _copies)):
        if folders := find(tree):
            tree.set_aside.append(f"{tree.count(folders):,} images as a {kind}, such as in {'/'.join(folders[0])}")
            tree.images = {folder: tree.images[folder] for folder in sorted(tree.images.keys() - set(folders))}
    _set_aside_mask_files(tree)
    return tree


def _add_folder(tree: Tree, folder: Folder, ancestors: tuple[str, ...], advance: Callable[[int], object]) -> None:
    """Links are followed, but not round a loop."""
    if (real := os.path.realpath(tree.path(folder))) in ancestors:
        return
    try:
        listed = list(entries(tree.path(folder)))
    except PermissionError as error:
        if not folder:
            raise
        tree.forbidden[folder] = error
        return
    advance(len(listed))
    subfolders = sorted(entry.name for entry in listed if entry.is_dir())
    images: list[str] = []
    others: list[str] = []
    for name in sorted(entry.name for entry in listed if not entry.is_dir()):
        (images if name.lower().endswith(IMAGE_ENDINGS) else others).append(name)
    odd = [name for name in others if name.lower().endswith(UNREAD_ENDINGS) or not ("." in name or name.isupper())]
    tree.odd_files += ["/".join((*folder, name)) for name in odd]
    for found, endings in ((tree.tables, TABLE_ENDINGS), (tree.unread_tables, UNREAD_TABLE_ENDINGS)):
        tables = [(*folder, name) for name in others if name.lower().endswith(endings)]
        found += tables if len(tables) <= MOST_TABLES_IN_A_FOLDER else []
    if images:
        tree.images[folder] = images
    elif not subfolders and len(odd) == len(others):
        tree.empty.append(folder)
    for name in subfolders:
        _add_folder(tree, (*folder, name), (*ancestors, real), advance)


def _mask_folders(tree: Tree) -> list[Folder]:
    """masks/ beside images/, or train_masks/ beside train/. Beside no_mask/, a mask/ is a class."""
    children = defaultdict(set)
    for folder in tree.images:
        for depth, name in enumerate(folder):
            children[folder[:depth]].add(name)
    masks = set()
    for parent, names in children.items():
        marked = {name for name in names if any(map(MASK_WORDS.fullmatch, words(name)))}
        pictures = {other for other in names - marked if any(_is_mask_of(name, other) for name in marked)}
        if pictures and all(map(split_of, names - marked - pictures)):  # any other folder would be a class
            masks |= {(*parent, name) for name in marked}
    return [folder for folder in tree.images if any(folder[: depth + 1] in masks for depth in range(len(folder)))]


def _is_mask_of(masks: str, other: str) -> bool:
    rest = set(words(other)) - IMAGE_WORDS
    return rest <= set(words(masks)) and bool(IMAGE_WORDS & set(words(other)) or split_of(other))


def _copies(tree: Tree) -> list[Folder]:
    """Folders with the files of another, whose path they repeat with more folders or in another letter case."""
    originals: dict[object, list[Folder]] = defaultdict(list)
    spellings: dict[Folder, Folder] = {}
    copies = []
    for folder in sorted(tree.images, key=len):
        names = tree.images[folder]
        splits = frozenset(filter(None, map(split_of, folder)))
        alike = originals[folder[-1].casefold() if folder else "", splits, len(names), names[0], names[-1]]
        shorter = alike[: bisect_left(alike, len(folder), key=len)]
        twin = spellings.setdefault(tuple(map(str.casefold, folder)), folder)
        others = shorter if twin == folder else [*shorter, twin]
        if any(_repeats(folder, other) and _has_same_files(tree, folder, other) for other in others):
            copies.append(folder)
        else:
            alike.append(folder)
    return copies


def _repeats(longer: Folder, shorter: Folder) -> bool:
    remaining = map(str.casefold, longer)
    return all(name.casefold() in remaining for name in shorter)


def _has_same_files(tree: Tree, one: Folder, other: Folder) -> bool:
    names = tree.images[one]
    _, differing, unreadable = filecmp.cmpfiles(tree.path(one), tree.path(other), {names[0], names[-1]}, shallow=False)
    return names == tree.images[other] and not differing and not unreadable


def _set_aside_mask_files(tree: Tree) -> None:
    """7_mask.png beside 7.png."""
    masks = 0
    for folder, names in tree.images.items():
        if marked := {name: match[1] for name in names if (match := MASK_FILE.fullmatch(name))}:
            stems = {name.rpartition(".")[0] for name in names}
            tree.images[folder] = [name for name in names if marked.get(name) not in stems]
            masks += len(names) - len(tree.images[folder])
    if masks:
        tree.set_aside.append(f"{units.count(masks, 'mask')} beside their images")
