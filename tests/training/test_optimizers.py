import copy

import pytest
import torch
from support import epoch_of, feed_for
from torch import nn

from ignite_bench import RunConfig
from ignite_bench.training.optimizers import OPTIMIZERS


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("weight_layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("gradient_layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_fused_sgd_equals_plain_sgd_in_any_layout(momentum, weight_layout, gradient_layout):
    torch.manual_seed(0)
    settings = {"lr": 0.1, "momentum": momentum, "weight_decay": 0.01}
    plain = nn.Conv2d(5, 7, 3)
    fused = copy.deepcopy(plain).to(memory_format=weight_layout)
    optimizers = [
        torch.optim.SGD(plain.parameters(), **settings),
        OPTIMIZERS["sgd"]([{"params": list(fused.parameters())}], RunConfig(**settings), fused=True),
    ]
    for _ in range(3):
        plain.weight.grad = torch.randn_like(plain.weight)
        fused.weight.grad = plain.weight.grad.clone(memory_format=gradient_layout)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(fused.state_dict(), plain.state_dict())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fused_sgd_updates_half_precision_weights(dtype):
    weight = torch.ones(100, dtype=dtype)
    config = RunConfig(lr=0.125, momentum=0.5, weight_decay=0)
    optimizer = OPTIMIZERS["sgd"]([{"params": [weight]}], config, fused=True)
    for _ in range(2):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    assert weight.tolist() == [1 - 0.125 - 0.125 * 1.5] * 100


@pytest.mark.parametrize("stock", [False, True])
def test_an_adamw_run_equals_a_plain_loop(stock, run, tiny_cifar):
    def factory():
        convolutions = [nn.Conv2d(3, 6, 8, 8), nn.Conv2d(6, 7, 3, 1, 1), nn.Tanh(), nn.Conv2d(7, 5, 3, 2, 1)]
        return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(20, 10))

    result = run(model=factory, optimizer="adamw", stock=stock, max_epochs=2)
    torch.manual_seed(0)
    model, loader = factory(), feed_for(dataset_path=tiny_cifar, batch_size=8, stock=True)
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for images, labels in epoch_of(loader, 1) + epoch_of(loader, 2):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(model(images), labels))
        losses[-1].backward()
        optimizer.step()
    assert result.step_losses == pytest.approx(torch.stack(losses).tolist(), rel=1e-5)
