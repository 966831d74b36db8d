"""A workload that has no images, classes or cross-entropy goes through the whole runner."""

from functools import partial

import pytest
import torch
from ignite.metrics import MeanSquaredError
from torch import nn

from ignite_bench import RunConfig
from ignite_bench.results.builder import ResultBuilder
from ignite_bench.runner import run as run_module
from ignite_bench.runner.resolution import resolve

# fp16 cannot hold these ids: from 2,048 on, it has only even numbers.
TOKENS = torch.arange(2049, 2097, 2).view(4, 2, 3)


class Batches(list):
    epoch = 1

    def settle(self):
        pass


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(2100, 1)

    def forward(self, tokens, gain):
        return {"values": self.embedding(tokens)[..., 0] * gain}


class Regression:
    """Workload, Feed and Objective in one. Batches are dicts, and the units are tokens."""

    hits, can_be_resident = None, True
    train = Batches({"tokens": tokens, "gain": torch.ones(())} for tokens in TOKENS)

    def with_defaults(self, config, share):
        open_options = {
            "dataset": "synthetic",
            "num_classes": 2,
            "image_size": 1,
            "evaluate": "epoch",
            "num_workers": 0,
        }
        return config.with_defaults(open_options | dict.fromkeys(("resident_data", "prefetch", "fast_crops"), False))

    def describe(self, settings):
        return {"name": "ids", "synthetic": True, "fingerprint": "ids", "train_samples": 8, "full_epoch_steps": 4}, []

    def build_model(self, settings):
        return Model()

    def try_model(self, model, settings):
        model(**self.train[0])

    def count(self, batch):
        return batch["tokens"].numel()

    def predict(self, forward, batch):
        return forward(**batch)["values"].float(), torch.zeros(2, 3)

    def loss(self, forward, batch):
        return nn.functional.mse_loss(*self.predict(forward, batch)), {}

    def metrics(self, device):
        return {"loss": MeanSquaredError(device=device)}

    def evaluation(self, split):
        return self.train

    def findings(self):
        return {}, []

    objective = open_feed = lambda self, *_: self
    check = close = load_state_dict = lambda self, *_: None
    prepare = lambda self, batch: batch  # noqa: E731
    waited_seconds = lambda self: 0  # noqa: E731
    state_dict = lambda self: {}  # noqa: E731


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-6), ("amp-o2", 5e-3)])
def test_it_learns_what_a_plain_loop_does_also_across_a_resume(precision, tolerance, monkeypatch):
    monkeypatch.setattr(run_module, "resolve", partial(resolve, opener=lambda *_: Regression()))
    options = {"precision": precision, "lr": 0.5, "device": "cpu", "checkpoint_dir": "saved", "resume": True}
    options |= {"phases": True, "quiet": True} | ({"loss_scale": 128} if precision == "amp-o2" else {})
    for epochs in (1, 2):
        result = run_module.run_rank(RunConfig(max_epochs=epochs, **options), ResultBuilder())

    torch.manual_seed(0)
    model, losses = Model(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for tokens in [*TOKENS, *TOKENS]:
        optimizer.zero_grad()
        losses.append(model.embedding(tokens).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert result.step_losses == pytest.approx(torch.stack(losses).tolist(), rel=tolerance)
    assert [(epoch["samples"], epoch["accuracy"]) for epoch in result.epochs] == [(24, None)] * 2
    assert (result.metrics["test"]["samples"], len(result.restarts)) == (24, 1)
