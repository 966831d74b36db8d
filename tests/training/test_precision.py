import copy
import math

import pytest
import torch
from support import CPU, as_step, epoch_of, feed_for, learner_for, resolved
from torch import nn

from ignite_bench import DeviceError
from ignite_bench.kernels.lowering import lower_convolutions
from ignite_bench.reports.summary import format_summary
from ignite_bench.runner import resolution
from ignite_bench.training.precision.policy import Precision


@pytest.fixture
def config_for(tiny_cifar):
    return lambda **options: resolved(dataset_path=tiny_cifar, batch_size=8, **options)[0]


def output_and_gradients(forward, weight, input):
    input = input.clone().requires_grad_()
    output = forward(input)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    return output, *torch.autograd.grad(output, (input, weight), upstream)


@pytest.mark.parametrize(("precision", "half"), [("amp-bf16", torch.bfloat16), ("amp-fp16", torch.float16)])
@pytest.mark.parametrize("kind", ["linear", "conv", "lowered"])
def test_emulation_rounds_as_half_precision_hardware_does(precision, half, kind, config_for):
    torch.manual_seed(0)
    layer = nn.Linear(4, 16, bias=False) if kind == "linear" else nn.Conv2d(8, 16, 3, padding=1, bias=False)
    input = torch.randn(4, 8, 4, 4)

    # The reference: half operands, exact products, one rounding of each result.
    def exact(input):
        weight = layer.weight.to(half).double()
        return torch.func.functional_call(layer, {"weight": weight}, input.to(half).double()).to(half)

    expected = output_and_gradients(exact, layer.weight, input)
    if kind == "lowered":
        lower_convolutions(layer)
    emulation = Precision(layer, config_for(precision=precision, emulate=True), CPU)
    emulated = output_and_gradients(lambda input: emulation.forward(layer, input), layer.weight, input)
    for value, reference in zip(emulated, expected, strict=True):
        assert value.dtype == reference.dtype
        assert (value == reference).float().mean() > 0.98
        torch.testing.assert_close(value.to(half), reference.to(half))


@pytest.mark.parametrize(("precision", "overflows"), [("amp-fp16", True), ("amp-bf16", False)])
def test_emulated_fp16_overflows_and_bf16_does_not(precision, overflows, config_for):
    layer = nn.Linear(1, 1)
    nn.init.constant_(layer.weight, 300)
    product = Precision(layer, config_for(precision=precision, emulate=True), CPU).forward(
        layer, torch.full((1, 1), 300.0)
    )
    assert math.isinf(product.item()) == overflows


@pytest.mark.parametrize("precision", ["amp-bf16", "amp-fp16", "amp-o2", "amp-o3"])
def test_an_emulated_run_follows_pytorchs_own_kernels(precision, run):
    options = {"precision": precision, "epoch_length": 2, "warmup_steps": 0}
    emulated, native = run(emulate=True, **options), run(emulate=False, **options)
    assert emulated.step_losses == pytest.approx(native.step_losses, rel=5e-3)
    assert emulated.step_losses != run(**options | {"precision": "fp32"}).step_losses
    assert (emulated.emulated, native.emulated) == (True, False)
    assert "emulated precision" in format_summary(emulated)
    assert "tells nothing about AMP's speed" in " ".join(emulated.warnings)
    assert "emulated" not in format_summary(native).partition("\n")[0]


@pytest.mark.parametrize(("precision", "half"), [("amp-bf16", torch.bfloat16), ("amp-fp16", torch.float16)])
@pytest.mark.parametrize("stock", [True, False])
def test_native_amp_equals_a_plain_autocast_loop(precision, half, stock, run, tiny_cifar):
    def factory():
        return nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Flatten(), nn.Linear(64, 10))

    result = run(model=factory, precision=precision, emulate=False, stock=stock, lr=0.1, max_epochs=2)
    torch.manual_seed(0)
    model, loader = factory(), feed_for(dataset_path=tiny_cifar, batch_size=8, stock=True)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    scaler = torch.amp.GradScaler("cpu", enabled=half == torch.float16)
    for images, labels in epoch_of(loader, 1) + epoch_of(loader, 2):
        optimizer.zero_grad()
        with torch.autocast("cpu", half):
            losses.append(nn.functional.cross_entropy(model(images), labels))
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert result.step_losses == pytest.approx(torch.stack(losses).tolist(), rel=0 if stock else 5e-3)


@pytest.mark.parametrize("has_hardware", [True, False])
def test_amp_on_a_cpu_is_bf16_and_emulated_only_without_hardware(has_hardware, config_for, monkeypatch):
    monkeypatch.setattr(resolution, "has_half_hardware", lambda *_: has_hardware)
    config = config_for(precision="amp")
    assert (config.precision, config.emulate) == ("amp-bf16", not has_hardware)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("precision", ["amp-fp16", "amp-o2"])
@pytest.mark.parametrize(("loss_scale", "scale_afterwards"), [("dynamic", 2**15), (2048, 2048)])
def test_an_overflow_on_the_first_step_is_skipped_counted_and_harmless(
    fused, precision, loss_scale, scale_afterwards, config_for
):
    config = config_for(
        precision=precision, loss_scale=loss_scale, emulate=True, fused_optimizer=fused, lr=0.1, momentum=0.9
    )
    model = nn.Linear(1, 2, bias=False)
    nn.init.zeros_(model.weight)
    learner = learner_for(model, config)
    step, scaler = learner.step, learner.precision

    step(None, as_step(torch.tensor([[100.0]]), torch.tensor([0])))  # 100 * 0.5 * the scale does not fit fp16
    assert (scaler.skipped_steps, model.weight.flatten().tolist()) == (1, [0, 0])
    step(None, as_step(torch.tensor([[1.0]]), torch.tensor([0])))  # the gradient is (-0.5, 0.5)
    assert (scaler.skipped_steps, scaler.state_dict()["scaler"]["scaler"]["scale"]) == (1, scale_afterwards)
    assert model.weight.flatten().tolist() == pytest.approx([0.05, -0.05], rel=1e-3)


@pytest.mark.parametrize(("keep_batchnorm_fp32", "batchnorm_type"), [(None, torch.float32), (False, torch.float16)])
def test_amp_o2_has_a_half_model_with_fp32_masters_and_statistics(keep_batchnorm_fp32, batchnorm_type, config_for):
    model = nn.Sequential(nn.Conv2d(3, 10, 2), nn.BatchNorm2d(10), nn.Flatten())
    plain = copy.deepcopy(model)
    learner = learner_for(model, config_for(precision="amp-o2", keep_batchnorm_fp32=keep_batchnorm_fp32))
    assert (model[0].weight.dtype, model[1].weight.dtype) == (torch.float16, batchnorm_type)
    assert [weight.dtype for weight in learner.optimizers.param_groups[0]["params"]] == [torch.float32] * 4

    images = 5000 * torch.randn(8, 3, 2, 2, generator=torch.Generator().manual_seed(0))
    logits = []
    model[2].register_forward_hook(lambda *call: logits.append(call[2]))
    learner.step(None, as_step(images, torch.arange(8)))
    torch.testing.assert_close(logits[0].float(), plain(images), rtol=0, atol=0.02)
    assert model[1].running_var.max() > torch.finfo(torch.float16).max
    torch.testing.assert_close(model[1].running_var, plain[1].running_var, rtol=0.01, atol=0)
    assert model[1].num_batches_tracked == 1


@pytest.mark.parametrize(
    ("precision", "weights", "batchnorm", "optimized", "outputs"),
    [
        ("fp32", torch.float32, torch.float32, torch.float32, torch.float32),
        ("amp-fp16", torch.float32, torch.float32, torch.float32, torch.float16),
        ("amp-o2", torch.float16, torch.float32, torch.float32, torch.float16),
        ("amp-o3", torch.float16, torch.float16, torch.float16, torch.float16),
    ],
)
def test_the_types_of_each_level(precision, weights, batchnorm, optimized, outputs, config_for):
    model = nn.Sequential(nn.Conv2d(3, 10, 2), nn.BatchNorm2d(10), nn.Flatten())
    learner = learner_for(model, config_for(precision=precision))
    assert (model[0].weight.dtype, model[1].weight.dtype) == (weights, batchnorm)
    assert {weight.dtype for weight in learner.optimizers.param_groups[0]["params"]} == {optimized}
    types = []
    model[2].register_forward_hook(lambda *call: types.append(call[2].dtype))
    learner.step(None, as_step(torch.randn(8, 3, 2, 2), torch.arange(8)))
    assert types == [outputs]


def test_master_weights_keep_updates_that_fp16_would_lose(config_for):
    model = nn.Linear(1, 2, bias=False)
    nn.init.ones_(model.weight)
    step = learner_for(model, config_for(precision="amp-o2", loss_scale=1, lr=2**-12)).step
    for _ in range(32):  # each moves a weight by 2^-13, and fp16's next number after 1 is 1 + 2^-10
        step(None, as_step(torch.ones(1, 1), torch.tensor([0])))
    assert model.weight.flatten().tolist() == [1 + 2**-8, 1 - 2**-8]


def test_a_variable_that_would_make_the_label_untrue_is_refused(run, monkeypatch):
    monkeypatch.setenv("ONEDNN_DEFAULT_FPMATH_MODE", "BF16")
    with pytest.raises(DeviceError, match="would not be fp32"):
        run()
