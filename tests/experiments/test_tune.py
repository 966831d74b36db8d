"""tune's decisions on simulated machines, whose best setting is known, and then the whole of it on a real one."""

import itertools
import os
import shlex
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import small_models
from scipy import stats
from simulated_machine import GIB, Machine
from support import ROOT, command

import ignite_bench
from ignite_bench import ConfigError, ResultFileError, RunError
from ignite_bench.cli.main import main
from ignite_bench.comparison.intervals import next_value
from ignite_bench.experiments.tuning import trial_runner
from ignite_bench.experiments.tuning.budget import Budget
from ignite_bench.experiments.tuning.plan import TuningPlan
from ignite_bench.options.command_line import python_call, runnable_command
from ignite_bench.results.builder import ResultBuilder


@pytest.fixture(scope="module")
def like(tiny_cifar):
    return ignite_bench.run(tiny_cifar, model="small_models:tiny", batch_size=8, max_epochs=1, device="cpu", quiet=True)


@pytest.fixture
def machine(like, monkeypatch):
    return lambda rate, **traits: Machine(like, rate, **traits).install(monkeypatch)


def tune(**options):
    return ignite_bench.tune(**{"model": "resnet18", "budget": 300, "quiet": True} | options)


def words(tuning):
    return " ".join(str(tuning).split())


def typical(config):
    """Lowering pays only in fp32, and the rate peaks at batch 128."""
    is_half, batch = config["precision"] == "amp-bf16", config["batch_size"]
    rate = 500 * (1.6 if is_half else 1) * {16: 0.7, 32: 1, 64: 1.26, 128: 1.31}.get(batch, 1.2 if batch > 32 else 0.4)
    rate *= 1 if config["lower_convs"] else 1.15 if is_half else 0.5
    return rate * (1 if config["channels_last"] else 0.9) * config["threads"] / 2 * (0.9 if config["compile"] else 1)


def test_it_finds_the_best_setting_and_says_what_each_change_gave(machine):
    box = machine(typical)
    tuning = tune()
    assert tuning.changes == {"precision": "amp-bf16", "batch_size": 128, "lower_convs": False}
    assert tuning.speed_up.value == pytest.approx(1.6 * 1.31 * 1.15)
    assert (tuning.knee, box.now <= 300) == (64, True)
    assert tuning.command == (
        "python -m ignite_bench run --model=resnet18 --precision=amp-bf16 --batch_size=128 --lower_convs=false"
    )
    for expected in (
        "amp-bf16 1.60x changes what is learned batch_size=128 1.31x changes what is learned lower_convs=false 1.15x A",
        "No change that learns the same was shown to be faster",
        "threads=1 (0.50x)",
        "measured with amp-bf16.",
        "num_workers (the data stays on the device)",
    ):
        assert expected in words(tuning)
    assert sum(config["threads"] == 1 for config in box.ran) == 1  # a clear loser


@pytest.mark.parametrize("seed", range(8))
def test_under_noise_it_ends_on_time_near_the_best(seed, machine, like):
    box = machine(typical, noise=0.015, seed=seed)
    tuning = tune()
    grid = {"precision": ("fp32", "amp-bf16"), "batch_size": (32, 64, 128, 256), "lower_convs": (True, False)}
    start = like.config | {"threads": 2}
    best = max(typical(start | dict(zip(grid, each, strict=True))) for each in itertools.product(*grid.values()))
    assert typical(start | tuning.changes) >= 0.95 * best
    assert box.now <= 300


@pytest.mark.parametrize("budget", [15, 40, 70, 120])
def test_a_short_budget_is_kept_and_nothing_unconfirmed_is_advised(budget, machine):
    box = machine(typical, noise=0.01)
    tuning = tune(budget=budget)
    assert box.now <= budget
    assert tuning.speed_up.low > 1 if tuning.changes else "budget" in words(tuning)


def test_a_slow_step_still_gets_a_search_and_a_confirmed_winner(machine):
    def rate(config):
        return 7 * (2 if config["num_workers"] else 1) * (1.5 if config["precision"] == "amp-bf16" else 1)

    box = machine(rate, loader_share=0.9, defaults={"resident_data": False})
    tuning = tune(budget=400)
    assert (tuning.speed_up.value, box.now <= 400) == (pytest.approx(3), True)
    assert "no time to confirm the changes that learn the same on their own" in words(tuning)
    assert "A larger --budget would also try: " in words(tuning)


def test_a_budget_too_short_for_one_run_is_an_error(machine):
    machine(typical)
    with pytest.raises(RunError, match="longer than --budget 5"):
        tune(budget=5)


def test_when_nothing_helps_it_says_so(machine):
    machine(lambda config: 500)
    tuning = tune(batch_size=32)
    assert (tuning.changes, tuning.speed_up) == ({}, None)
    assert "No change that was tried makes it faster" in words(tuning)


def test_a_winner_by_luck_is_not_advised(machine):
    lucky = iter([600])
    machine(lambda config: next(lucky, 500) if config["threads"] == 1 else 500, noise=0.002)
    tuning = tune(vary="threads")
    assert tuning.changes == {}
    assert "threads=1 won the search, but measured again, it is not shown to be faster" in words(tuning)


def test_what_is_given_is_fixed_even_at_its_default_and_vary_narrows(machine):
    box = machine(typical)
    tune(precision="fp32", compile=False, global_batch_size=32)
    assert {(c["precision"], c["compile"], c["batch_size"]) for c in box.ran} == {("fp32", False, 32)}
    machine(typical)
    assert tune(vary=["Batch-Size"]).changes == {"batch_size": 128}


@pytest.mark.parametrize(
    "in_fp32", [{(0, 2): 1.22, (2, 1): 1.13}, {(0, 2): 1.05, (2, 1): 0.95}], ids=["second", "behind"]
)
def test_workers_race_again_in_the_new_precision_before_the_budget_goes_on_batches(in_fp32, machine):
    """A faster step leaves the cores to the loader."""

    def rate(config):
        rates = in_fp32 if config["precision"] == "fp32" else {(1, 2): 1.11, (0, 2): 1.5, (2, 1): 2.1}
        return 14 * rates.get((config["num_workers"], config["threads"]), 1)

    machine(rate, defaults={"resident_data": False, "num_workers": 1})
    assert tune().changes == {"precision": "amp-bf16", "num_workers": 2, "threads": 1}


def test_no_setting_races_under_two_names(machine):
    machine(lambda config: 500 if config["num_workers"] else 800, defaults={"resident_data": False, "num_workers": 1})
    tuning = tune(vary="num_workers,threads")
    assert tuning.changes == {"num_workers": 0}
    assert "num_workers=0 (" not in words(tuning).partition("Not taken:")[2]


@pytest.mark.parametrize(("share", "expected"), [(0.02, {}), (0.5, {"num_workers": 1, "threads": 1})])
def test_workers_are_searched_only_where_loading_counts(share, expected, machine):
    rate = lambda config: 800 if (config["num_workers"], config["threads"]) == (1, 1) else 500  # noqa: E731
    box = machine(rate, loader_share=share, defaults={"resident_data": False})
    assert tune(vary="num_workers,threads").changes == expected
    assert any(config["num_workers"] for config in box.ran) == bool(expected)


def test_a_compiled_winner_is_confirmed_in_time_and_is_the_answer_that_learns_the_same(machine):
    box = machine(
        lambda c: 500 * (1.3 if c["compile"] else 1) * (1.5 if c["precision"] != "fp32" else 1), compile_seconds=60
    )
    tuning = tune(vary="precision,compile")
    assert (tuning.changes, box.now <= 300) == ({"precision": "amp-bf16", "compile": "default"}, True)
    assert "With only the changes that learn the same, it runs at 1.300 times" in words(tuning)
    assert "ignite_bench run --model=resnet18 --compile=default" in words(tuning)


def test_a_compiler_that_does_not_finish_leaves_time_for_the_rest(machine):
    box = machine(typical, compile_seconds=10_000)
    assert (tune(vary="precision,compile").changes, box.now <= 300) == ({"precision": "amp-bf16"}, True)


def test_a_setting_that_is_refused_is_named_with_its_cause(machine):
    machine(lambda config: 500 * config["channels_last"])
    assert "Did not run: channels_last=false (It is refused)" in words(tune(vary="channels_last"))


def test_on_a_gpu_the_largest_batch_is_bisected(machine):
    machine(lambda config: 10_000, device="cuda:0", bytes_per_sample=10 * 2**20)
    tuning = tune(vary="batch_size", budget=600)
    assert 1536 / 1.1 <= tuning.largest_batch < 1536
    assert "does not fit in memory" in words(tuning)


def test_the_search_for_the_largest_batch_starts_from_fits_answer(machine):
    box = machine(lambda config: 10_000, device="cuda:0", bytes_per_sample=10 * 2**20, traced_batch=1472)
    assert tune(vary="batch_size", budget=600).largest_batch == 1472
    assert next(config["batch_size"] for config in box.ran if config["max_time"] == 1e-9) == 1472


def test_on_a_cpu_no_batch_comes_near_the_machines_memory(machine):
    box = machine(lambda config: 100 * config["batch_size"] ** 0.5, bytes_per_sample=40 * 2**20)
    tuning = tune(vary="batch_size", budget=600)
    assert 10 * GIB < GIB + tuning.largest_batch * 40 * 2**20 <= 12 * GIB
    assert max(config["batch_size"] for config in box.ran) == tuning.largest_batch


def test_a_default_batch_that_does_not_fit_is_halved_and_a_given_one_is_not(machine):
    machine(lambda config: 500, device="cuda:0", bytes_per_sample=GIB)
    assert tune(vary="batch_size").changes == {"batch_size": 8}
    with pytest.raises(ignite_bench.OutOfMemory, match="starting point"):
        tune(batch_size=32)


def test_checkpointing_is_raced_only_where_memory_is_the_limit(machine):
    def rate(config):
        return 100 * config["batch_size"] ** 0.5 * (0.8 if config["activation_checkpointing"] else 1)

    traits, names = {"device": "cuda:0", "kept_by_checkpointing": 0.3}, "batch_size,activation_checkpointing"
    machine(rate, bytes_per_sample=GIB // 3, **traits)
    assert tune(vary=names, budget=900).changes == {"activation_checkpointing": True, "batch_size": 64}
    machine(rate, bytes_per_sample=GIB // 3, accuracy=lambda config: 0.9 - config["batch_size"] / 1000, **traits)
    assert tune(vary=names, budget=900, max_accuracy_drop=1).changes == {}
    box = machine(typical, **traits)
    assert "activation_checkpointing (memory is not the limit)" in words(tune(vary=names))
    assert not any(config["activation_checkpointing"] for config in box.ran)


def test_a_given_batch_that_does_not_fit_is_tried_with_checkpointing(machine):
    machine(lambda config: 500, device="cuda:0", bytes_per_sample=GIB, kept_by_checkpointing=0.3)
    assert "--activation_checkpointing=true" in tune(batch_size=32).command


def test_only_the_changes_that_hold_their_accuracy_are_kept(machine):
    machine(
        typical,
        accuracy=lambda c: 0.9 - 0.03 * (c["batch_size"] > 32) + (c["seed"] + (c["precision"] == "fp32")) % 3 / 1000,
    )
    tuning = tune(max_accuracy_drop=1)
    assert tuning.changes == {"precision": "amp-bf16", "lower_convs": False}
    assert "With amp-bf16, batch_size=128, accuracy changes by -3.00" in words(tuning)
    machine(typical, accuracy=lambda c: 0.9 + (c["seed"] - 1) * (c["precision"] != "fp32") / 50)
    undecided = tune(max_accuracy_drop=1, vary="precision")
    assert undecided.changes == {}
    assert "may be over 1, so it is left out" in words(undecided)


def test_accuracy_is_not_compared_on_synthetic_data_or_on_unequal_training(machine, like, monkeypatch):
    machine(typical)
    tuning = tune(max_accuracy_drop=1, vary="batch_size", epoch_length=10)
    assert tuning.changes == {}
    assert "it trained on another number of samples" in words(tuning)
    assert "s more to check accuracy" in words(tuning)
    monkeypatch.setitem(like.dataset, "synthetic", True)
    with pytest.raises(ConfigError, match="synthetic data says nothing"):
        tune(max_accuracy_drop=1)


def test_a_default_batch_that_was_ended_for_memory_before_it_was_resolved_is_halved(machine, monkeypatch):
    box = machine(lambda config: 500)
    ended = ResultBuilder(config={"batch_size": None}).build("out_of_memory", "Ended.")
    monkeypatch.setattr(
        trial_runner, "run_trial", lambda t, deadline, **_: box.run([t], deadline)[0] if t.config.batch_size else ended
    )
    assert tune(vary="batch_size").changes == {"batch_size": 128}


def test_an_answer_for_inference_does_not_speak_of_learning(machine):
    machine(typical)
    text = words(tune(inference=True))
    assert "amp-bf16 1.60x changes the outputs" in text
    assert "learn" not in text


def test_it_goes_on_after_an_interruption_without_racing_again(machine):
    whole = machine(typical)
    expected = tune(compile=False).changes
    machine(typical, interrupt_after=8)
    with pytest.raises(KeyboardInterrupt):
        tune(compile=False, output="trials")
    kept = {path: path.read_bytes() for path in Path("trials").glob("search/*.json")}
    rest = machine(typical, seed=1)
    tuning = tune(compile=False, output="trials")
    assert tuning.changes == expected
    assert len(kept) >= 6
    assert {path: path.read_bytes() for path in kept} == kept
    assert sum(config["batch_size"] == 16 for config in whole.ran) == 1
    assert not any(config["batch_size"] == 16 for config in rest.ran)
    assert ignite_bench.compare("trials/confirmation").rows[1].speed_up == tuning.speed_up
    assert Path("trials/answer.txt").read_text() == f"{tuning}\n"


def test_a_folder_of_other_work_is_refused_and_kept(machine, like, monkeypatch):
    machine(typical)
    tune(vary="precision", output="trials")
    with pytest.raises(ResultFileError, match="another command"):
        tune(vary="precision", output="trials", model="resnet50")
    monkeypatch.setattr(like, "parameters", 7)
    with pytest.raises(ResultFileError, match="another model, dataset or machine"):
        tune(vary="precision", output="trials")
    assert Path("trials/answer.txt").exists()
    tune(vary="threads", output="trials", overwrite=True)
    assert not list(Path("trials").glob("*/*bf16*"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": "workers"}, "Did you mean num_workers"),
        ({"vary": ","}, "--vary takes some of"),
        ({"vary": "threads", "threads": 1}, "both given"),
        ({"budget": 0}, "above 0"),
        ({"max_accuracy_drop": 1, "inference": True}, "Leave out --inference"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(ConfigError, match=message):
        tune(**options)


def test_a_model_from_python_is_named_so_that_the_line_runs(monkeypatch):
    assert runnable_command({"model": small_models.tiny}) == "python -m ignite_bench run --model=small_models:tiny"
    assert python_call({"model": small_models.tiny, "lr": 0.1}) == "ignite_bench.run(model='small_models:tiny', lr=0.1)"

    def mine():
        """As in a notebook."""

    mine.__module__ = "__main__"
    monkeypatch.setattr(sys.modules["__main__"], "mine", mine, raising=False)
    assert (runnable_command({"model": mine}), python_call({"model": mine})) == (None, "ignite_bench.run(model=mine)")
    assert python_call({"model": partial(small_models.tiny)}) is None


def test_the_promised_rate_has_students_prediction_interval():
    logs = np.log(rates := [95, 100, 108])
    expected = stats.t.interval(0.95, 2, logs.mean(), logs.std(ddof=1) * (1 + 1 / 3) ** 0.5)
    assert (next_value(rates).low, next_value(rates).high) == pytest.approx(np.exp(expected))


def test_a_trial_is_ended_when_the_machines_memory_runs_low(monkeypatch):
    readings = itertools.chain([16 * GIB] * 3, itertools.repeat(GIB))
    monkeypatch.setattr(trial_runner, "available_memory", lambda: next(readings))
    runner = trial_runner.TrialRunner(TuningPlan.from_options({"model": "resnet18"}), Budget(600, quiet=True))
    assert runner.alone(runner.trial({}, **trial_runner.briefly(600))).status == "out_of_memory"


@pytest.mark.slow
def test_the_command_finds_a_planted_gain_and_its_line_runs(tiny_cifar):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    flags = ["--model=small_models:slow_with_channels_last", "--batch_size=8", "--max_epochs=1", "--threads=1"]
    code = "from ignite_bench.experiments.tuning import budget, confirmation; from ignite_bench.cli.main import main; "
    code += "budget.LONGEST_RACE, confirmation.MOST_REPEATS = 0.5, 3; import sys; sys.exit(main(sys.argv[3:]))"
    flags += ["--device=cpu", "--lower_convs=false", "--vary=channels_last"]
    done = command("tune", tiny_cifar, *flags, python=(sys.executable, "-c", code), env=environment)
    assert done.returncode == 0, done.stderr
    [line] = [line for line in done.stdout.splitlines() if line.startswith("  python -m")]
    assert line.endswith("--channels_last=false")
    assert main(shlex.split(line)[3:]) == 0
    assert len(list(Path("runs").glob("tune-*/confirmation/*.json"))) == 6


def test_a_report_of_a_tuning_or_its_folder_has_the_answer_and_the_confirmation_alone(machine):
    machine(typical)
    tuning = tune(output="tuned")
    for number, source in enumerate((tuning, "tuned")):
        assert [row["speed_up"] for row in ignite_bench.compare(source).to_dicts()][:2] == pytest.approx(
            [1, 1.6 * 1.31 * 1.15]
        )
        for ending in ("html", "md"):
            text = ignite_bench.report(source, output=f"{number}.{ending}").read_text()
            assert "What tune found" in text
            assert tuning.command in text
