"""What the name of a folder, file or column says about it."""

import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache

_OF_WHAT = "(set|data|list|labels?|images?)?"
SPLIT_WORDS = {
    "train": f"train(ing)?{_OF_WHAT}",
    "trainval": "trainval",
    "val": f"(val(id(ation)?)?|dev){_OF_WHAT}",
    "test": f"(test(ing)?|eval(uation)?){_OF_WHAT}",
    "other": "extra|pred(ict(ions?)?)?|unlabell?ed",
}
MIXED_SPLITS = {frozenset({"train", "val"}): "trainval", frozenset({"train", "other"}): "other"}
TRAINING, HELD_OUT = ("train", "trainval"), ("val", "test")  # of each pair, the first that exists is used
PLAIN_SPLIT_NAMES = ("train", "training", "val", "valid", "validation", "test", "testing")

IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "input", "inputs", "photos", "rgb", "frames"}
MASK_WORDS = re.compile("masks?|seg(s|mentations?)?|annotations?|anns?|labels?|gt|truth|trimaps?|depths?|thumb(nail)?s")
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
IMAGE_COLUMN = re.compile(".*(image|img|file|path|name).*|id(code)?")
NO_LABEL_COLUMN = re.compile(".*(width|height|size|roi|box|fold|caption|text|tags|url|licen[cs]e).*|[xywh](min|max)?")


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


def are_parts(names: Collection[str]) -> bool:
    """Whether they differ only in the number of a part, as images_part_1 and images_part_2 do."""
    return any(map(PART.search, names)) and len({PART.sub(r"\1", name).lower() for name in names}) == 1


def composed(name: str) -> str:
    """macOS stores an accent as a character of its own, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def comparable(name: str) -> str:
    """Without what saving a table may change: letter case, and a whole number's leading zeros or decimals."""
    name = composed(name).casefold()
    return (name.removesuffix(".0").lstrip("0") or "0") if name.removesuffix(".0").isdecimal() else name
