"""Class folders as people really have them."""

import re
import shutil
import struct
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import read, resolved, write_photos

from ignite_bench import DataError, DeviceError
from ignite_bench.cli.main import main
from ignite_bench.workloads.vision.datasets.images import open_image
from ignite_bench.workloads.vision.pipelines.workers import free_shared_memory

CLASSES = ("cat", "café noir", "dog")


@pytest.fixture
def root():
    write_photos(Path("data/train"), CLASSES)
    write_photos(Path("data/val"), CLASSES[1:], per_class=2)
    return Path("data")


def content(path):
    data = read(path)
    files = [
        Path(source).read_bytes() for split in (data.train, data.test) for source in split.sources(range(len(split)))
    ]
    return data.num_classes, files, data.train.labels.tolist(), data.test.labels.tolist(), data.fingerprint


def rename_splits(root):
    (root / "train").rename(root / "Train")
    (root / "val").rename(root / "valid")


def upper_case_endings(root):
    for file in list(root.rglob("*.jpg")):
        file.rename(file.with_suffix(".JPG"))


def links(root):
    for path in (root / "train/cat", root / "train/dog/0.jpg", root / "val"):
        path.symlink_to(path.rename(f"elsewhere-{path.name}").absolute())
    (root / "train/dog/loop").symlink_to(".")


def clutter(root):
    for folder in (root, root / "train", root / "train/cat", root / "val"):
        write_photos(folder, [".ipynb_checkpoints", "__MACOSX"], per_class=1)
        for name in (".DS_Store", "._0.jpg", "Thumbs.db", "notes.md"):
            (folder / name).write_text("not an image")


def decomposed_accents(root):
    (root / "val/café noir").rename(root / "val" / unicodedata.normalize("NFD", "café noir"))


def an_empty_validation_class_and_an_unlabelled_test_split(root):
    (root / "val/cat").mkdir()
    write_photos(root / "test", ["images"])


@pytest.mark.parametrize(
    "change",
    [
        rename_splits,
        upper_case_endings,
        links,
        clutter,
        decomposed_accents,
        an_empty_validation_class_and_an_unlabelled_test_split,
    ],
)
def test_ordinary_folders_read_as_clean_ones(change, root):
    clean = content(root)
    assert (clean[0], len(clean[1]), clean[3]) == (3, 16, [0, 0, 2, 2])
    change(root)
    assert content(root) == clean


@pytest.mark.parametrize("name", ["2024", "run#2", "my données [1]"])
def test_any_path_works_from_the_command_line(name, root, capsys):
    root.rename(name)
    assert main(["doctor", name]) == 0
    assert "12 images in 3 classes" in capsys.readouterr().out


def flatten(root):
    """Returns (file name, class) for each validation image."""
    rows = [(f"{file.parent.name[0]}{file.name}", file.parent.name, file) for file in sorted(root.glob("val/*/*"))]
    for name, _, file in rows:
        file.rename(root / "val" / name)
    for name in CLASSES[1:]:
        (root / "val" / name).rmdir()
    return [(name, label) for name, label, _ in reversed(rows)]


@pytest.mark.parametrize(
    ("line", "title", "encoding", "newline"),
    [
        ("{name}\t{label}\t0\t0\t9\t9", "", "utf-8", "\n"),
        ("{stem},{label}", "ImageId,PredictionString\n", "utf-8-sig", "\r\n"),
        ("{name};{label}\n", "Validation labels\n\nfile;class\n", "cp1252", "\r\n"),
        ('"val/{name}", "{label}"', "", "utf-8", "\r"),
        ("{name} | {label} ", "absent.jpg | dog\n", "utf-16", "\n"),
        ('{name}  "{label}"', "", "utf-8", "\n"),
        ("{name} {label} 0 0 9 9", "", "utf-8", "\n"),
    ],
)
def test_a_label_file_gives_what_class_folders_would(line, title, encoding, newline, root):
    clean = content(root)
    lines = [line.format(name=name, stem=name[:-4], label=label) for name, label in flatten(root)]
    (root / "val/val_annotations.txt").write_text(title + "\n".join(lines), encoding, newline=newline)
    assert content(root) == clean


def test_kaggles_imagenet():
    images = Path("kaggle/ILSVRC/Data/CLS-LOC")
    write_photos(images / "train", ["n01", "n02"])
    write_photos(images, ["val", "test"], per_class=2)
    Path("kaggle/LOC_train_solution.csv").write_text("ImageId,PredictionString\n0,n01 1 2 3 4\n")
    Path("kaggle/LOC_val_solution.csv").write_text(
        "ImageId,PredictionString\n0,n02 1 2 3 4 n02 5 6 7 8 \n1,n01 1 2 3 4\n"
    )
    for path in ("kaggle", "kaggle/ILSVRC", images):
        test = read(path).test
        assert {Path(name).name: label for name, label in zip(test.names, test.labels, strict=True)} == {
            "0.jpg": 1,
            "1.jpg": 0,
        }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "data/val have no labels"),
        ("c0.jpg,dog", r"labels.csv: it has no label for .* \(3 of 4"),
        ("c0.jpg,dog sled", "the class 'dog sled'"),
        ("c0.jpg,7", "labels.csv: line 1 gives c0.jpg the class '7'"),
        ("c0.jpg,dog\nc0.jpg,cat", "labels.csv: line 2 gives c0.jpg a second class"),
        ("version https://git-lfs.github.com/spec/v1", "labels.csv: it is a Git LFS pointer"),
    ],
)
def test_missing_or_wrong_labels_are_named(text, message, root):
    flatten(root)
    if text:
        (root / "val/labels.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        read(root)


def test_an_unlabelled_val_is_no_obstacle_without_evaluation(root):
    flatten(root)
    (root / "val.txt").write_text("c0.jpg 7")
    assert len(read(root, evaluate="none").test) == 0


def test_kaggles_unlabelled_test_folder_and_tables_are_no_obstacle(root):
    names = [name for name, _ in flatten(root)]
    (root / "val").rename(root / "test")
    (root / "test.csv").write_text("\n".join(["id", *names]))
    (root / "train.parquet").write_text("metadata")
    assert "data/test is not used" in read(root).notices[0]["text"]


def test_a_class_may_be_called_train_but_splits_are_not_classes():
    assert read(write_photos(Path("vehicles"), ["bus", "train"])).num_classes == 2
    for splits in (["train2017", "val2017"], ["train_images", "test_images"]):
        with pytest.raises(DataError, match="have no labels"):
            read(write_photos(Path(splits[0]), splits))


def test_images_that_are_passed_over_are_counted(root):
    (root / "val/dog/0.jpg").rename(root / "val/loose.jpg")
    (root / "train/cat/0.jpg").rename(root / "train/cat/0.heic")
    (root / "val/cat").symlink_to("gone")
    assert read(root).notices[0]["text"].startswith("3 files, such as data/train/cat/0.heic, will not be used")


def test_an_empty_class_is_named(root):
    (root / "train/emu").mkdir()
    with pytest.raises(DataError, match="emu has no images"):
        read(root)


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize(
    ("mode", "format"),
    [("L", "JPEG"), ("CMYK", "JPEG"), ("P", "PNG"), ("RGBA", "PNG"), ("LA", "PNG"), ("1", "BMP"), ("RGB", "WEBP")],
)
def test_any_mode_under_any_name_gives_pillows_rgb(mode, format):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 7, 4), dtype=np.uint8)
    Image.fromarray(pixels).convert(mode).save("misnamed.JPEG", format)
    assert np.array_equal(open_image("misnamed.JPEG"), Image.open("misnamed.JPEG").convert("RGB"))


def test_awkward_public_images_give_pillows_rgb(public_data):
    files = list((public_data / "awkward-images").iterdir())
    assert len(files) >= 9
    for file in files:
        assert np.array_equal(open_image(str(file)), Image.open(file).convert("RGBA").convert("RGB")), file


@pytest.mark.parametrize("name", ["deep.png", "deep.tif"])
def test_16_bit_images_are_scaled(name):
    Image.fromarray(np.array([[0, 257, 128 * 257, 65535]], np.uint16)).save(name)
    assert np.asarray(open_image(name)).tolist() == [[[value] * 3 for value in (0, 1, 128, 255)]]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(13_000, 13_000), (100_000, 100_000), (1, 60_000)])
def test_an_image_past_the_limit_is_refused_from_its_header(size):
    Image.new("L", (1, 1)).save("huge.png")
    content = Path("huge.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", *size) + content[24:29]
    Path("huge.png").write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(DataError, match=r"huge\.png.*limit"):
        open_image("huge.png")


def test_postscript_is_not_handed_to_an_interpreter():
    Image.new("RGB", (4, 4)).save("program.jpg", "EPS")
    with pytest.raises(DataError, match="not an image in a known format"):
        open_image("program.jpg")


def shrink(root, side=48):
    for file in root.rglob("*.jpg"):
        Image.open(file).resize((side, side)).save(file)


def test_small_images_of_one_size_are_resident_at_their_own_size(root):
    shrink(root)
    config, _ = resolved(dataset_path=root, batch_size=4)
    assert (config.resident_data, config.image_size, config.num_classes) == (True, 48, 3)
    Image.new("RGB", (48, 47)).save(root / "val/dog/1.jpg")
    config, _ = resolved(dataset_path=root, batch_size=4)
    assert (config.resident_data, config.image_size) == (False, 224)


@pytest.mark.parametrize("small", [False, True])
def test_skip_corrupt_skips_and_counts(small, root, run):
    if small:
        shrink(root)
    options = {"dataset_path": root, "batch_size": 3, "image_size": 48, "evaluate": "end", "num_workers": 0}
    for name in ("train/dog/1.jpg", "val/dog/1.jpg"):  # the second is alone in its batch
        (root / name).write_text("not an image")
    with pytest.raises(DataError, match=r"train/dog/1\.jpg.*--skip_corrupt"):
        run(**options)
    result = run(skip_corrupt=True, **options)
    assert (result.dataset["skipped_images"], result.metrics["test"]["samples"]) == (2, 3)
    assert result.epochs[0]["samples"] == (9 if small else 12)
    assert "left out 2 images" in result.warnings[-1]


@pytest.mark.parametrize("small", [False, True])
def test_a_test_set_without_a_readable_image_has_no_accuracy(small, root, run, capsys):
    if small:
        shrink(root)
    for file in root.glob("val/*/*.jpg"):
        file.write_text("not an image")
    result = run(
        dataset_path=root, batch_size=4, image_size=32, num_workers=0, skip_corrupt=True, evaluate=None, quiet=False
    )
    assert result.metrics.get("test", {}).get("accuracy") is None
    assert {"no_test_set", "nothing_evaluated"} & {each["code"] for each in result.notices}
    assert not re.search(r"\bnan\b", "".join(capsys.readouterr()))


def test_skip_corrupt_does_not_train_on_nothing(root, run):
    for file in root.rglob("*.jpg"):
        file.write_text("not an image")
    with pytest.raises(DataError, match="No image of a batch can be read"):
        run(dataset_path=root, batch_size=4, image_size=32, num_workers=0, skip_corrupt=True)


@pytest.mark.skipif(free_shared_memory() is None, reason="no /dev/shm")
def test_too_little_shared_memory_is_found_beforehand(root, run):
    with pytest.raises(DeviceError, match=r"--shm-size=\d+g"):
        run(dataset_path=root, batch_size=12, image_size=4096, num_workers=1024, stock=True)


def test_a_folder_with_two_datasets_asks_for_a_choice(root, tiny_cifar):
    shutil.copytree(tiny_cifar, "cifar")
    with pytest.raises(DataError, match="Choose with --dataset"):
        read(".")
    assert read(".", dataset="folders").num_classes == 3
