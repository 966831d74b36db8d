"""What the name of a folder, file or column says about it."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ignite_bench.common.errors import DataError
from ignite_bench.common.text import few

_OF_WHOM = "([xy]|[a-z]*mnist|cifar|svhn|imagenet|coco|voc|data|images?|imgs?)?"  # as in mnisttest
_OF_WHAT = "(set|data|list|labels?|images?)?"
SPLIT_WORDS = {
    "train": f"{_OF_WHOM}train(ing)?{_OF_WHAT}",
    "trainval": "trainval",
    "val": f"{_OF_WHOM}(val(id(ation)?)?|dev){_OF_WHAT}",
    "test": f"{_OF_WHOM}(test(ing)?|eval(uation)?){_OF_WHAT}",
    "other": "extra|pred(ict(ions?)?)?|unlabell?ed",
}
MIXED_SPLITS = {frozenset({"train", "val"}): "trainval", frozenset({"train", "other"}): "other"}
TRAINING, HELD_OUT = ("train", "trainval"), ("val", "test")  # of each pair, the first that exists is used
PLAIN_SPLIT_NAMES = ("train", "training", "val", "valid", "validation", "test", "testing")

IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "input", "inputs", "photos", "rgb", "frames"}
MASK_WORDS = re.compile(
    "masks?|seg(s|mentations?)?|annotations?|anns?|labels?|gt|ground|truth|trimaps?|depths?|thumb(nail)?s"
)
COLLECTIONS = ("images", "imgs", "img", "jpegimages", "data", "dataset")  # no class is called so
PART = re.compile(
    "(?<![a-z])(part|shard|batch|chunk|fold|split|(sub)?set|vol(ume)?|folder|dir|images?|imgs?|data|archive)"
    "([ _.-]*[0-9]+|[ _.-][a-z]$)",
    re.IGNORECASE,
)
LABEL_COLUMN = re.compile(
    "((fine|coarse|true|image|noisy)?(labels?|class|category|target|species|breed)(s|id|idx|index|name|number)?"
    "|cls|dx|diagnosis)"
)
SPLIT_COLUMN = re.compile("(data)?split(name)?|(sub|data)?set|partition|usage|phase")
IMAGE_COLUMN = re.compile(".*(image|img|photo|picture|file|path|name).*")
ID_COLUMN = re.compile("id(code)?")
NO_LABEL_WORD = re.compile("width|height|size|roi|b?box|k?fold|captions?|text|tags|url|licen[cs]e|[xywh](min|max)?")
CLASS_THEN_NUMBER = re.compile(r"([^\W\d_](?:[^\W\d]|[ -])+?)[ ._-]*\(?\d+\)?\.\w+")
# Cameras and programs start their files with these.
NO_CLASSES = re.compile("im(age|g)?s?|dsc[a-z]?|dji|gopr|pxl|pic(ture)?|photo|frame|file|sample|scan|screenshot|aug|id")


def words(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def letters(name: str) -> str:
    return "".join(words(name))


@lru_cache(maxsize=4096)
def split_of(name: str) -> str | None:
    """A key of SPLIT_WORDS, for names such as seg_train, Test.csv, val2017 or MNIST's t10k."""
    found = words(name.replace("t10k", "test"))
    splits = frozenset(split for split, form in SPLIT_WORDS.items() if any(re.fullmatch(form, w) for w in found))
    return next(iter(splits)) if len(splits) == 1 else MIXED_SPLITS.get(splits)


def first_split(names: Iterable[str]) -> str | None:
    return next(filter(None, map(split_of, names)), None)


def beside_split(name: str) -> list[str]:
    """Its other words."""
    return [word for word in words(name) if not split_of(word)]


def are_parts(names: Collection[str]) -> bool:
    """Whether they differ only in the number of a part, as images_part_1 and images_part_2 do."""
    return any(map(PART.search, names)) and len({PART.sub(r"\1", name).lower() for name in names}) == 1


def composed(name: str) -> str:
    """macOS stores an accent as a character of its own, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def tidy(text: str) -> str:
    """With plain letters and single spaces."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def comparable(name: str) -> str:
    """Without what saving a table may change: letter case, and a whole number's leading zeros or decimals."""
    name = tidy(name).casefold()
    return (name.removesuffix(".0").lstrip("0") or "0") if name.removesuffix(".0").isdecimal() else name


def one_split(names: list[str], place: Path) -> list[str]:
    """Of those that name one split: train/ rather than train_small/, and train_1/ together with train_2/."""
    if plain := [name for name in PLAIN_SPLIT_NAMES if name in map(str.lower, names)]:
        return [next(name for name in names if name.lower() == plain[0])]
    if len(set(map(letters, names))) > 1:
        raise DataError(
            f"Each of {few(names)} in {place} could be the {split_of(names[0])} split. "
            f"Rename the one that you mean to {split_of(names[0])}, or give its path."
        )
    return names


class Classes:
    """In the order of their names, numerically if all are numbers."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = sorted(set(names))
        if all(name.isdecimal() for name in self.names):
            self.names.sort(key=int)
        self._exact = {composed(name): number for number, name in enumerate(self.names)}
        spellings = Counter(map(comparable, self.names))  # a and A may be two classes
        self._loose = {key: n for n, name in enumerate(self.names) if spellings[key := comparable(name)] == 1}

    def __len__(self) -> int:
        return len(self.names)

    def find(self, name: str) -> int | None:
        return self._exact.get(composed(name), self._loose.get(comparable(name)))

    def numbers(self, names: Sequence[str]) -> NDArray[np.int64]:
        known = {name: self.find(name) for name in set(names)}
        return np.array([known[name] for name in names], np.int64)


def classes_in_names(files: Sequence[str]) -> dict[str, str] | None:
    """Only if every name has one, and every class several images."""
    found = {}
    for file in files:
        if not (match := CLASS_THEN_NUMBER.fullmatch(file.rpartition("/")[2])):
            return None
        found[file] = match[1]
    sizes = Counter(found.values())
    is_generic = any(NO_CLASSES.fullmatch(word) for name in sizes for word in words(name)) or all(map(split_of, sizes))
    return None if is_generic or min(sizes.values(), default=0) < 2 else found
