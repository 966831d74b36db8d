"""Which folders are splits."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from ignite_bench.common.errors import DataError
from ignite_bench.workloads.vision.datasets.folders.tree import Folder, Tree
from ignite_bench.workloads.vision.datasets.names import (
    HELD_OUT,
    PLAIN_SPLIT_NAMES,
    TRAINING,
    beside_split,
    one_split,
    split_of,
)

Members = dict[Folder, int | None]  # a split's folders of images, each with the place of the split's name in it


def split_by_folders(tree: Tree) -> dict[str, Members]:
    """By the keys of SPLIT_WORDS. Without split folders, every image is in "train"."""
    splits: dict[str, Members] = defaultdict(dict)
    outside = []
    for split, folder, depth in _walk(tree, list(tree.images), 0):
        if split:
            splits[split][folder] = depth
        else:
            outside.append(folder)
    if not (training := splits.get("train") or splits.get("trainval")):
        return {"train": dict.fromkeys(tree.images)}
    inner = next(iter(training))
    strangers = [folder for folder in outside if folder[:1] != inner[:1]]
    if training[inner] and 2 * tree.count(strangers) > tree.count(training):
        raise DataError(
            f"There are splits in {tree.path(inner[:1])}, and other images in {tree.path(strangers[0][:1])}. "
            "Give the path of the dataset that you mean."
        )
    return splits | {"train": training}


def _walk(tree: Tree, folders: list[Folder], depth: int) -> Iterator[tuple[str | None, Folder, int]]:
    children = defaultdict(list)
    for folder in folders:
        if len(folder) > depth:
            children[folder[depth]].append(folder)
        else:
            yield None, folder, depth
    unnamed = [name for name in children if not split_of(name)]
    has_test = any(split_of(name) in HELD_OUT for name in children)
    is_named = _are_splits(children)
    # As in data_256/ with class folders, beside val_256/.
    if not (is_named or (has_test and len(unnamed) == 1 and len(children[unnamed[0]]) > 1)):
        for below in children.values():
            yield from _walk(tree, below, depth + 1)
        return
    parent = tree.path(next(iter(children.values()))[0][:depth])
    rivals = ([name for name in children if split_of(name) == split] for split in (*TRAINING, *HELD_OUT))
    chosen = {name for names in rivals for name in one_split(names, parent)}
    for name, below in children.items():
        if (split := split_of(name)) and name not in chosen:
            split = "other"
        yield from ((split or (None if is_named else "train"), folder, depth) for folder in below)


def _are_splits(children: Mapping[str, Collection[Folder]]) -> bool:
    """Beside bus/ and car/, a train/ is a class, as is train_station/ or test_tube/ among many."""
    splits = {name: split for name in children if (split := split_of(name))}
    training = [name for name, split in splits.items() if split in TRAINING]
    if not training:
        return False
    plain = {split for name, split in splits.items() if name.lower() in PLAIN_SPLIT_NAMES}
    rests = [beside_split(name) for name in training]
    has_test = any(
        split in HELD_OUT and ([] in rests or beside_split(name) in [[], *rests]) for name, split in splits.items()
    )
    are_most = len(splits) == len(children) or (has_test and 2 * len(splits) >= len(children))
    nested = [name for name, below in children.items() if len(below) > 1]
    holds_the_classes = any(
        name in nested and (name.lower() in PLAIN_SPLIT_NAMES or len(nested) == 1) for name in training
    )
    return are_most or len(plain) > 1 or holds_the_classes
