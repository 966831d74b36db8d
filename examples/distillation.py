"""A student that learns from a frozen teacher. It has one loss, and so needs no step of its own.

python -m ignite_bench fp32 --workload examples.distillation:make --args "temperature=4"
"""

import torch
from ignite.metrics import Accuracy
from torch import nn
from torch.nn.functional import kl_div

import ignite_bench


def network(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(16, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 4))


def make(temperature: float = 2.0) -> ignite_bench.Workload:
    def loss(model, inputs):
        with torch.no_grad():
            targets = (model["teacher"](inputs).float() / temperature).softmax(1)
        guesses = (model["student"](inputs).float() / temperature).log_softmax(1)
        return kl_div(guesses, targets, reduction="batchmean") * temperature**2

    teacher = network(256).eval().requires_grad_(False)  # it stays in this mode; load its weights here
    inputs = torch.randn(2304, 16)
    return ignite_bench.Workload(
        model=nn.ModuleDict({"teacher": teacher, "student": network(32)}),
        data=inputs[256:],
        test_data=inputs[:256],
        loss=loss,
        predict=lambda model, inputs: (model["student"](inputs), model["teacher"](inputs).argmax(1)),
        metrics={"accuracy": Accuracy()},  # how often the two agree
        defaults={"optimizer": "adamw", "lr": 0.01},
    )
