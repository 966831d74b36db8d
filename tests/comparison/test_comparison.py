import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from made_up import folder_of, repeats, result
from scipy import stats
from support import ROOT, command

from ignite_bench import ConfigError, ResultFileError, compare, load
from ignite_bench.cli.main import main
from ignite_bench.comparison.intervals import ratio

A100 = {"devices": [{"device": "cuda:0", "name": "A100", "capability": "8.0"}]}


@pytest.mark.parametrize(("noise", "other_noise"), [(0.03, 0.03), (0.01, 0.03), (0.1, 0.01)])
def test_with_3_repeats_the_interval_covers_the_true_ratio_93_to_97_percent_of_the_time(noise, other_noise):
    random = np.random.default_rng(0)
    new, base = 130 * random.normal(1, noise, (20_000, 3)), 100 * random.normal(1, other_noise, (20_000, 3))
    missed = [ratio(one, other).excludes(1.3) for one, other in zip(new.tolist(), base.tolist(), strict=True)]
    assert 0.93 <= 1 - np.mean(missed) <= 0.97


def test_the_speed_up_is_welchs_on_logarithms():
    base, new = (100, 104, 98), (150, 141, 160, 155)
    row = compare(repeats(*base), repeats(*new, precision="amp-bf16")).to_dicts()[1]
    expected = stats.ttest_ind(np.log(new), np.log(base), equal_var=False).confidence_interval()
    assert (row["speed_up_low"], row["speed_up_high"]) == pytest.approx(np.exp(expected))
    assert row["speed_up"] == pytest.approx(stats.gmean(new) / stats.gmean(base))


def test_accuracy_is_paired_by_seed_and_one_seed_gives_no_interval():
    def side(accuracies, seeds, **options):
        return [result(100 + i, a, seed=s, **options) for i, (a, s) in enumerate(zip(accuracies, seeds, strict=True))]

    base, new = (0.5, 0.6, 0.7), (0.48, 0.57, 0.68)
    paired = compare(side(base, (0, 1, 2)), side(new, (0, 1, 2), stock=True))
    row = paired.to_dicts()[1]
    ends = (row["accuracy_change_low"], row["accuracy_change_high"])
    assert ends == pytest.approx(stats.ttest_rel(new, base).confidence_interval())
    assert "Accuracy is significantly lower for stock=true" in paired.verdict
    assert compare(side(base, (0, 0, 0)), side(new, (0, 0, 0))).to_dicts()[1]["accuracy_change_low"] is None


def test_loose_files_are_grouped_into_repeats_and_the_first_is_the_baseline():
    runs = [*repeats(200, 202, 198, stock=False), *repeats(100, 101, 99, stock=True)]
    comparison = compare(*(runs[i] for i in (3, 0, 4, 1, 5, 2)))
    assert [(row["setting"], row["runs"]) for row in comparison.to_dicts()] == [("stock=true", 3), ("stock=false", 3)]
    assert "stock=false runs at 2.000 times the speed of stock=true (95% interval" in comparison.verdict
    assert "--stock" not in comparison.fastest_command


def test_two_folders_stay_two_sides_even_with_one_setting():
    text = str(compare(folder_of("before", repeats(100, 103, 97)), folder_of("after", repeats(101, 99, 102))))
    assert re.search(r"2 +after +3 .* cannot tell", text)


def test_one_run_a_side_gives_no_interval():
    comparison = compare(result(100), result(300, stock=True))
    assert comparison.to_dicts()[1]["speed_up_low"] is None
    assert "no interval" in comparison.verdict
    assert ("fastest" in str(comparison), comparison.winner) == (False, None)


def test_a_copy_of_a_file_is_no_repeat():
    shutil.copy(f"{folder_of('runs', [result(100)])}/0.json", "runs/copy.json")
    assert compare("runs").to_dicts()[0]["runs"] == 1


def test_a_resumed_run_stands_for_its_interrupted_self():
    early, late = result(50, status="interrupted"), result(100, fields={"restarts": [{"after_epoch": 1}]})
    early.run_id, early.step_seconds = late.run_id, early.step_seconds[:4]
    [row] = compare([early, late]).to_dicts()
    assert (row["status"], row["samples_per_second"]) == ("completed", pytest.approx(100))


def test_what_differs_is_shown():
    versions = result(1).environment["versions"] | {"torch": "9.9"}
    text = str(compare(result(100), result(100, lr=0.5, environment={"driver": "999.1", "versions": versions})))
    for line in (
        r"lr +0.01 \(1\); 0.5 \(2\)",
        r"driver +none \(1\); 999.1 \(2\)",
        r"torch +2.14.1\S* \(1\); 9.9 \(2\)",
    ):
        assert re.search(line, text)
    assert "\nmomentum" not in text


@pytest.mark.parametrize(
    ("new", "warning"),
    [
        (repeats(100, 101, model="resnet18"), "not a fair speed-up: another model"),
        (repeats(100, 101, batch_size=64), "not a fair speed-up: another batch size"),
        (repeats(100, 101, fields={"dataset": {"fingerprint": "other"}}), "not a fair speed-up: other data"),
        (repeats(100, 101, max_epochs=9), "Another length"),
        (repeats(100, 101, fields={"emulated": True}), "is emulated"),
        (repeats(100, 101, status="interrupted"), "unfinished"),
        ([result(100), result(1, status="diverged")], "left out, with the status diverged"),
        (repeats(100, 120), "Noisy: repeats"),
        (repeats(100, 101, fields={"step_seconds": [1, 2] * 9}), "Noisy: step times"),
        (repeats(100, 101, fields={"step_seconds": [1.0] * 9 + [1.3] * 9}), "Drifting"),
        (repeats(100, 101, fields={"step_seconds": [0.1] * 8}), "Very short"),
        (repeats(100, 101, fields={"process_id": "a"}), "ran in one process"),
        (repeats(100, 101, fields={"warnings": ["The GPU was throttled."]}), "throttled"),
    ],
)
def test_an_unfair_comparison_gets_its_one_warning(new, warning):
    [given] = compare(repeats(100, 101), new).warnings
    assert given.startswith("Row 2: ")
    assert warning in given


def test_amp_against_fp32_alone_is_called_flattering_only_on_a_gpu_with_tf32():
    def warnings(environment, *precisions):
        return compare(
            *(repeats(100, 101, precision=name, environment=environment, lower_convs=False) for name in precisions)
        ).warnings

    assert "flatters AMP" in warnings(A100, "fp32", "amp-fp16")[0]
    assert warnings(A100, "fp32", "tf32", "amp-fp16") == []
    assert warnings({"devices": [{"name": "V100", "capability": "7.0"}]}, "fp32", "amp-fp16") == []


def test_a_gain_from_amp_that_was_measured_only_with_lowering_says_so():
    lowered, plain = (
        [repeats(100, 101, precision=name, lower_convs=on) for name in ("fp32", "amp-bf16")] for on in (True, False)
    )
    assert "a plain loop would gain another amount" in compare(*lowered).warnings[0]
    assert compare(*plain).warnings == compare(*lowered, *plain).warnings == []


def test_neither_a_diverged_nor_an_emulated_run_can_be_the_fastest():
    diverged, emulated = repeats(900, 901, status="diverged", lr=9), repeats(800, 801, fields={"emulated": True}, lr=8)
    comparison = compare(repeats(100, 101), diverged, emulated, repeats(200, 201, lr=7))
    assert [row["samples_per_second"] for row in comparison.to_dicts()][1] is None
    assert comparison.verdict.startswith("The fastest is lr=7.")


@pytest.mark.parametrize(("kind", "batch_size", "total"), [("weak", 256, 1024), ("strong", 64, 256)])
def test_scaling_efficiency(kind, batch_size, total):
    options = {"backend": "gloo", "sync": "allreduce", "nproc_per_node": 4, "threads": 1}
    fields = {"world_size": 4, "ranks": [{"host": "a"}] * 4}
    four = repeats(297, 303, batch_size=batch_size, global_batch_size=total, fields=fields, **options)
    comparison = compare(repeats(99, 101), four)
    row = comparison.to_dicts()[1]
    assert (row["scaling"], row["scaling_efficiency"]) == (kind, pytest.approx(0.75))
    assert [warning[:40] for warning in comparison.warnings] == ["Row 2: The ranks share one machine's cor"]


@pytest.mark.parametrize(("speed", "warns"), [(210, False), (500, True)])
def test_an_efficiency_far_beyond_the_ideal_is_doubted(speed, warns):
    fields = {"world_size": 2, "ranks": [{"host": "a"}, {"host": "b"}]}
    two = repeats(speed, speed + 1, global_batch_size=512, backend="gloo", nproc_per_node=2, fields=fields)
    assert any("well over 100%" in text for text in compare(repeats(99, 101), two).warnings) is warns


def swept(position, *speeds, planned=2, **options):
    runs = repeats(*speeds, **options)
    for repeat, run in enumerate(runs):
        run.sweep = {"id": "a", "position": position, "repeat": repeat, "repeats": planned, "setting": {"n": position}}
    return runs


def test_one_sweep_on_two_machines_is_not_pooled_and_each_scales_from_its_own_base():
    def sweep(speed, **options):
        two = swept(1, 1.8 * speed, 1.8 * speed, global_batch_size=512, fields={"world_size": 2}, **options)
        return [*swept(0, speed, speed, **options), *two]

    assert [row["runs"] for row in compare(*sweep(100), *sweep(300, environment=A100)).to_dicts()] == [2] * 4
    efficiencies = [row["scaling_efficiency"] for row in compare(sweep(100), sweep(200)).to_dicts()]
    assert efficiencies == [None, pytest.approx(0.9)] * 2


def test_a_sweep_that_was_continued_on_another_machine_misses_no_repeat():
    runs = swept(0, 200, 201, 202, planned=3)
    runs[2].environment["driver"] = "newer"
    assert not any("missing" in warning for warning in compare(folder_of("new", runs)).warnings)


def test_a_launchers_ranks_are_told_apart_by_their_hosts_and_named_in_the_command():
    def launched(*hosts):
        fields = {"world_size": 4, "ranks": [{"host": host} for host in hosts], "given_options": {}}
        return result(100, backend="nccl", fields=fields)

    commands = [row["command"].split()[4:] for row in compare([launched(*"aaaa"), launched(*"aabb")]).to_dicts()]
    assert commands == [
        ["--backend=nccl", "--nproc_per_node=4"],
        ["--backend=nccl", "--nproc_per_node=2", "--nnodes=2"],
    ]


def test_an_interrupted_repeat_does_not_cost_a_setting_its_win_but_a_failed_one_does():
    def with_third_repeat(status):
        return compare(
            repeats(100, 101), repeats(150, 151, lr=2), [*repeats(200, 201, lr=3), result(9, 0, status, lr=3)]
        )

    assert with_third_repeat("interrupted").verdict.startswith("The fastest is lr=3")
    assert with_third_repeat("diverged").verdict.startswith("The fastest that reliably completed is lr=2")


def test_a_sweep_with_missing_repeats_does_not_pass_the_gate():
    assert compare(repeats(99, 100), folder_of("new", swept(0, 200, 201, planned=3))).check(5).exit_code == 3


def test_the_first_row_with_a_speed_is_the_baseline():
    comparison = compare(result(1, status="out_of_memory", lr=1), result(100, lr=2), result(150, lr=3))
    assert [row["speed_up"] for row in comparison.to_dicts()] == [None, 1, pytest.approx(1.5)]


def test_functions_of_one_name_are_told_apart_by_their_size():
    runs = [result(100, model="<python>:net", fields={"parameters": size}) for size in (10, 20, 20)]
    assert [row["runs"] for row in compare(*runs).to_dicts()] == [1, 2]


@pytest.mark.parametrize(
    ("new", "exit_code", "reason"),
    [
        (repeats(80, 81, 79), 3, ": over 5% slower"),
        (repeats(99, 100, 101), 0, "not over 5% slower"),
        (repeats(96.9, 97, 97.1), 4, "repeats a side would narrow the interval"),
        (repeats(50), 4, "no interval"),
        ([*repeats(200, 201), result(200, status="out_of_memory")], 3, "did not complete"),
        (repeats(200, 201, 202, status="running"), 3, "did not complete"),
    ],
)
def test_the_gate(new, exit_code, reason, capsys):
    sides = folder_of("base", repeats(99, 100, 101)), folder_of("new", new)
    assert main(["compare", *sides, "--fail_if_slower", "5"]) == exit_code
    assert reason in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("speed", [0.95, 0.97])
def test_the_advised_repeats_halve_the_interval_wherever_the_estimate_lies(speed):
    base = (98, 100, 102)
    advice = compare(repeats(*base), repeats(*np.multiply(base, speed))).check(5).reasons[0]
    needed = int(re.search(r"About (\d+)", advice)[1])

    def margin(n):
        return stats.t.ppf(0.975, 2 * n - 2) * np.log(base).std(ddof=1) * (2 / n) ** 0.5

    assert margin(needed) < margin(3) / 2 < margin(needed - 1)
    assert "in turns" in advice


def test_the_gate_matches_each_setting_of_two_folders():
    def both(plain, tuned):
        return [*repeats(plain, plain + 1, plain + 2, stock=True), *repeats(tuned, tuned + 1, tuned + 2)]

    assert compare(both(100, 300), both(100, 300)[::-1]).check(5).exit_code == 0
    assert compare(both(100, 300), both(100, 200)).check(5).exit_code == 3
    assert compare(both(100, 300), both(100, 300)[:3]).check(5).exit_code == 3
    with pytest.raises(ConfigError, match="needs two sides"):
        compare(repeats(1, 2)).check(5)
    with pytest.raises(ConfigError, match="needs two sides"):
        compare(folder_of("base", both(100, 300))).check(5)
    assert compare(*both(100, 300)).check(5).exit_code == 0


def test_the_gate_matches_results_that_are_older_than_an_option():
    def both(**options):
        return [*repeats(100, 101, 102, lr=1, **options), *repeats(300, 301, 302, lr=2, **options)]

    assert "fast_crops" not in result(1).config
    assert compare(both(), both(fast_crops=True)).check(5).exit_code == 0
    assert "--fast_crops=false" in compare(both()).fastest_command


@pytest.mark.parametrize(
    "change",
    [
        {"config": {"own_engine": True, "model": "mine", "precision": False, "milestones": [30, 60]}},
        {"metrics": {"test": {"accuracy": 0.9}}},
        {"summary": {"samples_per_second": 0.0}},
        {"dataset": {"name": "mine", "train_samples": 5e4, "num_classes": "many", "format": None}},
        {"environment": {"devices": None, "versions": None, "cores": None, "driver": 550.54}},
    ],
)
def test_what_users_of_attach_have_stored_opens_whole_and_compares(change):
    stored = result(100, fields=change)
    stored.save("mine.json")
    assert load("mine.json") == stored
    assert len(compare(result(100), "mine.json").to_dicts()) == 2


def test_compare_and_report_import_no_torch():
    stored = ROOT / "tests/fixtures/result-format-1.json"
    for arguments in (["compare", stored, stored], ["report", stored, "--output=r.html"]):
        done = command(*arguments, python=(sys.executable, "-X", "importtime"))
        assert done.returncode == 0
        assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"summary": {"samples_per_second": "fast"}}, "summary.samples_per_second"),
        ({"summary": {"samples_per_second": -1}}, "summary.samples_per_second"),
        ({"step_seconds": [1, None]}, r"step_seconds\[1\]"),
        ({"status": "Completed"}, "status"),
        ({"schema_version": 2}, "newer"),
    ],
)
def test_a_bad_file_in_a_folder_is_named(change, cause):
    folder_of("runs", repeats(1, 2))
    Path("runs/bad.json").write_text(json.dumps(result(1).to_dict() | change))
    with pytest.raises(ResultFileError, match=f"runs/bad.json .*{cause}"):
        compare("runs")
