"""`step=`, `optimizers=` and --clip_grad_norm, against loops in plain PyTorch."""

import copy
from dataclasses import replace
from functools import partial

import graph_stand_in
import numpy as np
import pytest
import torch
from small_workloads import plain_loop, seed_everything, tagging
from support import ROOT, run_here
from torch import nn
from torch.nn.functional import mse_loss, softplus
from torch.utils.checkpoint import checkpoint

import ignite_bench
from ignite_bench import ConfigError, Workload
from ignite_bench.machine import apex_install

QUICK = {"global_batch_size": 8, "max_epochs": 2, "device": "cpu", "quiet": True}


def critic_loss(model, batch):
    real, noise = batch[:, :3], batch[:, 3:]
    return softplus(-model["d"](real).float()).mean() + softplus(model["d"](model["g"](noise)).float()).mean()


def generator_loss(model, batch):
    return softplus(-model["d"](model["g"](batch[:, 3:])).float()).mean()


def gan_step(model, batch, train, critic_updates=1):
    for _ in range(critic_updates):
        with train.autocast():
            loss = critic_loss(model, batch)  # not detached: only "d" may get its gradients
        train.update(loss, "d")
    with train.autocast():
        loss = generator_loss(model, batch)
    train.update(loss, "g")
    return loss


def gan(width: int = 6, **changes):
    """Each sample holds its own noise, so that any number of ranks sees the same."""
    parts = {
        "model": nn.ModuleDict(
            {
                "g": nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 3)),
                "d": nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1)),
            }
        ),
        "data": torch.randn(24, 5) + torch.tensor([2.0, 2, 2, 0, 0]),
        "optimizers": lambda model: {
            "g": torch.optim.Adam(model["g"].parameters(), 0.02, eps=1e-4),
            "d": torch.optim.SGD(model["d"].parameters(), 0.2, momentum=0.5),
        },
        "step": gan_step,
    }
    return Workload(**parts | changes)


def plain_gan(max_norm=None, schedule=lambda step: ["d", "g"], rate=lambda step: 1):
    seed_everything(0)
    workload, losses = gan(), []
    model, optimizers = workload.model, workload.optimizers(workload.model)
    orders = [np.random.default_rng([0, epoch]).permutation(24) for epoch in (1, 2)]
    for step, rows in enumerate(np.concatenate(orders).reshape(-1, 8)):
        for name in schedule(step):
            model.zero_grad()
            loss = (critic_loss if name == "d" else generator_loss)(model, workload.data[rows])
            loss.backward()
            if max_norm:
                nn.utils.clip_grad_norm_(model[name].parameters(), max_norm)
            optimizers[name].param_groups[0]["lr"] = optimizers[name].defaults["lr"] * rate(step)
            optimizers[name].step()
        losses.append(loss.item())
    return losses


def plain_clipped(max_norm):
    def update(optimizer, closure):
        closure()
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_norm)
        optimizer.step()

    return plain_loop(with_sgd, 8, epochs=2, lr=1, update=update)


def with_sgd():
    return tagging(optimizer=None, defaults={"lr": 1})


def train(workload, **options):
    return ignite_bench.run(workload=workload, **QUICK | options)


def as_a_rank(monkeypatch, workload, **options):
    return run_here(workload=workload, backend="gloo", threads=1, **QUICK | options)


def close(expected, tolerance=1e-5):
    return pytest.approx(expected, rel=tolerance, abs=tolerance)


CASES = {
    "a GAN": (gan, {}, plain_gan),
    "a clipped GAN": (gan, {"clip_grad_norm": 0.05}, partial(plain_gan, 0.05)),
    "a clipped loss": (with_sgd, {"clip_grad_norm": 0.1}, partial(plain_clipped, 0.1)),
}


def test_the_references_differ_from_each_other():
    assert plain_gan() != close(plain_gan(0.05), 0.01)
    assert plain_clipped(0.1) != close(plain_clipped(1e9), 0.01)


@pytest.mark.parametrize("case", CASES)
def test_it_matches_a_plain_loop_on_one_rank_and_two_and_across_a_resume(case, two_ranks, tmp_path):
    workload, options, plain = CASES[case]
    expected = plain()
    assert train(workload, **options).step_losses == close(expected)
    for name, start in (("one", train), ("two", lambda *a, **k: two_ranks(as_a_rank, *a, **k)[0])):
        start(workload, max_epochs=1, checkpoint_dir=tmp_path / name, **options)
        resumed = start(workload, checkpoint_dir=tmp_path / name, resume=True, **options)
        assert (resumed.step_losses, len(resumed.restarts)) == (close(expected), 1)


@pytest.mark.parametrize("precision", ["amp-fp16", "amp-o2", "amp-bf16"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_clipping_sees_the_unscaled_gradient_of_the_whole_step(precision, accumulate):
    options = {"loss_scale": 1024} if precision != "amp-bf16" else {}
    result = train(with_sgd, clip_grad_norm=0.1, precision=precision, accumulate=accumulate, **options)
    assert result.step_losses == close(plain_clipped(0.1), 5e-3)


def test_resuming_with_other_clipping_is_refused():
    train(with_sgd, max_epochs=1, checkpoint_dir="saved")
    with pytest.raises(ignite_bench.CheckpointError, match="--clip_grad_norm was none, and is 1"):
        train(with_sgd, checkpoint_dir="saved", resume=True, clip_grad_norm=1)


@pytest.mark.parametrize("precision", ["amp-bf16", "amp-fp16", "amp-o2", "apex-o1", "apex-o2"])
def test_every_precision_follows_fp32(precision, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/stand_ins")
    monkeypatch.setattr(apex_install, "_will_use_cuda", lambda config: True)
    options = {"loss_scale": 256} if precision != "amp-bf16" else {}
    result = run_here(workload=gan, precision=precision, clip_grad_norm=0.5, **QUICK | options)
    assert result.step_losses == close(plain_gan(0.5), 0.02)


def test_the_loss_scale_changes_once_a_step_and_only_the_optimizer_that_overflowed_waits():
    scales, moved = [], []

    def overflowing(model, batch, train):
        before = copy.deepcopy(model.state_dict())
        for name in ("d", "d", "g"):
            with train.autocast():
                loss = generator_loss(model, batch) * (1e9 if name == "d" else 1e-3)
            if loss.requires_grad:
                loss.register_hook(lambda gradient: scales.append(gradient.item()))
            train.update(loss, name)
        moved.append({key[0] for key, value in model.state_dict().items() if not torch.equal(value, before[key])})
        return loss

    result = train(partial(gan, step=overflowing), precision="amp-fp16", max_epochs=1)
    first = scales.index(2**14) - 6  # steps that are undone come before and after
    assert scales[first : first + 9] == [2**16] * 3 + [2**15] * 3 + [2**14] * 3
    assert (moved[first // 3 :][:3], result.skipped_steps) == ([{"g"}] * 3, 3)


def test_optimizers_that_step_together_are_skipped_together():
    def one_overflows(model, batch):
        return generator_loss(model, batch) + 1e36 * model["d"][2].bias.sum().sin()

    built = []
    factory = lambda: built.append(gan(step=None, loss=one_overflows)) or built[-1]  # noqa: E731
    assert train(factory, precision="amp-fp16", clip_grad_norm=1, max_epochs=1).skipped_steps == 3
    seed_everything(0)
    torch.testing.assert_close(built[0].model.state_dict(), gan().model.state_dict(), rtol=0, atol=0)


def every_other_step(model, batch, train):
    with train.autocast():
        loss = critic_loss(model, batch)
    train.update(loss, "d")
    if train.iteration % 2 == 0:
        train.update(loss := generator_loss(model, batch), "g")
    return loss


SCHEDULES = {
    "twice": (partial(gan_step, critic_updates=2), lambda step: ["d", "d", "g"], 2 + 1),
    "every other step": (every_other_step, lambda step: ["d"] if step % 2 else ["d", "g"], 1 + 0.5),
}


@pytest.mark.parametrize("case", SCHEDULES)
def test_an_optimizer_may_step_twice_or_not_at_all(case, two_ranks):
    step, schedule, updates = SCHEDULES[case]
    [result, _] = two_ranks(as_a_rank, partial(gan, step=step), lr_schedule="linear")
    assert result.step_losses == close(plain_gan(schedule=schedule, rate=lambda step: 1 - step / 6))
    critic, generator = 4 * (3 * 6 + 6 + 6 + 1), 4 * (2 * 6 + 6 + 6 * 3 + 3)
    sent = 2 * critic + generator if updates == 3 else critic + generator / 2
    assert (result.summary["sync_bytes_per_step"], result.summary["mfu"] is None) == (sent, case != "twice")


@pytest.mark.parametrize("sync", ["fp16", "powersgd", "partial"])
def test_every_sync_strategy_takes_a_step(sync, two_ranks):
    [result, _] = two_ranks(as_a_rank, gan, sync=sync, phases=True)
    assert result.step_losses == close(plain_gan(), 2e-3 if sync == "fp16" else 0.1)


def test_only_the_products_that_an_update_needs_are_computed_and_counted():
    d, g = 3 * 6 + 6, 2 * 6 + 6 * 3  # multiplications in a forward pass; the first layers' are 18 and 12
    forward = (2 * d + g) + (d + g)
    backward = 2 * (2 * d - 18) + (d + 2 * g - 12)
    assert train(gan).arithmetic["flops_per_sample"] == 2 * (forward + backward)


def test_a_reentrant_checkpoint_gets_its_gradients():
    class Checkpointed(nn.Sequential):
        def forward(self, inputs):
            return checkpoint(super().forward, inputs.clone().requires_grad_(), use_reentrant=True)

    def factory():
        workload = gan()
        workload.model["g"] = Checkpointed(*workload.model["g"])
        return workload

    assert train(factory).step_losses == close(plain_gan())


def two_heads():
    """Independent of each other, so that their order does not matter."""

    def step(model, batch, train):
        for name, inputs in (("d", batch[:, :3]), ("g", batch[:, 3:])):
            with train.autocast():
                loss = model[name](inputs).float().square().mean()
            train.update(loss, name)
        return loss

    return gan(step=step)


@pytest.mark.parametrize("options", [{}, {"precision": "amp-o2", "loss_scale": 64}], ids=str)
def test_accumulation_equals_the_large_batch_and_says_when_it_may_not(options, two_ranks):
    [small, _] = two_ranks(as_a_rank, two_heads, accumulate=2, **options)
    large = train(two_heads, **options)
    assert small.step_losses == close(large.step_losses, 5e-3 if options else 1e-5)
    assert ["accumulated_before_updates" in [each["code"] for each in run.notices] for run in (small, large)] == [
        True,
        False,
    ]


def test_the_phases_of_all_updates_add_up():
    result = train(gan, phases=True)
    assert min(result.phases.values()) > 0
    assert sum(result.phases.values()) <= np.mean(result.step_seconds)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["fp32", "amp-o2"])
def test_a_cuda_graph_holds_all_updates(device, precision, monkeypatch):
    if device == "cpu":
        graph_stand_in.install(monkeypatch)

    def fused(model):
        return {name: torch.optim.Adam(part.parameters(), 0.02, fused=True) for name, part in model.items()}

    options = {"device": device, "precision": precision, "lr_schedule": "cosine", "clip_grad_norm": 0.1}
    eager, graphed = (train(partial(gan, optimizers=fused), cuda_graph=flag, **options) for flag in (False, True))
    assert (graphed.step_losses, graphed.passes[-1]) == (close(eager.step_losses, 2e-3), "cuda_graph")
    with pytest.raises(ConfigError, match=r"reads train\.iteration"):
        train(partial(gan, optimizers=fused, step=every_other_step), cuda_graph=True, device=device)


def test_compile_covers_each_model_that_the_step_calls(monkeypatch):
    graphs, compile = [], torch.compile
    backend = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", lambda function, mode: compile(function, backend=backend))
    assert train(gan, compile=True).step_losses == close(plain_gan())
    assert len(graphs) >= 2

    def past_the_models(model, batch, train):
        train.update(loss := model["d"][0](batch[:, :3]).mean(), "d")
        return loss

    with pytest.raises(ConfigError, match="does not take --compile: its step calls neither"):
        train(partial(gan, step=past_the_models), compile=True)


def step_that(action):
    def step(model, batch, train):
        loss = generator_loss(model, batch)
        action(loss, train)
        return loss

    return step


def within_autocast(loss, train):
    with train.autocast():
        train.update(loss, "g")


def sharing(model):
    return {name: torch.optim.SGD(model.parameters(), 0.1) for name in "ab"}


MISTAKES = {
    "no optimizer 'gen'.* Give one of g, d": ({"step": step_that(lambda loss, train: train.update(loss, "gen"))}, {}),
    "trains nothing": ({"step": step_that(lambda loss, train: None)}, {}),
    "after the `with` block": ({"step": step_that(within_autocast)}, {}),
    "would not run in amp-bf16": (
        {"step": step_that(lambda loss, train: train.update(loss))},
        {"precision": "amp-bf16"},
    ),
    "no gradient": ({"step": step_that(lambda loss, train: train.update(loss.detach(), "g"))}, {}),
    "step returns a NoneType": ({"step": lambda model, batch, train: None}, {}),
    "a parameter twice": ({"step": partial(gan_step, critic_updates=2)}, {"accumulate": 2}),
    "one of the optimizers that share it": (
        {"step": step_that(lambda loss, train: train.update(loss)), "optimizers": sharing},
        {},
    ),
    "no dict of them": ({"optimizers": lambda model: [torch.optim.SGD(model.parameters())]}, {}),
    "not trained": ({"optimizers": lambda model: {"d": torch.optim.SGD(nn.Linear(1, 1).parameters())}}, {}),
    "needs a closure": ({"optimizers": lambda model: {n: torch.optim.LBFGS(model[n].parameters()) for n in model}}, {}),
    "neither a loss nor a step": ({"step": None}, {}),
    "Leave out optimizer": ({"optimizer": torch.optim.SGD}, {}),
    "nothing to score": ({"test_data": [0]}, {}),
    "--lr has no effect": ({}, {"lr": 1}),
    "Give the workload infer=": ({}, {"inference": True}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_gets_its_remedy(message):
    changes, options = MISTAKES[message]
    with pytest.raises(ConfigError, match=message):
        train(partial(gan, **changes), **options)


def test_several_optimizers_may_share_one_loss():
    def loss(model, batch):
        return mse_loss(model["d"](model["g"](batch[:, 3:])), batch[:, :1])

    def one(model):
        groups = [{"params": model["g"].parameters(), "lr": 0.3}, {"params": model["d"].parameters(), "lr": 0.01}]
        return {"all": torch.optim.SGD(groups)}

    def two(model):
        return {name: torch.optim.SGD(model[name].parameters(), lr) for name, lr in (("g", 0.3), ("d", 0.01))}

    runs = [train(partial(gan, step=None, loss=loss, optimizers=each), clip_grad_norm=1) for each in (one, two)]
    assert runs[0].step_losses == close(runs[1].step_losses)


@pytest.fixture
def examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


@pytest.mark.usefixtures("examples")
def test_the_gan_example_runs_and_is_the_one_in_the_guide():
    result = train("gan:make", args="width=4", precision="amp", epoch_length=2)
    assert (result.status, result.unit, len(result.step_losses)) == ("completed", "images", 4)
    step = (ROOT / "examples/gan.py").read_text().partition("def step(")[2]
    assert step in (ROOT / "docs/guides/own-workload.md").read_text()


@pytest.mark.usefixtures("examples")
@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_diffusion_examples_copy_is_the_average_of_the_steps(accumulate):
    import diffusion

    built, weights = [], []

    def factory():
        built.append(diffusion.make(width=4))
        weights.append(built[0].model["network"][0].weight.detach().clone())
        note = lambda model, epoch: weights.append(model["network"][0].weight.detach().clone())  # noqa: E731
        return replace(built[0], before_epoch=note)

    result = train(factory, max_epochs=3, epoch_length=1, accumulate=accumulate, lr=0.1)
    first, _, *later = *weights, built[0].model["network"][0].weight
    expected = 0.9**3 * first + 0.1 * (0.9**2 * later[0] + 0.9 * later[1] + later[2])
    torch.testing.assert_close(built[0].model["average"][0].weight, expected)
    assert result.metrics["test"]["samples"] == 64


@pytest.mark.learning
@pytest.mark.usefixtures("examples")
def test_the_distillation_examples_student_follows_a_teacher_that_stays_as_it_is(seed):
    import distillation

    built = []
    result = train(lambda: built.append(distillation.make()) or built[0], global_batch_size=64, seed=seed)
    seed_everything(seed)
    teacher = distillation.make().model["teacher"].state_dict()
    torch.testing.assert_close(built[0].model["teacher"].state_dict(), teacher, rtol=0, atol=0)
    assert result.epochs[1]["loss"] < result.step_losses[0] / 3
