import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import read, write_cifar
from torchvision import datasets

from ignite_bench import DataError

PIXELS = np.zeros((2, 3072), np.uint8)


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_the_layout_is_recognised_in_the_folder_or_below_it(name, protocol):
    written = write_cifar(Path("parent/any name"), name, protocol=protocol)
    for path in ("parent", "parent/any name"):
        data = read(path)
        assert (data.name, data.num_classes, len(data.train)) == (name, int(name[5:]), 10)
        assert np.array_equal(np.concatenate([data.train.images, data.test.images]), written.images)
        assert np.array_equal(np.concatenate([data.train.labels, data.test.labels]), written.labels)


@pytest.mark.parametrize(("name", "reference"), [("cifar10", datasets.CIFAR10), ("cifar100", datasets.CIFAR100)])
def test_real_files_read_as_torchvision_reads_them(name, reference, real_cifar, monkeypatch):
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)  # the subsets have other checksums
    data = read(real_cifar[name])
    for split, is_train in ((data.train, True), (data.test, False)):
        expected = reference(real_cifar[name].parent, train=is_train)
        assert np.array_equal(split.images, expected.data)
        assert split.labels.tolist() == expected.targets


def test_the_fingerprint_follows_the_content_not_the_files():
    folders = [write_cifar(Path(f"p{p}"), "cifar100", protocol=p).folder for p in (2, 5)]
    assert read(folders[0]).describe() == read(folders[1]).describe()
    content = pickle.loads((folders[1] / "test").read_bytes())
    content["fine_labels"][0] ^= 1
    (folders[1] / "test").write_bytes(pickle.dumps(content))
    assert read(folders[0]).describe()["fingerprint"] != read(folders[1]).describe()["fingerprint"]


def test_two_datasets_in_one_folder_need_a_choice():
    for name in ("cifar10", "cifar100"):
        write_cifar(Path("both", name), name)
    with pytest.raises(DataError, match="Choose with --dataset"):
        read("both")
    assert read("both", dataset="cifar10").name == "cifar10"
    with pytest.raises(DataError, match="there is only cifar100"):
        read("both/cifar100", dataset="cifar10")


def test_a_missing_training_file_is_a_warning_and_a_missing_test_file_an_error():
    folder = write_cifar(Path("data"), "cifar10").folder
    (folder / "data_batch_3").unlink()
    assert "data_batch_3" in read(folder).notices[0]["text"]
    (folder / "test_batch").unlink()
    with pytest.raises(DataError, match=r"lacks .*test_batch"):
        read(folder)


def test_a_pickle_cannot_run_code():
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("evidence",)

    folder = write_cifar(Path("data"), "cifar100").folder
    (folder / "train").write_bytes(pickle.dumps({"data": MakesAFolder()}))
    with pytest.raises(DataError, match="never runs code"):
        read(folder)
    assert not Path("evidence").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([1, 2], "does not hold a dictionary"),
        ({"data": PIXELS}, "no entry 'fine_labels'"),
        ({"data": PIXELS[:, :100], "fine_labels": [0, 1]}, "not uint8 of shape"),
        ({"data": PIXELS.astype(object), "fine_labels": [0, 1]}, "not numbers"),
        ({"data": [PIXELS[0], PIXELS[1, :9]], "fine_labels": [0, 1]}, "rows differ in length"),
        ({"data": PIXELS, "fine_labels": [0]}, "2 images and labels of shape"),
        ({"data": PIXELS, "fine_labels": [0, 100]}, "the label 100 is outside 0 to 99"),
        ({"data": PIXELS, "fine_labels": [0.5, 1]}, "not whole numbers"),
    ],
)
def test_a_wrong_file_is_named_with_the_cause(content, cause):
    folder = write_cifar(Path("data"), "cifar100").folder
    (folder / "train").write_bytes(pickle.dumps(content))
    with pytest.raises(DataError, match=f"train.*{cause}"):
        read(folder)


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    folder = write_cifar(tmp_path_factory.mktemp("damaged"), "cifar100", train=1, protocol=4).folder
    return folder, (folder / "train").read_bytes()


@given(fraction=st.floats(0, 0.999))
def test_a_truncated_file_is_refused(intact, fraction):
    folder, content = intact
    (folder / "train").write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(DataError, match="intact copy"):
        read(folder)


def test_a_folder_without_a_dataset_says_what_was_looked_for():
    Path("empty").mkdir()
    with pytest.raises(DataError, match=r"Looked for .*data_batch_1"):
        read("empty")
