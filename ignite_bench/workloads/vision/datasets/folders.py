"""Images in one folder per class, as ImageNet is kept."""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

import numpy as np

from ignite_bench.common.errors import DataError
from ignite_bench.results.notices import notice
from ignite_bench.workloads.vision.datasets.dataset import Dataset, FileSplit
from ignite_bench.workloads.vision.datasets.label_files import comparable, read_labels
from ignite_bench.workloads.vision.datasets.listing import entries, has_an_image, images_below, is_image, subfolders

TRAIN_NAMES = ("train", "training")
VALIDATION_NAMES = ("val", "valid", "validation")
TEST_NAMES = (*VALIDATION_NAMES, "test", "testing")  # the first that exists is used
LIKE_A_SPLIT = r"(.*[^a-z])?(train(ing)?|val(id(ation)?)?|test(ing)?)([^a-z].*|set|data)?"
KAGGLE_IMAGENET = ("ILSVRC", "Data", "CLS-LOC")


def holds_class_folders(root: Path) -> bool:
    """Either train/CLASS/..., or at least two classes with images in them."""
    if train := _train_split(root):
        return any(images_below(train))
    return len(list(islice(_with_images(root), 2))) == 2 and _has_a_class(root)


def read_class_folders(root: Path, needs_test_labels: bool) -> Dataset:
    train_folder = _train_split(root)
    test_folder = _child_named(root, TEST_NAMES) if train_folder else None
    names = subfolders(train_folder or root)
    if len(names) < 2:
        raise DataError(f"{train_folder} has fewer than two class folders. Put each class's images in a folder.")
    classes = {comparable(name): label for label, name in enumerate(names)}
    passed_over: list[str] = []
    train = _index_by_class(train_folder or root, classes, passed_over)
    if len(empty := np.setdiff1d(np.arange(len(names)), train.labels)):
        raise DataError(f"The class folder {train.folder / names[empty[0]]} has no images. Fill or remove it.")
    test, notices = train.select(np.zeros(0, np.int64)), []
    if test_folder and any(comparable(name) in classes for name in subfolders(test_folder)):
        test = _index_by_class(test_folder, classes, passed_over)
    elif test_folder:
        try:
            test = _index_by_label_file(test_folder, classes, passed_over)
        except DataError as error:
            # A test/ without labels is usual, as in Kaggle's competitions.
            if needs_test_labels and test_folder.name.lower() in VALIDATION_NAMES:
                raise DataError(f"{error} Or use --evaluate none.") from error
            notices.append(notice("test_split_unused", folder=str(test_folder), cause=str(error)))
    if passed_over:
        notices.append(notice("files_passed_over", files=len(passed_over), example=min(passed_over)))
    return Dataset(
        name="folders", format="class folders", num_classes=len(names), train=train, test=test, notices=tuple(notices)
    )


def _train_split(root: Path) -> Path | None:
    """Beside bus/ and car/, a train/ without subfolders is a class."""
    train = _child_named(root, TRAIN_NAMES)
    return None if train and not subfolders(train) and _has_a_class(root) else train


def _with_images(root: Path) -> Iterator[str]:
    readable = (name for name in subfolders(root) if os.access(root / name, os.R_OK | os.X_OK))
    return (name for name in readable if has_an_image(root / name))


def _has_a_class(root: Path) -> bool:
    """train2017/ and val2017/ are not two classes."""
    return any(not re.fullmatch(LIKE_A_SPLIT, name.lower()) for name in _with_images(root))


def _index_by_label_file(folder: Path, classes: Mapping[str, int], passed_over: list[str]) -> FileSplit:
    if not (label_file := _find_label_file(folder)):
        raise DataError(
            f"The images in {folder} have no labels: it has none of the training set's class folders, and no label "
            "file such as val_annotations.txt or LOC_val_solution.csv is in or beside it. Add one."
        )
    names = list(images_below(folder, passed_over=passed_over))
    # In the order that class folders would give.
    labelled = sorted(zip(read_labels(label_file, names, classes), names, strict=True))
    return FileSplit(folder, [name for _, name in labelled], np.array([label for label, _ in labelled], np.int64))


def _find_label_file(split: Path) -> Path | None:
    root = split.absolute().parent
    places = [split, root, *([root.parents[2]] if root.parts[-3:] == KAGGLE_IMAGENET else [])]
    word = "val" if split.name.lower() in VALIDATION_NAMES else "test"
    for place in places:
        names = sorted(entry.name for entry in entries(place) if entry.name.lower().endswith((".txt", ".csv", ".tsv")))
        words = (word, "label", "annotation") if place is split else (word,)
        if found := [name for name in names if any(word in name.lower() for word in words)]:
            if len(found) > 1:
                raise DataError(f"Both {place / found[0]} and {found[1]} could hold the labels. Move one away.")
            return place / found[0]
    return None


def _index_by_class(folder: Path, classes: Mapping[str, int], passed_over: list[str]) -> FileSplit:
    passed_over += [entry.path for entry in entries(folder) if is_image(entry) or not Path(entry).exists()]
    names: list[str] = []
    labels, counts = [], []
    for name in subfolders(folder):
        if found := sorted(images_below(folder / name, f"{name}/", passed_over)):
            if comparable(name) not in classes:
                raise DataError(f"{folder / name} is not a class of the training set. Rename or remove it.")
            names += found
            labels.append(classes[comparable(name)])
            counts.append(len(found))
    return FileSplit(folder, names, np.repeat(np.array(labels, np.int64), np.array(counts, np.int64)))


def _child_named(root: Path, names: tuple[str, ...]) -> Path | None:
    by_lower_case = {name.lower(): root / name for name in subfolders(root)}
    return next((by_lower_case[name] for name in names if name in by_lower_case), None)
