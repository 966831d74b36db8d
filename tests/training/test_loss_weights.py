"""Any split of a batch over micro-batches and ranks must give the gradient of the whole batch."""

from functools import partial

import graph_stand_in
import pytest
import torch
from small_workloads import plain_loop
from support import run_here
from torch import nn
from torch.nn.functional import cross_entropy

import ignite_bench
from ignite_bench import ConfigError, Workload

LABELLED = (7, 0, 1, 0, 8, 0, 2, 0)  # of a sample's 8 tokens
QUICK = {"global_batch_size": 8, "max_epochs": 4, "lr": 1, "device": "cpu", "quiet": True}


def mean(model, batch):
    return cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def masked_mean(model, batch):
    """Over no token, its gradients are NaN too."""
    losses = cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten().clamp(min=0), reduction="none")
    return (losses * (mask := batch[1].flatten() >= 0)).sum() / mask.sum()


def labelled(batch):
    return (batch[1] >= 0).sum()


def with_weight(model, batch):
    return {"loss": mean(model, batch), "weight": labelled(batch)}


def with_a_number(model, batch):
    return {"loss": masked_mean(model, batch), "weight": int(labelled(batch))}


def own_step(model, batch, train, loss):
    with train.autocast():
        value = loss(model, batch)
    train.update(value)
    return value


def all_tokens(batch):
    return batch[0].numel()


WAYS = {
    "count": {"loss": mean, "count": labelled},
    "count, with a division by 0": {"loss": masked_mean, "count": labelled},
    "a tensor": {"loss": with_weight, "count": all_tokens},
    "a number": {"loss": with_a_number},
    "a step's count": {"step": partial(own_step, loss=masked_mean), "count": labelled},
    "a step's tensor": {"step": partial(own_step, loss=with_weight)},
}


def make(way="count", **changes):
    ids, labels = torch.randint(9, (2, 8, 8))
    labels[torch.arange(8) >= torch.tensor(LABELLED)[:, None]] = -100
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    return Workload(model, list(zip(ids, labels, strict=True)), **WAYS[way] | changes)


def whole_batch():
    return pytest.approx(plain_loop(make, 8, epochs=4, lr=1), rel=1e-5)


def as_a_rank(monkeypatch, way, **options):
    graph_stand_in.install(monkeypatch)
    return run_here(workload=partial(make, way), backend="gloo", threads=1, **QUICK | options).step_losses


@pytest.mark.parametrize("way", WAYS)
def test_micro_batches_and_ranks_give_the_whole_batchs_losses(way, two_ranks):
    assert ignite_bench.run(workload=partial(make, way), accumulate=8, **QUICK).step_losses == whole_batch()
    for accumulate in (1, 4):
        assert two_ranks(as_a_rank, way, accumulate=accumulate)[0] == whole_batch()


@pytest.mark.parametrize("way", ["count", "a tensor"])
def test_a_cuda_graph_does_not_bake_in_the_weights(way, two_ranks):
    assert two_ranks(as_a_rank, way, cuda_graph=True)[0] == whole_batch()


def test_the_test_loss_is_weighted_too():
    built = []

    def factory():
        data = make().data
        built.append(make("a tensor", test_data=data))
        return built[0]

    result = ignite_bench.run(workload=factory, accumulate=4, **QUICK)
    expected = mean(built[0].model, torch.utils.data.default_collate(built[0].test_data))
    assert result.metrics["test"] == {"loss": pytest.approx(expected.item(), rel=1e-5), "samples": 64}


@pytest.mark.parametrize("weight", [-1, "3", torch.ones(2), float("nan")], ids=str)
def test_a_weight_that_is_no_count_is_refused(weight):
    factory = partial(make, loss=lambda model, batch: {"loss": mean(model, batch), "weight": weight})
    with pytest.raises(ConfigError, match="Give one number"):
        ignite_bench.run(workload=factory, **QUICK)
