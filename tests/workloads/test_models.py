import sys
import threading
from pathlib import Path

import pytest
import torch
import torchvision
from torch import nn

from ignite_bench import ConfigError, load


def linear(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(3072, num_classes))


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 4, 8, 8), nn.Linear(64, 10)

    def forward(self, images):
        return self.fc(self.conv(images).view(len(images), -1))


def test_a_factory_by_name_or_as_a_callable_gives_torchvisions_run(run):
    expected = run(epoch_length=2).step_losses
    assert run(epoch_length=2, model="torchvision.models:shufflenet_v2_x0_5").step_losses == expected
    result = run(epoch_length=2, model=torchvision.models.shufflenet_v2_x0_5, output="result.json")
    assert result.step_losses == expected
    with pytest.raises(ConfigError, match="stores only its name"):
        run(**load("result.json").config | {"output": None})


def test_a_module_in_the_current_folder_is_found(run):
    Path("my_nets.py").write_text(
        "from torch import nn\ndef tiny(): return nn.Sequential(nn.Flatten(), nn.LazyLinear(10))"
    )
    path = list(sys.path)
    assert run(model="my_nets:tiny").config["model"] == "my_nets:tiny"
    assert sys.path == path


def test_a_model_object_is_copied_and_frozen_layers_stay_frozen(run):
    model = nn.Sequential(nn.Conv2d(3, 3, 1).requires_grad_(False), linear(10)).eval()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    seen = []
    model.register_forward_hook(lambda copy, *_: seen.append((copy[0].weight.sum().item(), copy[1][1].bias[0].item())))
    run(model=model, weight_decay=0.1)
    frozen, trained = map(set, zip(*seen, strict=True))
    assert (len(frozen), len(trained)) == (1, 5)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (type(model[0]), model.training) == (nn.Conv2d, False)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_timm_models_get_the_class_count_and_image_size(name, run):
    pytest.importorskip("timm")
    result = run(model=f"timm:{name}", epoch_length=1, evaluate="end")
    assert result.step_losses == pytest.approx(
        run(model=f"timm:{name}", epoch_length=1, stock=True).step_losses, rel=1e-4
    )
    assert result.metrics["test"]["samples"] == 13


class ViewingItsInput(nn.Linear):
    def forward(self, images):
        return super().forward(images.view(len(images), -1))


@pytest.mark.parametrize("model", [Viewing, ViewingItsInput(3072, 10)])
def test_a_model_that_cannot_take_channels_last_runs_without_and_says_so(model, run):
    result = run(model=model)
    assert (result.config["channels_last"], result.config["lower_convs"]) == (False, False)
    assert "channels_last and lower_convs are off" in result.warnings[0]
    with pytest.raises(ConfigError, match="Leave out --channels_last"):
        run(model=model, channels_last=True)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: linear(1000), r"the shape \(2, 1000\) for 2 images, not logits of the shape \(2, 10\)"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 10)), "cannot train on 32 px images"),
        (lambda: nn.Sequential(nn.Flatten(), nn.LSTM(3072, 10)), "gives a tuple"),
        (lambda: linear(10).requires_grad_(False), "no parameter to train"),
        (lambda: "resnet", "gave a str"),
        (lambda depth: linear(10), "TypeError: .*depth"),
        ("no_such_module:net", "Cannot import 'no_such_module'"),
        ("torchvision.models:resnet19", "has no function or class 'resnet19'. Did you mean"),
        ("timm:resnet19", "Did you mean timm:resnet"),
        ("timm:hf-hub:someone/net", "timm has no model"),
    ],
)
def test_a_model_that_does_not_fit_gets_a_clear_error(model, message, run):
    if str(model).startswith("timm"):
        pytest.importorskip("timm")
    with pytest.raises(ConfigError, match=message):
        run(model=model)


def test_batch_norm_that_cannot_be_half_is_a_warning(run):
    result = run(model=nn.Sequential(linear(10), nn.BatchNorm1d(10)), precision="amp-o3", epoch_length=1)
    assert "BatchNorm1d stay in fp32" in result.warnings[-1]


def test_without_timm_the_remedy_is_given(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ConfigError, match="pip install timm"):
        run(model="timm:resnet18")


def test_a_callable_that_cannot_reach_the_ranks_is_refused(run):
    lock = threading.Lock()
    with pytest.raises(ConfigError, match="cannot be sent to another process"):
        run(model=lambda: lock and linear(10), backend="gloo")


def test_a_users_model_is_built_once(run):
    calls = []
    run(model=lambda: calls.append(None) or Viewing())
    run(model=lambda: calls.append(None) or linear(10))
    assert len(calls) == 2


def test_a_model_that_loses_its_speed_ups_learns_what_it_does_without_them(run):
    assert run(model=Viewing).step_losses == run(model=Viewing, channels_last=False, lower_convs=False).step_losses
