from functools import cache

import numpy as np
import pytest
import torch
from scipy import stats
from support import epoch_of, feed_for, resolved, write_cifar
from torchvision import transforms

from ignite_bench.workloads.vision.pipelines.plan import Choices, training_plan

NORMALISE = transforms.Compose(
    [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
)


@cache
def cifar100_preprocessing():
    return resolved()[1].data.preprocessing


def plan(samples, total=None, seed=0, epoch=1):
    return Choices(*training_plan(total or samples, np.arange(samples), 32, cifar100_preprocessing(), seed, epoch).T)


@pytest.mark.parametrize(("image_size", "tolerance"), [(32, 0), (48, 1e-5), (16, 1e-5)])
@pytest.mark.parametrize("recipe", ["cifar100", "cifar10-resnet50"])
def test_batched_augmentation_gives_torchvisions_pixels(tiny_cifar, recipe, image_size, tolerance):
    options = {"dataset_path": tiny_cifar, "recipe": recipe, "batch_size": 8, "image_size": image_size}
    resident, per_image = feed_for(**options), feed_for(stock=True, **options)
    for epoch in (1, 2, 3):
        torch.testing.assert_close(epoch_of(resident, epoch), epoch_of(per_image, epoch), rtol=0, atol=tolerance)
    torch.testing.assert_close(
        list(resident.source.evaluation_batches("test")),
        list(per_image.source.evaluation_batches("test")),
        rtol=0,
        atol=tolerance,
    )


def test_evaluation_shows_each_image_once_and_unaugmented(tmp_path):
    written = write_cifar(tmp_path / "data", "cifar100", train=20, test=7)
    loaders = feed_for(dataset_path=written.folder, batch_size=4)
    expected = torch.stack([NORMALISE(image) for image in written.images])

    images, labels = map(torch.cat, zip(*loaders.source.evaluation_batches("test"), strict=True))
    assert torch.equal(images, expected[20:])
    assert labels.tolist() == written.labels[20:].tolist()

    images, labels = map(torch.cat, zip(*loaders.source.evaluation_batches("train"), strict=True))
    sources = [next(i for i in range(20) if torch.equal(image, expected[i])) for image in images]
    assert len(set(sources)) == 7
    assert labels.tolist() == written.labels[sources].tolist()


def test_crops_and_flips_are_uniform_and_independent():
    choices = plan(20_000)
    outcomes, counts = np.unique(
        np.stack([choices.shift_down, choices.shift_right, choices.flip]), axis=1, return_counts=True
    )
    assert outcomes.shape[1] == 9 * 9 * 2
    assert (outcomes[:2].min(), outcomes[:2].max()) == (-4, 4)
    assert stats.chisquare(counts).pvalue > 0.001


def test_erased_boxes_have_torchvisions_distribution():
    torch.manual_seed(0)
    erasing, image = transforms.RandomErasing(), torch.zeros(3, 32, 32)
    reference = np.array([erasing.get_params(image, erasing.scale, erasing.ratio, [0])[:4] for _ in range(4000)])
    boxes = np.column_stack(plan(20_000)[4:])
    boxes = boxes[boxes[:, 2] > 0]
    assert stats.binomtest(len(boxes), 20_000, erasing.p).pvalue > 0.001
    for measure in (*(lambda box, i=i: box[:, i] for i in range(4)), lambda box: box[:, 2] * box[:, 3]):
        assert stats.ks_2samp(measure(boxes), measure(reference)).pvalue > 0.001
    assert (boxes[:, :2] + boxes[:, 2:]).max() == 32


def test_each_epoch_and_seed_has_its_own_order_and_choices():
    first = plan(100)
    assert sorted(first.sample) == list(range(100))
    for other in (plan(100, epoch=2), plan(100, seed=1)):
        assert not np.array_equal(other.sample, first.sample)
        assert not np.array_equal(other.flip, first.flip)


def test_a_shortened_epoch_is_the_start_of_the_full_one():
    assert np.array_equal(np.stack(plan(10, total=100)), np.stack(plan(100))[:, :10])
