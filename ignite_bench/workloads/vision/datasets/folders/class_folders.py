"""Which folders are classes, and which only wrap them or divide the download."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from string import ascii_lowercase
from typing import NamedTuple

from ignite_bench.common.errors import DataError
from ignite_bench.common.text import few
from ignite_bench.workloads.vision.datasets.folders.split_folders import Members
from ignite_bench.workloads.vision.datasets.folders.tree import Folder, Tree
from ignite_bench.workloads.vision.datasets.names import COLLECTIONS, PART, PLAIN_SPLIT_NAMES, Classes, are_parts

Paths = dict[Folder, Folder]  # what is left to explain of each folder's path
NEARLY_ALL = 0.95


class ByFolder(NamedTuple):
    classes: dict[Folder, str]
    doubt: str | None = None  # why these may be no classes
    has_subfolders: bool = False


def classes_by_folder(tree: Tree, members: Members, choice: str | None) -> ByFolder | None:
    """None if the images are not divided. `choice` is --labels, if it is folders or subfolders."""
    paths = _without_split(members)
    if choice == "subfolders":
        return ByFolder({folder: path[-1] for folder, path in paths.items() if path})
    while (groups := _by_first_name(paths)) and 2 * tree.count(f for f in paths if not paths[f]) <= tree.count(paths):
        if len(groups) > 1 and choice:
            break
        if _is_alphabet(groups):
            return ByFolder({folder: "/".join(path[1:]) for folder, path in paths.items() if path})
        if not (wrappers := _wrappers(tree, groups, members)):
            break
        paths = {folder: path[1:] for name in wrappers for folder, path in groups[name].items()}
    else:
        return None
    classes = {folder: name for name, group in groups.items() for folder in group}
    if choice or not (doubt := _doubt(tree, groups, members)):
        _check_none_is_missing(tree, {_parent(folder, paths[folder], members[folder]) for folder in classes})
        return ByFolder(classes, has_subfolders=not choice and any(len(group) > 1 for group in groups.values()))
    return ByFolder(classes, doubt)


def held_out_classes(tree: Tree, members: Members, classes: Classes, innermost: bool) -> dict[Folder, int]:
    """By the name in each path that the training set has as a class. Empty if there is none."""
    found, paths = {}, _without_split(members)
    for folder, path in paths.items():
        names = path[-1:] if innermost else (*path, *("/".join(path[start:]) for start in range(len(path))))
        if known := [number for name in names if (number := classes.find(name)) is not None]:
            found[folder] = known[0]
    depth = min((len(paths[folder]) for folder in found), default=None)
    for folder in paths.keys() - found.keys():
        if depth is not None and len(paths[folder]) >= depth:
            raise DataError(f"{tree.path(folder)} is not a class of the training set. Rename or remove it.")
    return found


def _without_split(members: Members) -> Paths:
    return {folder: folder if at is None else folder[:at] + folder[at + 1 :] for folder, at in members.items()}


def _by_first_name(paths: Paths) -> dict[str, Paths]:
    groups: dict[str, Paths] = defaultdict(dict)
    for folder, path in paths.items():
        if path:
            groups[path[0]][folder] = path
    return groups


def _is_alphabet(groups: Mapping[str, Paths]) -> bool:
    """a/abbey/ and b/bakery/."""
    paths = [path for group in groups.values() for path in group.values()]
    is_indexed = all(
        len(path) > 1 and path[0] in set(ascii_lowercase) and re.match(f"{path[0]}[a-z]", path[1]) for path in paths
    )
    return len(groups) > 1 and is_indexed


def _wrappers(tree: Tree, groups: Mapping[str, Paths], members: Members) -> list[str]:
    """Those to look into, if this level holds no classes."""
    if len(groups) == 1 or (are_parts(groups) and any(len(path) > 1 for g in groups.values() for path in g.values())):
        return list(groups)
    sizes = {name: tree.count(group) for name, group in groups.items()}
    largest = max(sizes, key=lambda name: sizes[name])
    share = sizes[largest] / sum(sizes.values())
    is_only_nest = [name for name, group in groups.items() if len(group) > 1] == [largest]
    is_a_collection = largest.lower() in COLLECTIONS and len(groups[largest]) > 1 and share >= 0.5
    is_nearly_all = is_only_nest and share >= NEARLY_ALL and members[next(iter(groups[largest]))] is None
    return [largest] if is_a_collection or is_nearly_all else []


def _doubt(tree: Tree, groups: Mapping[str, Paths], members: Members) -> str | None:
    stated = f"The folders {few(groups)} in {tree.root} could be classes"
    remedy = "If they are classes, add --labels folders. If not, give the path of the folder that you mean"
    splits = (
        {*PLAIN_SPLIT_NAMES} - {"train", "training"} - ({"valid"} if "invalid" in map(str.lower, groups) else set())
    )
    for name in groups:
        if name.lower() in (*splits, *COLLECTIONS) or PART.search(name):
            return f"{stated}, but {name} looks like a split or a part of the dataset. {remedy}, or --labels TABLE."
    if all(_is_shard(name, tree.images[folder]) for name, group in groups.items() for folder in group):
        return f"{stated}, or shards, as each is named by how its files' names begin. {remedy}, or --labels TABLE."
    inner = [{path[-1] for path in group.values() if len(path) > 1} for group in groups.values()]
    nested = [names for names in inner if len(names) > 1 and not are_parts(names)]
    recurring = [name for name, times in Counter(name for names in nested for name in names).items() if times > 1]
    repeated = sorted(groups.keys() & set().union(*nested))
    # Directly below train/, folders are classes whatever they hold, as for torchvision's ImageFolder.
    is_below_split = all(
        (at := members[folder]) is not None and len(folder) - at > len(path)
        for group in groups.values()
        for folder, path in group.items()
    )
    if recurring or repeated or (nested and not is_below_split):
        names = few(sorted(recurring or repeated or nested[0]))
        return f"{stated}, and so could {names} within them. {remedy}, or add --labels subfolders for the inner ones."
    return None


def _is_shard(name: str, files: list[str]) -> bool:
    """3f/3fa9c1.jpg, or 01000/01234.png."""
    start = name.removesuffix("000") if len(name) > 4 else name
    form = re.compile(rf"{re.escape(start)}[0-9a-f]{{3,}}\.\w+")
    is_telling = len(name) > 1 or not all(file.partition(".")[0].isdecimal() for file in files)
    return bool(re.fullmatch("[0-9a-f]+", name)) and is_telling and all(map(form.fullmatch, files))


def _parent(folder: Folder, path: Folder, split_at: int | None) -> Folder:
    """The folder that holds the class folders, of which `path` starts with one."""
    depth = len(folder) - len(path)
    return folder[: depth - (split_at is not None and split_at >= depth)]


def _check_none_is_missing(tree: Tree, parents: set[Folder]) -> None:
    for folder in tree.empty:
        if folder[:-1] in parents:
            raise DataError(f"The class folder {tree.path(folder)} has no images. Fill or remove it.")
    for folder, error in tree.forbidden.items():
        if any(folder[:depth] in parents for depth in range(len(folder))):
            raise error
