"""cifar10-fast against the published method, written out in plain PyTorch with the paper's own constants."""

import copy
import inspect
from functools import partial

import numpy as np
import outside_recipe
import pytest
import torch
from support import CPU, epoch_of, feed_for, run_here, write_cifar
from torch import nn
from torch.nn import functional

import ignite_bench
from ignite_bench.machine.resources import RankShare
from ignite_bench.reports.summary import format_summary
from ignite_bench.runner.resolution import resolve
from ignite_bench.workloads.vision import factories
from ignite_bench.workloads.vision.airbench import WIDTHS, Airbench

MEAN, STD = torch.tensor([0.4914, 0.4822, 0.4465]), torch.tensor([0.2470, 0.2435, 0.2616])
SMALL = {"recipe": "cifar10-fast", "batch_size": 8, "precision": "fp32"}
ON_CPU = SMALL | {"device": "cpu", "quiet": True}


def normalised(pixels):
    return ((torch.from_numpy(pixels) / 255 - MEAN) / STD).permute(0, 3, 1, 2)


@pytest.fixture
def cifar(tmp_path):
    return write_cifar(tmp_path, "cifar10", train=24, test=6, labels=np.arange(30) % 10)


@pytest.fixture
def models(monkeypatch):
    """Each narrow network that a run builds, with a copy of how it began. In float64, rounding cannot grow."""
    built = []

    def build(widths, num_classes):
        model = Airbench((24, 24, 24), num_classes).double()
        built.append((model, copy.deepcopy(model)))
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
        return model

    monkeypatch.setattr(factories, "Airbench", build)
    return built


@pytest.mark.parametrize(("recipe", "widths", "epochs"), [("", (64, 128, 128), 11), ("-94", (64, 256, 256), 10)])
def test_the_two_sizes(recipe, widths, epochs, tmp_path):
    folder = write_cifar(tmp_path, "cifar10", train=1024).folder
    config = ignite_bench.RunConfig(dataset_path=folder, recipe=f"cifar10-fast{recipe}", backend="gloo", device="cpu")
    settings, workload = resolve(config, RankShare(CPU, 1, ranks=2))
    assert (settings.batch_size, settings.global_batch_size, settings.max_epochs) == (512, 1024, epochs)
    k = 1024 * (1 + 1 / 0.15)
    assert (settings.lr / 1024, settings.lr * settings.weight_decay) == pytest.approx((11.5 / k, 0.0153 * 1024 / k))
    model = workload.model()
    first, second, third = widths
    pairs = [(first, 24), (first, first), (second, first), (second, second), (third, second), (third, third)]
    convolutions = [layer for layer in model.blocks.modules() if isinstance(layer, nn.Conv2d)]
    assert [layer.weight.shape for layer in convolutions] == [(*pair, 3, 3) for pair in pairs]
    for layer in convolutions:
        maps = torch.randn(1, layer.in_channels, 3, 3)
        torch.testing.assert_close(layer(maps)[:, : layer.in_channels], maps)


def reference_logits(state, images, training):
    def norm(maps, name):
        statistics = state[f"{name}.running_mean"], state[f"{name}.running_var"]
        return functional.gelu(
            functional.batch_norm(maps, *statistics, None, state[f"{name}.bias"], training, 0.4, 1e-12)
        )

    maps = functional.gelu(functional.conv2d(images.double(), state["whitening.weight"], state["whitening.bias"]))
    for block in ("blocks.0", "blocks.1", "blocks.2"):
        maps = functional.conv2d(maps, state[f"{block}.0.weight"], padding=1)
        maps = norm(functional.max_pool2d(maps, 2), f"{block}.2")
        maps = norm(functional.conv2d(maps, state[f"{block}.4.weight"], padding=1), f"{block}.5")
    return functional.max_pool2d(maps, 3).flatten(1) @ state["head.2.weight"].T / 9


def reference_training(state, epochs, rate, decay):
    biases = [state[name].requires_grad_() for name in state if name.startswith("blocks") and name.endswith("bias")]
    others = [tensor.requires_grad_() for name, tensor in state.items() if tensor.dim() > 1 and "whitening" not in name]
    groups = [
        {"params": biases, "lr": 64 * rate, "weight_decay": decay / (64 * rate)},
        {"params": [*others, state["whitening.bias"]], "lr": rate, "weight_decay": decay / rate},
    ]
    optimizer, steps, losses = torch.optim.SGD(groups, momentum=0.85, nesterov=True), sum(map(len, epochs)), []
    factor = lambda step: 0.2 + 0.8 * t / 0.23 if (t := step / steps) < 0.23 else 1 - 0.93 * (t - 0.23) / 0.77  # noqa: E731
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    average = {name: tensor.detach().clone() for name, tensor in state.items()}
    for number, batches in enumerate(epochs):
        state["whitening.bias"].requires_grad_(number < 3)
        for images, labels in batches:
            optimizer.zero_grad()
            logits = reference_logits(state, images, training=True)
            (loss := functional.cross_entropy(logits, labels, label_smoothing=0.2, reduction="sum")).backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item() / len(labels))
            if len(losses) % 5 == 0 or len(losses) == steps:
                kept = 1 if len(losses) % 5 else 0.95**5 * (len(losses) / steps) ** 3
                for name, tensor in state.items():
                    average[name] = kept * average[name] + (1 - kept) * tensor.detach()
                    tensor.data.copy_(average[name])
    return losses


@pytest.mark.parametrize("stock", [False, True])
def test_training_and_evaluation_follow_the_method(stock, cifar, models):
    options = SMALL | {"dataset_path": cifar.folder, "max_epochs": 6, "lr": 0.02, "weight_decay": 0.5, "stock": stock}
    result = ignite_bench.run(**ON_CPU | options)
    [(trained, untrained)] = models
    state = {name: tensor for name, tensor in untrained.state_dict().items() if tensor.is_floating_point()}
    state["whitening.weight"] = trained.whitening.weight.detach().clone()
    feed = feed_for(**options)
    losses = reference_training(state, [epoch_of(feed, epoch) for epoch in range(1, 7)], 0.02 / 8, 0.02 * 0.5)
    assert result.step_losses == pytest.approx(losses, rel=1e-4)
    for name, expected in state.items():
        torch.testing.assert_close(trained.state_dict()[name], expected.detach(), atol=1e-4, rtol=1e-4)

    images = normalised(cifar.images[24:])
    padded = functional.pad(images, (1, 1, 1, 1), "reflect")
    views = [images, images, padded[..., :32, :32], padded[..., 2:, 2:]]
    logits = sum(reference_logits(state, side, training=False) for view in views for side in (view, view.flip(3))) / 8
    expected = functional.cross_entropy(logits, torch.from_numpy(cifar.labels[24:])).item()
    assert result.metrics["test"]["loss"] == pytest.approx(expected, rel=1e-4)


def test_the_first_layer_whitens_the_patches(cifar, models):
    ignite_bench.run(cifar.folder, max_epochs=1, warmup_steps=0, evaluate="none", **ON_CPU)
    filters = models[0][0].whitening.weight.flatten(1).numpy()
    patches = functional.unfold(normalised(cifar.images[:24]), 2).transpose(1, 2).flatten(0, 1).double().numpy()
    moments = patches.T @ patches / len(patches) + 5e-4 * np.eye(12)
    np.testing.assert_allclose(filters[:12] @ moments @ filters[:12].T, np.eye(12), atol=1e-4)
    np.testing.assert_array_equal(filters[12:], -filters[:12])


@pytest.mark.parametrize("resident_data", [True, False])
def test_images_are_shifted_with_reflected_borders_and_flipped_in_every_other_epoch(resident_data, cifar):
    padded = functional.pad(normalised(cifar.images[:24]), (2, 2, 2, 2), "reflect")
    crops = padded.unfold(2, 32, 1).unfold(3, 32, 1).permute(0, 2, 3, 1, 4, 5)
    crops, flips, shifts = torch.stack([crops, crops.flip(-1)]).flatten(4), np.zeros((3, 24), int), set()
    feed = feed_for(dataset_path=cifar.folder, resident_data=resident_data, **SMALL)
    for epoch in range(3):
        for image in torch.cat([images for images, _ in epoch_of(feed, epoch + 1)]):
            [(flip, sample, *shift)] = ((crops - image.flatten()).abs().amax(4) < 1e-5).nonzero().tolist()
            flips[epoch, sample] = flip
            shifts |= set(shift)
    assert shifts == set(range(5))
    assert 4 <= flips[0].sum() <= 20
    assert (flips[0] != flips[1]).all()
    assert (flips[0] == flips[2]).all()


def test_its_clock_includes_the_whitening_and_the_last_evaluation_only(cifar, models):
    result = ignite_bench.run(cifar.folder, max_epochs=2, evaluate="epoch", **ON_CPU)
    first, last = result.epochs
    parts = [result.set_up_seconds, first["seconds"], last["seconds"], last["test_seconds"]]
    assert min(parts) > 0
    assert result.summary["total_seconds"] == pytest.approx(sum(parts))
    assert "Total time" in format_summary(result)


def test_a_resumed_run_goes_on_with_its_average(cifar, models, monkeypatch):
    options = ON_CPU | {"dataset_path": cifar.folder, "max_epochs": 5, "lr": 0.02}
    whole = ignite_bench.run(**options)

    def stop_in_the_third(model, epoch):
        if epoch == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt) as stop:  # noqa: PT012
        patched.setattr("ignite_bench.workloads.vision.airbench.skip_frozen_gradients", stop_in_the_third)
        ignite_bench.run(checkpoint_dir="saved", **options)
    resumed = ignite_bench.run(checkpoint_dir="saved", resume=True, **options)
    assert (resumed.step_losses, resumed.metrics) == (whole.step_losses, whole.metrics)
    assert resumed.set_up_seconds == stop.value.result.set_up_seconds


def test_fp16_scales_the_mean_loss_to_the_originals_sum_and_keeps_master_weights_in_step(cifar, monkeypatch):
    monkeypatch.setitem(WIDTHS, "airbench93", (24, 24, 24))
    options = ON_CPU | {"dataset_path": cifar.folder, "max_epochs": 4, "lr": 0.02, "evaluate": "none"}
    full, half = ignite_bench.run(**options), ignite_bench.run(**options | {"precision": "amp-o2"})
    assert (half.config["loss_scale"], half.skipped_steps) == (1024, 0)
    assert half.step_losses == pytest.approx(full.step_losses, abs=0.05)


def on_a_rank(monkeypatch, **options):
    built = []
    monkeypatch.setattr(
        factories, "Airbench", lambda _, classes: built.append(Airbench((24,) * 3, classes)) or built[0]
    )
    return run_here(**options).status, [weight.detach().numpy() for weight in built[0].parameters()]


def test_two_ranks_stay_equal_after_the_first_bias_is_frozen(cifar, two_ranks):
    options = ON_CPU | {"dataset_path": cifar.folder, "batch_size": 6, "max_epochs": 5, "lr": 0.02, "backend": "gloo"}
    (status, first), (_, second) = two_ranks(on_a_rank, warmup_steps=0, **options)
    assert status == "completed"
    np.testing.assert_equal(first, second)


def test_the_network_is_refused_without_its_recipe(cifar):
    with pytest.raises(ignite_bench.ConfigError, match="Add --recipe cifar10-fast"):
        ignite_bench.run(cifar.folder, model="airbench94", batch_size=8)


def test_a_copy_written_with_public_names_gives_the_same_losses(cifar, monkeypatch):
    monkeypatch.setitem(WIDTHS, "airbench93", (24, 24, 24))
    options = {"batch_size": 8, "max_epochs": 4, "precision": "fp32", "lr": 0.02, "device": "cpu", "quiet": True}
    pixels, labels = torch.from_numpy(cifar.images), torch.from_numpy(cifar.labels)
    copied = partial(outside_recipe.make, (pixels[:24], labels[:24]), (pixels[24:], labels[24:]), (24, 24, 24))
    own, recipe = (
        ignite_bench.run(workload=copied, **options),
        ignite_bench.run(cifar.folder, recipe="cifar10-fast", **options),
    )
    assert own.step_losses == pytest.approx(recipe.step_losses, rel=1e-5)
    assert own.metrics["test"]["accuracy"] == recipe.metrics["test"]["accuracy"]
    assert (own.passes, "total_seconds" in own.summary) == (recipe.passes, True)
    assert "ignite_bench." not in inspect.getsource(outside_recipe)
