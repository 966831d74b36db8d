"""The same CIFAR images in every layout, whole and broken."""

import io
import shutil
import sys
import tarfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import epoch_of, feed_for, read, write_cifar

from ignite_bench import DataError

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def pickles(cifar):
    return cifar.folder


def records(cifar):
    Path("bin").mkdir()
    for name, rows in cifar.files.items():
        coarse = [np.full(len(rows), 7)] if "train" in cifar.files else []
        planes = cifar.images[rows].transpose(0, 3, 1, 2).reshape(len(rows), -1)
        np.column_stack([*coarse, cifar.labels[rows], planes]).astype(np.uint8).tofile(f"bin/{name}.bin")
    return Path("bin")


def packed(folder):
    with tarfile.open("packed.tar.gz", "w:gz") as tar:
        tar.add(folder, "./some/folder")
    shutil.rmtree(folder)
    return Path("packed.tar.gz")


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def parquet(cifar):
    pyarrow, writer = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    folder, column = ("cifar100", "fine_label") if "train" in cifar.files else ("plain_text", "label")
    Path("hub", folder).mkdir(parents=True)
    for split, rows in (("train", slice(0, 100)), ("test", slice(100, None))):
        images = [{"bytes": png(image), "path": None} for image in cifar.images[rows]]
        writer.write_table(
            pyarrow.table({"img": images, column: cifar.labels[rows]}), f"hub/{folder}/{split}-00000-of-00001.parquet"
        )
    return Path("hub")


def class_folders(cifar):
    for index, (image, label) in enumerate(zip(cifar.images, cifar.labels, strict=True)):
        path = Path("pngs", "train" if index < 100 else "test", str(label), f"{index:03}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(png(image))
    return Path("pngs")


LAYOUTS = {
    "pickles": pickles,
    "records": records,
    "pickles in an archive": lambda cifar: packed(pickles(cifar)),
    "records in an archive": lambda cifar: packed(records(cifar)),
    "parquet": parquet,
    "class folders": class_folders,
}


def written(name="cifar100"):
    """Sorted by class, as class folders must be."""
    classes = int(name[5:])
    return write_cifar(Path("flat"), name, 100, 3, labels=np.array([*np.arange(100) * classes // 100, 0, 2, 9]))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_every_layout_gives_the_same_tensors_and_is_not_written_to(name, layout):
    cifar = written(name)
    expected, fingerprint = epoch_of(feed_for(dataset_path="flat", batch_size=50), 1), read("flat").fingerprint
    path = LAYOUTS[layout](cifar)
    before = {file: file.stat().st_mtime_ns for file in [Path(), *Path().rglob("*")]}

    data = read(path)
    assert (data.num_classes, data.fingerprint) == (int(name[5:]), fingerprint)
    assert np.array_equal(np.concatenate([data.train.images, data.test.images]), cifar.images)
    assert np.array_equal(np.concatenate([data.train.labels, data.test.labels]), cifar.labels)
    torch.testing.assert_close(epoch_of(feed_for(dataset_path=path, batch_size=50), 1), expected, rtol=0, atol=0)
    assert {file: file.stat().st_mtime_ns for file in [Path(), *Path().rglob("*")]} == before


def test_an_archive_is_found_in_a_folder_but_its_unpacked_copy_comes_first():
    packed(written().folder)
    assert read(".").format == "Python pickles in an archive"
    written()
    assert read(".").format == "Python pickles"
    shutil.rmtree("flat")
    written("cifar10")
    with pytest.raises(DataError, match="Choose with --dataset"):
        read(".")
    assert read(".", dataset="cifar100").name == "cifar100"


@pytest.mark.parametrize(
    ("layout", "file"),
    [
        ("pickles", "flat/train"),
        ("records", "bin/train.bin"),
        ("pickles in an archive", "packed.tar.gz"),
        ("parquet", "hub/cifar100/test-00000-of-00001.parquet"),
        ("class folders", "pngs/train/5/005.png"),
    ],
)
@pytest.mark.parametrize(("damage", "cause"), [("cut", ""), ("lfs", "Git LFS pointer"), ("empty", "empty|no images")])
def test_a_broken_file_is_named_with_the_cause(layout, file, damage, cause):
    path, content = LAYOUTS[layout](written()), Path(file).read_bytes()
    Path(file).write_bytes({"cut": content[: len(content) * 2 // 3], "lfs": LFS_POINTER, "empty": b""}[damage])
    with pytest.raises(DataError, match=f"^Cannot read {file}: .*({cause})"):
        read(path)


def test_a_flipped_bit_in_an_archive_is_noticed():
    path = packed(records(written()))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(DataError, match=r"Cannot read packed\.tar\.gz"):
        read(path)


@pytest.mark.parametrize("layout", ["records", "parquet"])
def test_a_label_out_of_range_is_named(layout):
    cifar = written()
    cifar.labels[3] = 100
    with pytest.raises(DataError, match=r"train.*the label 100 is outside 0 to 99"):
        read(LAYOUTS[layout](cifar))


def test_an_archive_past_the_limit_is_refused_from_its_header():
    header = tarfile.TarInfo("cifar-100-python/train")
    header.size = 2**40
    Path("huge.tar").write_bytes(header.tobuf() + bytes(10240))
    with pytest.raises(DataError, match="unpacks to over 2 GiB"):
        read("huge.tar")


def test_an_archive_of_something_else_gets_the_command_to_unpack_it():
    with pytest.raises(DataError, match=r"tar -xf packed\.tar\.gz"):
        read(packed(class_folders(written())))


def test_parquet_without_pyarrow_gives_the_remedy(monkeypatch):
    path = parquet(written())
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(DataError, match="pip install pyarrow"):
        read(path)


@pytest.mark.parametrize("is_damaged", [False, True])
def test_an_archive_is_opened_once(is_damaged, monkeypatch):
    path, openings, open_tar = packed(written().folder), [], tarfile.open
    if is_damaged:
        path.write_bytes(path.read_bytes()[:30])
    monkeypatch.setattr(tarfile, "open", lambda **options: openings.append(None) or open_tar(**options))
    with pytest.raises(DataError) if is_damaged else nullcontext():
        read(".")
    assert len(openings) == 1
