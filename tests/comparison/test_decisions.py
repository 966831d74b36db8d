"""Verdicts, paired intervals and gates, from made-up results."""

import json
import re
import shutil

import numpy as np
import pytest
from made_up import folder_of, repeats, result
from scipy import stats

from ignite_bench import compare
from ignite_bench.cli.main import main
from ignite_bench.comparison.intervals import SEQUENTIAL_LEVEL
from ignite_bench.results.notices import notice

STEADY = (99.9, 100, 100.1)


def in_turns(*sides, **options):
    made = [repeats(*speeds, lr=number, **options) for number, speeds in enumerate(sides, 1)]
    for runs in made:
        for repeat, run in enumerate(runs):
            run.turns = {"id": str(repeat), "others": []}
    return made


def test_runs_that_took_turns_give_one_ratio_a_repeat_also_from_their_files():
    base, new = (60, 100, 140, 90), (63.1, 104.9, 147.2, 94.4)
    sides = in_turns(base, new)
    row = compare(folder_of("a", sides[0]), folder_of("b", sides[1][::-1])).to_dicts()[1]
    expected = stats.ttest_rel(np.log(new), np.log(base)).confidence_interval()
    assert (row["speed_up_low"], row["speed_up_high"]) == pytest.approx(np.exp(expected))
    assert row["outcome"] == "faster"
    assert compare(repeats(*base), repeats(*new)).to_dicts()[1]["outcome"] == "cannot tell"


def test_a_repeat_that_took_no_turns_is_left_out_of_the_ratio_and_that_is_said():
    base, new = in_turns((100, 200, 100), (110, 220.2, 500))
    new[2].turns = None
    comparison = compare(base, new)
    assert comparison.to_dicts()[1]["speed_up"] == pytest.approx(1.1005, abs=1e-4)
    assert "from the 2 repeats that took turns" in str(comparison.warnings)


@pytest.mark.parametrize("noise", [0.005, 0.01, 0.015, 0.02, 0.03, 0.05])
def test_stopping_once_the_interval_is_narrow_keeps_false_alarms_at_5_percent(noise, script):
    assert script("turns").false_alarms(noise, SEQUENTIAL_LEVEL, simulations=4000) < 0.055


def test_the_usual_level_would_not(script):
    assert script("turns").false_alarms(0.02, 0.95, simulations=4000) > 0.065


@pytest.mark.parametrize(
    ("new", "words", "winner"),
    [
        ((109, 110, 111), "so it is faster.", "lr=2"),
        ((89, 90, 91), "so it is slower.", "lr=1"),
        ((99, 100, 101), "so they are the same within 3%.", None),
        ((95, 104, 112), "would narrow the interval to 2.5% either way.", None),
    ],
)
def test_a_verdict_is_one_of_four_and_only_a_shown_winner_is_named(new, words, winner):
    comparison = compare(*in_turns(STEADY, new))
    assert comparison.verdict.endswith(words)
    assert (comparison.winner, "The fastest setting" in str(comparison)) == (winner, winner is not None)


def test_of_many_settings_none_is_named_while_two_cannot_be_told_apart():
    comparison = compare(*in_turns(STEADY, (150, 180, 210), (170, 175, 180)))
    assert comparison.verdict.startswith("No setting is shown to be the fastest. Cannot tell which is faster: lr=2")
    assert comparison.winner is None


def test_the_further_repeats_are_the_fewest_that_would_tell():
    logs = np.log((1.0, 1.1, 1.2))
    verdict = compare(*in_turns((100, 100, 100), 100 * np.exp(logs))).verdict
    total = int(re.search(r"About (\d+) repeats", verdict)[1])
    before, after = (stats.t.ppf(0.975, n - 1) * logs.std(ddof=1) / n**0.5 for n in (total - 1, total))
    assert after < np.log(1.05) / 2 < before


FAST = (199, 200, 201)


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        (repeats(*FAST, batch_size=512, global_batch_size=512), "another batch size"),
        (repeats(*FAST, model="resnet18"), "another model"),
        (repeats(*FAST, image_size=16), "another image size"),
        (repeats(*FAST, fields={"parameters": 5}), "another number of parameters"),
        (repeats(*FAST, fields={"dataset": {"fingerprint": "other"}}), "other data"),
        (repeats(*FAST, global_batch_size=512, fields={"world_size": 2}), "another global batch"),
        (repeats(*FAST, fields={"emulated": True}), "is emulated"),
        (
            repeats(*FAST, fields={"notices": [notice("two_machines", before="a", after="b", epoch=1)]}),
            "another machine",
        ),
    ],
)
@pytest.mark.parametrize("gate", ["fail_if_slower", "fail_if_larger"])
def test_a_gate_passes_only_like_work(new, reason, gate):
    base = repeats(*STEADY, fields={"parameters": 10})
    assert compare(base, repeats(*FAST)).check(**{gate: 5}).exit_code == 0
    check = compare(base, new).check(**{gate: 5})
    assert (check.exit_code, reason in check.reasons[0]) == (4, True)


@pytest.mark.parametrize("has_ids", [True, False])
def test_a_folder_does_not_pass_against_its_own_copy(has_ids, capsys):
    runs = repeats(*STEADY, fields={} if has_ids else {"run_id": None})
    shutil.copytree(folder_of("base", runs), "new")
    for gate in ("slower", "less_accurate", "larger"):
        assert main(["compare", "base", "new", f"--fail_if_{gate}=5"]) == 4
        assert "holds runs that are also in base" in " ".join(capsys.readouterr().out.split())


def scoring(*accuracies, losses=0.0, **options):
    fields = {"step_losses": [losses]}
    return [result(100 + seed, each, seed=seed, fields=fields, **options) for seed, each in enumerate(accuracies)]


@pytest.mark.parametrize(
    ("new", "exit_code", "reason"),
    [
        (scoring(0.501, 0.52, 0.539, losses=1), 0, "not over 1 points less accurate"),
        (scoring(0.45, 0.471, 0.489, losses=1), 3, ": over 1 points less accurate"),
        (scoring(0.48, 0.53, 0.52, losses=1), 4, "Add repeats"),
        (scoring(0.50, 0.52, 0.54, losses=1), 4, "Add repeats"),  # equal scores after other losses
        (scoring(0.50, 0.52, 0.54), 0, "learns exactly the same"),
        (scoring(0.9, 0.91, 0.92, max_epochs=99), 4, "another length"),
        (scoring(None, None, None), 4, "no test accuracy"),
    ],
)
def test_the_accuracy_gate(new, exit_code, reason):
    check = compare(scoring(0.50, 0.52, 0.54), new).check(fail_if_less_accurate=1)
    assert (check.exit_code, reason in check.reasons[0]) == (exit_code, True)


def test_equal_differences_give_no_interval_of_zero_width():
    base, new = (0.50, 0.52, 0.54), (0.49, 0.51, 0.53)
    comparison = compare(scoring(*base), scoring(*new))
    row = comparison.to_dicts()[1]
    expected = stats.ttest_ind(new, base, equal_var=False).confidence_interval()
    assert (row["accuracy_change_low"], row["accuracy_change_high"]) == pytest.approx(expected)
    assert "significantly lower" not in comparison.verdict
    assert compare(scoring(0.5, 0.5), scoring(0.4, 0.4)).to_dicts()[1]["accuracy_change_low"] is None


def taking(*mebibytes):
    runs = repeats(*STEADY[: len(mebibytes)])
    for run, size in zip(runs, mebibytes, strict=True):
        run.summary["peak_memory_bytes"] = size * 2**20
    return runs


@pytest.mark.parametrize(
    ("base", "new", "exit_code"),
    [
        ((1000, 1001, 1002), (1010, 1011, 1012), 0),
        ((1000, 1001, 1002), (1200, 1201, 1202), 3),
        ((1675, 1700, 2396), (1680, 2390, 2396), 4),
        ((1675,), (2396,), 4),
    ],
)
def test_the_memory_gate_goes_by_an_interval(base, new, exit_code):
    assert compare(taking(*base), taking(*new)).check(fail_if_larger=10).exit_code == exit_code


def test_json_holds_the_rows_the_verdict_and_the_worst_of_the_gates(capsys):
    sides = folder_of("base", taking(100, 101, 102)), folder_of("new", taking(200, 201, 202))
    assert main(["compare", *sides, "--json", "--fail_if_slower=5", "--fail_if_larger=5"]) == 3
    printed, comparison = json.loads(capsys.readouterr().out), compare(*sides)
    assert (printed["rows"], printed["verdict"], printed["winner"]) == (comparison.to_dicts(), comparison.verdict, None)
    assert (printed["check"]["exit_code"], len(printed["check"]["reasons"])) == (3, 2)


def test_no_batch_is_suggested_that_has_failed_in_another_row():
    sides = [result(1, status="out_of_memory", batch_size=size) for size in (64, 128)]
    for side in sides:
        side.error = f"Try --batch_size {side.config['batch_size'] // 2}."
    assert re.findall(r"--batch_size (\d+)", str(compare(*sides).warnings)) == ["32"]


def test_stalls_are_named_once_for_a_side():
    stalled = repeats(100, 101)
    stalled[0].summary["stalled_seconds"] = sum(stalled[0].step_seconds) / 4
    assert (
        compare(repeats(100, 101), stalled).warnings[0].startswith("Row 2: Stalls took up to 25% of the time in 1 run")
    )
