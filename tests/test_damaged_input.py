"""Seeded damage to whatever we read. Only our own errors may come out."""

import copy
import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import result
from support import read, write_cifar, write_photos

from ignite_bench import BenchError, ConfigError, DataError, ResultFileError, compare, load
from ignite_bench.cli.commands import COMMANDS
from ignite_bench.cli.main import parse
from ignite_bench.options.config import OPTIONS
from ignite_bench.reports import html, markdown, writing

FLAGS = [f"--{name}" for name in {**OPTIONS, **{n: 0 for c in COMMANDS.values() for n in c.own_options}}]
VALUES = ["1", "0", "-1", "1,2", "true,false", ",", "", "1e999", "--", "-", "fp32,amp", "\0", "\udc80", "~nobody/x"]
EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 8), st.binary(max_size=8)), min_size=1, max_size=3)
ODD_VALUES = [None, True, -1, 0, 1.5, 1e308, 10**400, float("nan"), "", "x", "\ud800", [], [None], {}, {"name": []}]


def edited(content, edits, reach=None):
    """Each edit replaces a few bytes, within the first `reach` or as many at the end."""
    for place, removed, inserted in edits:
        start = int(place * len(content)) if reach is None else int((2 * place - 1) * reach) % len(content)
        content = content[:start] + inserted + content[start + removed :]
    return content


@settings(max_examples=400)
@given(st.sampled_from(list(COMMANDS)), st.lists(st.sampled_from(FLAGS + 4 * VALUES) | st.text(max_size=4), max_size=5))
def test_the_argument_parser(command, words):
    with suppress(ConfigError):
        assert callable(parse([command, *words]).execute)


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    root = tmp_path_factory.mktemp("intact")
    write_cifar(root / "pickled", "cifar100", train=3, test=2)
    (root / "binary").mkdir()
    for name in ("train.bin", "test.bin"):
        (root / "binary" / name).write_bytes(np.ones((2, 3074), np.uint8).tobytes())
    for name in ("kaggle", "tiny"):
        write_photos(root / name / "train", per_class=1)
        shutil.copytree(root / name / "train/cat", root / name / ("val" if name == "kaggle" else "val/images"))
    (root / "kaggle/LOC_val_solution.csv").write_text("ImageId,PredictionString\n0,cat 1 2 3 4\n")
    (root / "tiny/val/val_annotations.txt").write_text("0.jpg\tdog\t1\t2\t3\t4\n")
    return root


@pytest.mark.parametrize(
    "file", ["pickled/train", "binary/train.bin", "kaggle/LOC_val_solution.csv", "tiny/val/val_annotations.txt"]
)
@settings(max_examples=150)
@given(edits=EDITS)
def test_the_dataset_readers(file, edits, datasets):
    path, folder = datasets / file, datasets / Path(file).parts[0]
    intact = path.read_bytes()
    assert len(read(folder).test) > 0
    path.write_bytes(edited(intact, edits, reach=250))
    try:
        with suppress(DataError):
            assert read(folder).highest_label < 100
    finally:
        path.write_bytes(intact)


def rich_result():
    extras = {"restarts": [{}], "phases": {"data": 1.0}, "ranks": [{"host": "a"}], "given_options": {"lr": 1}}
    extras["sweep"] = {"id": "a", "position": 0, "repeat": 0, "repeats": 2, "setting": {"lr": 1}}
    return result(100, fields=extras | {"diagnosis": {"verdict": "v", "findings": ["f"]}}).to_dict()


def places_in(value, path=()):
    members = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    return [place for key, member in members for place in [(*path, key), *places_in(member, (*path, key))]]


RICH = rich_result()


def use_fully(content, with_charts=False):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(content)
        try:
            damaged = load(file.name)
        except ResultFileError as error:
            assert file.name in str(error)  # noqa: PT017
            return
    for comparison in (
        compare(damaged, result(50)),
        compare(result(50), [damaged, result(60, fields={"sweep": RICH["sweep"]})]),
    ):
        for text in (str(comparison), markdown.document(comparison), writing.as_csv(comparison)):
            assert text.encode()
        with suppress(BenchError):
            assert comparison.check(5).exit_code in (0, 3, 4)
    assert not with_charts or html.document(comparison).encode()


def with_value(place, value):
    content = holder = copy.deepcopy(RICH)
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = value
    if value == "absent":
        del holder[place[-1]]
    return json.dumps(content).encode()


@settings(max_examples=500)
@given(st.sampled_from(places_in(RICH)), st.sampled_from([*ODD_VALUES, "absent"]))
def test_a_result_with_a_wrong_value(place, value):
    use_fully(with_value(place, value))


@given(EDITS)
def test_a_result_with_wrong_bytes(edits):
    use_fully(edited(json.dumps(RICH).encode(), edits))
