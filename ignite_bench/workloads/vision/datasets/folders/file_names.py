"""Classes that stand in the files' names, as in cat.12.jpg or great_pyrenees_7.jpg."""

import re
from collections import Counter
from collections.abc import Sequence

from ignite_bench.workloads.vision.datasets.names import split_of, words

CLASS_THEN_NUMBER = re.compile(r"([^\W\d_](?:[^\W\d]|[ -])+?)[ ._-]*\(?\d+\)?\.\w+")
# Cameras and programs start their files with these.
NO_CLASSES = re.compile("im(age|g)?s?|dsc[a-z]?|dji|gopr|pxl|pic(ture)?|photo|frame|file|sample|scan|screenshot|aug|id")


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
