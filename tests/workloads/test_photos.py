import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from support import CPU, epoch_of, feed_for, read, write_photos
from torchvision import datasets, transforms

from ignite_bench import ConfigError, DataError
from ignite_bench.workloads.vision.datasets.images import open_image
from ignite_bench.workloads.vision.pipelines.plan import photo_plan
from ignite_bench.workloads.vision.pipelines.transforms import random_box
from ignite_bench.workloads.vision.pipelines.workers import OnFault, Request, Workers

TO_TENSOR = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]


@pytest.fixture
def photos():
    write_photos(Path("photos/train"), ("cat", "dog", "emu"))
    write_photos(Path("photos/val"), ("cat", "dog", "emu"), per_class=1)
    return Path("photos")


@pytest.mark.parametrize("stock", [False, True])
def test_evaluation_equals_torchvisions_image_folder(stock, photos):
    transform = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), *TO_TENSOR])
    expected = torch.utils.data.DataLoader(datasets.ImageFolder(photos / "val", transform), batch_size=2)
    loaders = feed_for(dataset_path=photos, batch_size=2, num_workers=0, stock=stock)
    torch.testing.assert_close(list(loaders.source.evaluation_batches("test")), list(expected), rtol=0, atol=0)


def test_real_imagenet_files_train_on_torchvisions_pixels(public_data):
    reference = datasets.ImageFolder(public_data / "imagenet-sample/train")
    options = {"dataset_path": public_data / "imagenet-sample", "batch_size": 48, "num_workers": 0}
    loader = feed_for(fast_crops=False, **options)
    [(images, labels)], [(by_default, _)] = epoch_of(loader), epoch_of(feed_for(**options))
    levels = (by_default - images).abs() * 255 * torch.tensor([0.229, 0.224, 0.225])[:, None, None]
    assert (round(levels.max().item()), 0 < levels.mean() < 0.05) == (1, True)
    flips = 0
    for (index, seed), actual, label in zip(
        photo_plan(48, loader.source.shard.positions, 0, 1).tolist(), images, labels, strict=True
    ):
        photo, expected_label = reference[index]
        box = random_box(photo.height, photo.width, random.Random(seed))
        expected = transforms.Compose(TO_TENSOR)(transforms.functional.resized_crop(photo, *box, [224, 224]))
        assert label == expected_label
        assert torch.equal(actual, expected) or torch.equal(actual, expected.flip(2))
        flips += not torch.equal(actual, expected)
    assert stats.binomtest(flips, 48).pvalue > 0.001


@pytest.mark.parametrize(
    "options", [{"subsampling": 0}, {"subsampling": 2}, {"restart_marker_rows": 1}, {"progressive": True}], ids=str
)
def test_decoding_only_the_top_gives_the_same_pixels(options):
    noise = np.random.default_rng(0).integers(0, 256, (70, 50, 3), dtype=np.uint8)
    Image.fromarray(noise).save("photo.jpg", **options)
    whole = np.array(Image.open("photo.jpg"))
    for rows in range(1, 71):
        top = np.array(open_image("photo.jpg", lambda height, width, rows=rows: rows))
        assert np.array_equal(top[:rows], whole[:rows])
        assert len(top) == (70 if "progressive" in options else min(70, rows + 4))
    Path("photo.jpg").write_bytes(Path("photo.jpg").read_bytes()[:-200])
    with pytest.raises(DataError, match="truncated"):
        open_image("photo.jpg", lambda height, width: 1)


@pytest.mark.parametrize("size", [(375, 500), (40, 900), (900, 40)])
def test_crops_have_torchvisions_distribution(size):
    torch.manual_seed(0)
    crop, image = transforms.RandomResizedCrop(224), torch.zeros(1, *size)
    reference = np.array([crop.get_params(image, crop.scale, crop.ratio) for _ in range(1500)])
    boxes = np.array([random_box(*size, random.Random(seed)) for seed in range(5000)])
    for column in range(4):
        assert stats.ks_2samp(boxes[:, column], reference[:, column]).pvalue > 0.001


def test_crops_change_with_the_epoch_and_not_with_the_ranks(photos):
    options = {"dataset_path": photos, "num_workers": 0, "image_size": 32}
    whole = feed_for(batch_size=4, **options)
    halves = [epoch_of(feed_for(rank=rank, world_size=2, batch_size=2, **options), 1) for rank in (0, 1)]
    assert torch.equal(torch.cat([halves[0][1][0], halves[1][1][0]]), epoch_of(whole, 1)[1][0])
    first, second = (torch.cat([images for images, _ in epoch_of(whole, epoch)]) for epoch in (1, 2))
    assert not any(torch.equal(one, other) for one in first for other in second)


def test_workers_give_the_same_run_and_the_default_recipe_says_what_it_did(photos, run):
    options = {"dataset_path": photos, "batch_size": 4, "image_size": 64, "max_epochs": 2, "evaluate": "epoch"}
    in_workers, here = run(**options), run(num_workers=0, **options)
    assert in_workers.config["num_workers"] >= 1
    assert (in_workers.step_losses, in_workers.metrics) == (here.step_losses, here.metrics)
    assert "imagenet-resnet50's random resized crops at 64 px" in here.warnings[0]


def test_class_folders_alone_train_without_evaluation(photos, run):
    options = {"dataset_path": photos / "train", "batch_size": 4, "image_size": 32, "num_workers": 0}
    result = run(evaluate=None, **options)
    assert (result.config["evaluate"], result.config["num_classes"], result.metrics) == ("none", 3, {})
    with pytest.raises(ConfigError, match="needs test images"):
        run(evaluate="end", **options)


def test_a_test_split_uses_the_training_splits_classes():
    write_photos(Path("data/train"), ("cat", "dog", "emu"))
    write_photos(Path("data/test"), ("emu",), per_class=2)
    assert read("data").test.labels.tolist() == [2, 2]
    write_photos(Path("data/test"), ("fox",))
    with pytest.raises(DataError, match="fox is not a class of the training set"):
        read("data")


def test_a_truncated_image_is_named_from_inside_a_worker(photos, run):
    write_photos(photos / "train", ["fox"], per_class=8)  # so that the sample checked at the start misses it
    broken = photos / "train/dog/1.jpg"
    broken.write_bytes(broken.read_bytes()[:800])
    with pytest.raises(DataError, match=r"^Cannot read photos/train/dog/1.jpg: .*truncated") as raised:
        run(dataset_path=photos, batch_size=4, image_size=32, num_workers=1, debug=True)
    assert "serve" in [frame.name for frame in raised.traceback]


def test_a_spare_image_that_cannot_be_read_twice_still_fills_the_batch():
    def read_and_remove(source, row):
        pixels = torch.from_numpy(np.array(open_image(source)))
        Path(source).unlink()
        return pixels

    Image.new("RGB", (2, 2), (7, 7, 7)).save("good.png")
    request = Request(read_and_remove, OnFault.REPLACE, ["good.png", "missing.png"], [[0], [1]], [3, 4])
    [(images, labels)] = Workers(0, CPU).serve([request])
    assert (images.unique().tolist(), labels.tolist()) == ([7], [3, 3])
