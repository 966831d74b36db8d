"""A gate passes only on like work, measured twice, to the end."""

from datetime import date, timedelta
from pathlib import Path

import pytest
from made_up import folder_of, result

import ignite_bench
from ignite_bench import ConfigError, compare
from ignite_bench.cli.main import main

NOISE = (1, 1.002, 0.998)


def runs(speed, day="2026-06-01", tags=None, host=None, count=3, **options):
    fields = {"tags": tags, "host": host, "started_at": f"{day}T12:00:00+00:00"}
    return [result(100 * speed * NOISE[n % 3], seed=n, fields=fields, **options) for n in range(count)]


def gate(base, new, **options):
    check = compare(base, new).check(5, **options)
    return check.exit_code, " ".join(check.reasons)


def fleet_gate(results):
    check = compare(results, by="host").check(5)
    return check.exit_code, " ".join(check.reasons)


def fleet(*speeds, **options):
    return [run for number, speed in enumerate(speeds) for run in runs(speed, host=f"node{number}", **options)]


MARKS = {
    "a tag": lambda name: {"tags": {"impl": name}},
    "the CPU": lambda name: {"environment": {"cpu": name}},
    "torch": lambda name: {"environment": {"versions": {"torch": name}}},
}


@pytest.mark.parametrize("mark", MARKS.values(), ids=MARKS)
def test_each_row_is_held_against_its_own_partner(mark):
    base = runs(1, **mark("eager")) + runs(2, **mark("fused"))
    assert gate(base, runs(2, **mark("fused")) + runs(1, **mark("eager")))[0] == 0
    code, reasons = gate(base, runs(1, **mark("eager")) + runs(1, **mark("fused")))
    assert (code, "50.0%" in reasons) == (3, True)
    code, reasons = gate(base, runs(1, **mark("eager")))
    assert (code, "NEW has no run of" in reasons) == (3, True)


def test_a_tag_that_names_the_sides_does_not_keep_partners_apart():
    def side(commit, *speeds):
        return [
            run
            for name, speed in zip("ab", speeds, strict=True)
            for run in runs(speed, tags={"commit": commit, "impl": name})
        ]

    assert [gate(side("old", 1, 2), side("new", 1, speed))[0] for speed in (2, 1)] == [0, 3]


@pytest.mark.parametrize(("new_speed", "code"), [(0.5, 3), (1, 0), (2, 0)])
def test_the_files_of_two_folders_are_base_and_new(new_speed, code):
    folder_of("base", runs(1, host="a"))
    folder_of("new", runs(new_speed, host="b") + runs(new_speed, host="c"))
    files = [str(path) for folder in ("base", "new") for path in sorted(Path(folder).iterdir())]
    assert main(["compare", *files, "--fail_if_slower", "5"]) == code


def test_loose_runs_that_only_their_hosts_tell_apart_are_no_two_sides():
    check = compare(*runs(1, host="a"), *runs(0.5, host="b"), *runs(0.5, host="c")).check(5)
    assert (check.exit_code, "nothing says which are NEW" in check.reasons[0]) == (4, True)


def test_todays_run_is_not_outvoted_by_old_ones():
    days = [str(date(2026, 6, 1) + timedelta(days)) for days in range(46)]
    old = [run for number, day in enumerate(days[:45]) for run in runs(1 + number / 1e4, day, count=1, host="node0")]
    assert gate(runs(1), old + runs(1, days[45], count=1, host="node0"))[0] == 0
    for count, code in ((1, 4), (2, 3)):
        found, reasons = gate(runs(1), old + runs(0.5, days[45], count=count, host="node0"))
        assert (found, f"{count} run" in reasons, days[45] in reasons) == (code, True, True)
    code, reasons = fleet_gate(fleet(1, 1, 1, 1, 1) + old + runs(0.5, days[45], count=1, host="node0"))
    assert (code, "the latest run of node0" in reasons) == (4, True)


def test_nor_by_runs_of_every_half_hour_or_by_old_ones_in_base():
    hourly = [run for number in range(46) for run in runs(1 + number / 1e4 if number < 45 else 0.5, count=1)]
    for number, run in enumerate(hourly):
        run.started_at = f"2026-06-02T{number // 2:02}:{number % 2 * 30:02}:00+00:00"
    assert [gate(runs(1), new)[0] for new in (hourly[:45], hourly)] == [0, 4]
    code, reasons = gate(runs(0.5, "2026-05-01", count=45) + runs(1), runs(0.6, "2026-06-02"))
    assert (code, "60.0%" in reasons) == (3, True)


def test_a_host_that_was_last_measured_long_ago_is_a_gap():
    code, reasons = fleet_gate(fleet(1, 1, 1, 1) + runs(1, "2024-06-01", host="forgotten"))
    assert (code, "The last run on forgotten" in reasons) == (4, True)


def test_new_must_not_be_older_than_base():
    base, new = runs(1, "2026-06-01"), runs(1, "2024-06-01")
    assert (gate(base, new)[0], "2024-06-01 and 2026-06-01" in gate(base, new)[1]) == (4, True)
    assert gate(base, new, allow_changes="date")[0] == gate(new, base)[0] == 0


@pytest.mark.usefixtures("in_this_process")
def test_a_sweep_that_is_refused_leaves_its_old_results_marked():
    options = {"batch_size": 4, "repeats": 2, "device": "cpu", "quiet": True}
    for folder in ("base", "new"):
        ignite_bench.sweep(workload="small_workloads:tagging", output=folder, **options)
    assert compare("base", "new").check(fail_if_larger=1e6).exit_code == 0
    with pytest.raises(ConfigError, match="Cannot import"):
        ignite_bench.sweep(workload="gone:tagging", output="new", overwrite=True, **options)
    for check in (compare("base", "new").check(fail_if_larger=1e6), compare("new", by="host").check(5)):
        assert (check.exit_code, "measured nothing" in " ".join(check.reasons)) == (4, True)


@pytest.mark.parametrize(
    ("change", "name"), [({"model": "vit"}, "model"), ({"batch_size": 7, "global_batch_size": 7}, "batch_size")]
)
def test_a_difference_that_is_allowed_is_judged(change, name):
    assert gate(runs(1), runs(1, **change))[0] == gate(runs(1), runs(1, **change), allow_changes="data")[0] == 4
    assert [gate(runs(1), runs(speed, **change), allow_changes=name)[0] for speed in (1, 0.5)] == [0, 3]
    several = [runs(speed, lr=1, **own) + runs(2, lr=2, **own) for speed, own in ((1, {}), (0.5, change))]
    assert "50.0%" in gate(*several, allow_changes=[name])[1]


def test_allow_changes_on_the_command_line(capsys):
    sides = [folder_of("base", runs(1)), folder_of("new", runs(1, model="vit"))]
    assert main(["compare", *sides, "--fail_if_slower=5", "--allow_changes", "model"]) == 0
    assert main(["compare", *sides, "--fail_if_slower=5", "--allow_changes", "modle"]) == 2
    assert main(["compare", *sides, "--allow_changes", "model"]) == 2
    assert "Did you mean model" in capsys.readouterr().err


@pytest.mark.parametrize("status", ["interrupted", "running"])
def test_a_fleet_must_have_finished(status):
    code, reasons = fleet_gate(fleet(1, 1, 1, 1, 1) + runs(1, host="late", count=1, status=status))
    assert (code, f"late ({status})" in reasons) == (4, True)
    assert fleet_gate(fleet(1, 1, status=status))[0] == 4


@pytest.mark.parametrize(
    ("speeds", "code", "named"),
    [
        ((1, 1.004, 0.997, 1.01, 0.99), 0, "No host"),
        ((1, 1, 0.5, 0.5, 0.5), 3, "node2, node3, node4 are over 5% slower than node0, node1"),
        ((1, 0.5, 0.5, 0.5, 0.5), 4, "slower than node0"),
        ((1, 0.5, 0.5), 4, "slower than node0"),
        ((1, 1, 1, 0.8, 0.6), 3, "node4, node3"),
    ],
)
def test_slow_hosts_are_found_however_many_they_are(speeds, code, named):
    found, reasons = fleet_gate(fleet(*speeds))
    assert (found, named in reasons) == (code, True), reasons


def test_advice_on_repeats_does_not_hang_on_the_estimate():
    def advice(speed):
        new = [result(speed * factor, seed=n) for n, factor in enumerate((0.9, 1, 1 / 0.9))]
        return gate(runs(1), new)[1].rpartition("slower. ")[2]

    assert advice(95) == advice(99)
    assert advice(95).startswith("About 19 repeats a side")  # t(18) x 0.105 / sqrt(19) = 0.0508, under -log(0.95)
    assert "in turns" in advice(95)


def test_the_same_samples_with_more_padding_are_no_speed_up():
    def side(batch, tokens_a_step, seconds):
        fields = {"unit": "tokens", "step_seconds": [seconds] * 8}
        fields["epochs"] = [{"samples": 8 * tokens_a_step, "seconds": 8 * seconds, "complete": True}]
        options = {"workload": "a:b", "image_size": None, "batch_size": batch, "global_batch_size": batch}
        return [result(tokens_a_step / seconds, fields=fields, seed=n, **options) for n in range(2)]

    comparison = compare(side(10, 1000, 1), side(20, 4000, 2.5))
    assert (comparison.rows[1].speed_up.value, comparison.winner) == (pytest.approx(0.8), comparison.rows[0].label)
    assert "padding" in " ".join(comparison.warnings)
