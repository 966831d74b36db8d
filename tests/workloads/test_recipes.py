import math
import re

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from scipy import stats
from small_models import is_trial
from support import ROOT, epoch_of, feed_for, learner_for, resolved, write_cifar, write_photos
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torchvision import transforms

import ignite_bench
from ignite_bench.options.recipes import RECIPES

PAGE = (ROOT / "docs/reference/recipes.md").read_text()
LINES = [line.split("|")[1:] for line in PAGE.splitlines() if "|" in line]


def documented(recipe, row):
    """A cell of the manual's table, which follows the published benchmarks."""
    cells = next(line for line in LINES if line[0].strip() == row)
    return cells[1 + list(RECIPES).index(recipe)]


def numbers(text):
    return [float(number) for number in re.findall(r"(?<![\w.])\d*\.?\d+(?:e-\d+)?", text)]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    write_photos(root / "train", per_class=128)
    write_photos(root / "val", per_class=1)
    return root


@pytest.mark.parametrize("recipe", [name for name in RECIPES if "fast" not in name and name != "language-model"])
def test_the_model_and_the_optimizer_get_what_the_manual_says(recipe, photos, tmp_path, monkeypatch):
    seen = {}

    def small_stand_in(name, num_classes):
        model = nn.Sequential(nn.Conv2d(3, 2, 16, 16), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, num_classes))
        model[0].register_forward_pre_hook(lambda _, inputs: seen.update(name=name, images=inputs[0]))
        model[-1].register_forward_hook(lambda _, inputs, logits: seen.update(logits=logits))
        return model

    def watch(optimizer, *_):
        if is_trial():
            return
        seen.setdefault("steps", []).append(
            optimizer.param_groups[0] | {"shapes": (seen["images"].shape, seen["logits"].shape)}
        )

    monkeypatch.setattr(torchvision.models, "get_model", small_stand_in)
    cifar = write_cifar(tmp_path, "cifar10", train=256).folder
    path = {"synthetic-resnet50": None, "imagenet-resnet50": photos}.get(recipe, cifar)
    plain = {"device": "cpu", "warmup_steps": 0, "num_workers": 0, "fused_optimizer": False, "quiet": True}
    with register_optimizer_step_pre_hook(watch):
        result = ignite_bench.run(path, recipe=recipe, **plain)

    first, last = seen["steps"][0], seen["steps"][-1]
    (batch, _, side, _), (_, classes) = first["shapes"]
    assert f"{seen['name']}, {classes}" == documented(recipe, "model, classes").strip()
    assert (batch, side) == (*numbers(documented(recipe, "batch per device")), numbers(documented(recipe, "input"))[-1])
    for name, row in {"lr": "learning rate", "momentum": "momentum", "weight_decay": "weight decay"}.items():
        assert first[name] == numbers(documented(recipe, row))[0]
    assert (last["lr"] < first["lr"]) == ("falling" in documented(recipe, "learning rate"))
    assert documented(recipe, "length").strip() in (f"{len(result.epochs)} epochs", f"{len(seen['steps'])} steps")
    assert (seen["logits"].dtype == torch.float32) == ("fp32" in documented(recipe, "precision"))
    evaluations = {"epoch": len(result.epochs), "end": 1, "": 0}
    when = "".join(re.findall(r"--evaluate (\w+)", documented(recipe, "reporting")))
    assert sum("test" in epoch for epoch in result.epochs) == evaluations[when]


@pytest.mark.parametrize("recipe", ["cifar100", "cifar10-resnet50"])
def test_training_images_are_torchvisions_crops_of_the_padding_that_the_manual_names(recipe, tmp_path):
    cifar = write_cifar(tmp_path, "cifar10", train=40, labels=np.arange(45) % 10)
    steps = documented(recipe, "augmentation")
    pad = transforms.Pad(
        margin := int(numbers(steps)[0]), padding_mode="symmetric" if "symmetric" in steps else "constant"
    )
    normalise = transforms.Normalize(*(numbers(documented(recipe, row)) for row in ("mean", "std")))
    padded = torch.stack([normalise(transforms.ToTensor()(pad(Image.fromarray(pixels)))) for pixels in cifar.images])
    [(images, labels)] = epoch_of(feed_for(dataset_path=cifar.folder, recipe=recipe, batch_size=40, image_size=32))
    offsets, erased = set(), 0
    for image, label in zip(images, labels, strict=True):
        crops = padded[label::10].unfold(2, 32, 1).unfold(3, 32, 1).permute(0, 2, 3, 1, 4, 5)
        fits = ((torch.stack([crops, crops.flip(-1)]) == image) | (image == 0)).flatten(4).all(4)
        [(_, _, *offset)] = fits.nonzero().tolist()
        offsets |= set(offset)
        erased += bool((image == 0).any())
    assert offsets == set(range(2 * margin + 1))
    assert 10 <= erased <= 30 if "erasing" in steps else erased == 0


def test_the_synthetic_recipe_repeats_one_normal_batch_100_times_and_times_the_phases():
    batches = epoch_of(feed_for(recipe="synthetic-resnet50"))
    images, labels = batches[0]
    assert (len(batches), images.shape) == (100, (32, 3, 224, 224))
    assert all(batch[0] is images for batch in batches)
    assert stats.kstest(images.flatten()[:20_000], "norm").pvalue > 0.001
    assert 500 < labels.max() < 1000
    assert resolved(recipe="synthetic-resnet50")[0].phases


def test_the_imagenet_recipes_model_and_optimizer(photos):
    config, workload = resolved(recipe="imagenet-resnet50", dataset_path=photos)
    for row, value in {"seed": config.seed, "precision": config.loss_scale, "reporting": config.log_every}.items():
        assert numbers(documented("imagenet-resnet50", row))[-1] == value
    torch.manual_seed(0)
    model = workload.model()
    assert model.conv1.weight.shape == (64, 4, 7, 7)
    for conv, fans in ((model.conv1, (64 + 4) * 49), (model.layer4[0].conv2, (512 + 512) * 9)):
        bound = math.sqrt(6 / fans)
        assert stats.kstest(conv.weight.detach().flatten()[:9999], "uniform", (-bound, 2 * bound)).pvalue > 0.001
    assert stats.kstest(model.fc.weight.detach().flatten()[:9999], "truncnorm", (-2, 2, 0, 0.01)).pvalue > 0.001

    groups = learner_for(model, config, workload=workload).optimizers.param_groups
    assert model.bn1.weight.dtype == torch.float16
    # 53 convolutions and the classifier; 53 batch norms with two parameters each, and the classifier's bias.
    assert [(len(group["params"]), group["weight_decay"]) for group in groups] == [(54, 1e-4), (107, 0)]


@pytest.mark.parametrize("source", ["photos", "cifar", "synthetic"])
def test_the_imagenet_recipes_fourth_channel_is_zero(source, photos, tiny_cifar):
    path = {"photos": photos, "cifar": tiny_cifar}.get(source)
    [(images, _)] = epoch_of(
        feed_for(recipe="imagenet-resnet50", dataset_path=path, batch_size=2, num_workers=0, epoch_length=1)
    )
    assert images.shape == (2, 4, 224, 224)
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert [bool(channel.any()) for channel in images.unbind(1)] == [True, True, True, False]


def test_another_precision_drops_the_recipes_precision_options(photos):
    configs = [resolved(recipe="imagenet-resnet50", dataset_path=photos, precision=p)[0] for p in ("fp32", "amp-fp16")]
    assert [(config.loss_scale, config.keep_batchnorm_fp32) for config in configs] == [(None, None), ("dynamic", None)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 1, 1, 1, 1, 1]),
        ({"lr_schedule": "linear"}, np.array([6, 5, 4, 3, 2, 1]) / 6),
        ({"lr_schedule": "linear", "lr_warmup_epochs": 1}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"lr_schedule": "cosine", "lr_warmup_epochs": 1.5}, [1 / 3, 2 / 3, 1, 1, 0.75, 0.25]),
    ],
    ids=str,
)
def test_the_rate_that_each_step_uses(options, expected, run):
    rates = []

    def note(optimizer, *_):
        rates.extend([] if is_trial() else [optimizer.param_groups[0]["lr"]])

    with register_optimizer_step_pre_hook(note):
        run(lr=0.01, epoch_length=2, max_epochs=3, warmup_steps=0, stock=True, **options)
    assert rates == pytest.approx(0.01 * np.array(expected))
