"""The search for a slow commit, in real repositories. The runs are made up, from the code that was checked out."""

import json
import math
import random
import subprocess
from pathlib import Path

import pytest
from made_up import line, sampled

import ignite_bench
from ignite_bench.cli.main import main
from ignite_bench.comparison.intervals import Estimate
from ignite_bench.comparison.sources import gather
from ignite_bench.experiments import turns
from ignite_bench.experiments.revisions.answer import Bisection, Slowdown
from ignite_bench.experiments.revisions.pairs import loss_in
from ignite_bench.experiments.revisions.repository import Repository
from ignite_bench.experiments.revisions.search import Broken, Loss, OutOfTime, Search, Verdict
from ignite_bench.experiments.scripts.subject import ScriptSubject
from ignite_bench.results.builder import ResultBuilder


@pytest.fixture
def history(script, monkeypatch, tmp_path):
    def history(seed=0, slowdowns=1):
        made = script("bisecting").make_history(folder := tmp_path / f"project{seed}", seed, slowdowns)
        monkeypatch.chdir(folder)
        return made

    return history


def git(*words):
    return subprocess.run(["git", *words], check=True, capture_output=True, text=True).stdout.split()


def searched(made, losses, noise=0.0, seed=0, broken=(), races=10**6, misleads=lambda pair, repeat: 0, rare=()):
    """A race's noise is Student's with 3 degrees of freedom, and a third of that in the quick steps, as beside a
    neighbour. The losses of the commits in `rare` do not show in those steps."""
    draws, done = random.Random(seed), []

    def race(pair, repeat):
        for commit in {pair.old, pair.new} & set(broken):
            raise Broken(commit, "It failed.")
        if len(done) >= races:
            raise OutOfTime
        done.append(pair)
        return Loss(measured(pair, repeat, noise, ()), measured(pair, repeat, noise / 3, rare))

    def measured(pair, repeat, noise, unseen):
        old, new = (sum(losses.get(each, 0) for each in made.ancestors[commit] - {*unseen}) for commit in pair[:2])
        error = noise * draws.gauss(0, 1) / math.sqrt(draws.gammavariate(1.5, 2) / 3)
        return new - old + error + misleads(pair, repeat)

    search = Search(Repository(), race, lambda text: None)
    search.verdict, search.races = search.run(made.commits[0], made.commits[-1]), len(done)
    search.named = [each.pair.new for each in search.findings if not each.doubt]
    return search


def test_the_history_has_64_commits_and_merges(history):
    made = history()
    assert len(git("rev-list", f"{made.commits[0]}..main")) == 64
    assert len(git("rev-list", "--merges", "main")) >= 4
    assert all(set(git("rev-list", commit)) == made.ancestors[commit] for commit in made.commits[::16])


def test_any_commit_is_found_also_within_a_branch_or_as_a_merge(history):
    made = history()
    on_the_main_line = set(git("rev-list", "--first-parent", "main"))
    for commit in made.commits[1::2]:
        search = searched(made, {commit: 0.1})
        [finding] = search.findings
        assert (search.named, finding.loss.value) == ([commit], pytest.approx(0.1))
        assert bool(finding.merges) == (commit not in on_the_main_line)
        assert search.races <= 26


@pytest.mark.parametrize(("noise", "is_rare"), [(0.035, False), (0.015, True)])
def test_in_noise_no_wrong_commit_is_named_and_few_are_missed(noise, is_rare, history):
    made = history()
    culprits = [random.Random(seed).choice(made.commits[1:]) for seed in range(30)]
    rare = culprits if is_rare else ()
    named = [searched(made, {each: 0.105}, noise, seed, rare=rare).named for seed, each in enumerate(culprits)]
    assert all(set(own) <= {each} for own, each in zip(named, culprits, strict=True))
    assert sum(map(len, named)) >= 28
    assert [seed for seed in range(50) if searched(made, {}, noise, seed).named] == []


def test_noise_alone_leaves_no_range(history):
    made = history()
    assert [seed for seed in range(50) if searched(made, {}, 0.02, seed).findings] == []


def test_the_quick_steps_neither_hide_a_rare_cost_nor_convict_a_commit(history):
    made = history()
    first, second = git("rev-list", "--first-parent", "--reverse", "main")[5:25:10]
    for rare in (first, second):
        assert searched(made, {first: 0.1, second: 0.1}, rare=[rare]).named == [first, second]

    def race(pair, repeat):
        """The first commit spreads a rare cost over all steps, and loses nothing."""
        added = made.ancestors[pair.new] - made.ancestors[pair.old]
        return Loss(0.1 * (second in added), 0.1 * (first in added))

    search = Search(Repository(), race, lambda text: None)
    search.run(made.commits[0], made.commits[-1])
    assert [(each.pair.new, each.doubt) for each in search.findings] == [(second, None)]


def test_a_loss_is_not_called_spread_by_the_quick_steps_alone(history):
    made = history()
    first, rare, last = git("rev-list", "--first-parent", "--reverse", "main")[5:35:10]
    assert rare in searched(made, {first: 0.025, rare: 0.045, last: 0.025}, rare=[rare]).named


def test_a_loss_of_the_ends_that_further_races_undo_is_withdrawn(history):
    made = history()
    ends = made.commits[0], made.commits[-1]
    search = searched(made, {}, misleads=lambda pair, repeat: (0.05 if repeat < 3 else -0.02) * (pair[:2] == ends))
    assert (search.verdict, search.findings) == (Verdict.SAME, [])


def test_ends_that_understate_the_loss_are_raced_again(history):
    made = history()
    culprit = git("rev-list", "--first-parent", "main")[1]

    def misleads(pair, repeat):
        if pair[:2] == (made.commits[0], made.commits[-1]):
            return -0.06 * (repeat < 3)
        return 0.025 * (pair.old == made.commits[0] and not pair.confirms)

    assert searched(made, {culprit: 0.1}, misleads=misleads).named == [culprit]


@pytest.mark.parametrize("sizes", [(0.1, 0.1), (0.2, 0.09), (0.06, 0.15), (0.1, 0.1, 0.1)])
def test_each_of_several_slowdowns_is_named_with_its_own_size(sizes, history):
    made = history()
    for seed in range(4):
        losses = dict(zip(random.Random(seed).sample(made.commits[1:], len(sizes)), sizes, strict=True))
        found = {each.pair.new: each.loss.value for each in searched(made, losses).findings}
        assert found == pytest.approx(losses)


def test_ends_that_do_not_differ_stop_it_and_so_does_a_gain(history):
    made = history()
    for losses in ({}, {made.commits[9]: -0.3}):
        search = searched(made, losses)
        assert (search.verdict, search.findings, search.races) == (Verdict.SAME, [], 3)
    assert searched(made, {}, misleads=lambda _, repeat: 0.2 * (-1) ** repeat).verdict is Verdict.UNCLEAR


@pytest.mark.parametrize("error", [0.1, 0.6])
def test_a_probe_that_misleads_is_repeated(error, history):
    made = history()
    main_line = git("rev-list", "--first-parent", "--reverse", "main")

    def misleads(pair, repeat):
        is_a_probe = pair.old == main_line[0] and pair.new != main_line[-1] and not pair.confirms
        return error if is_a_probe and not repeat else 0

    assert searched(made, {main_line[-2]: 0.1}, misleads=misleads).named == [main_line[-2]]


def test_commits_that_fail_are_skipped_and_beside_the_culprit_they_leave_a_range(history):
    made = history()
    main_line = git("rev-list", "--first-parent", "--reverse", "main")
    search = searched(made, {main_line[2]: 0.1}, broken=main_line[4:-1])
    assert (search.named, set() < set(search.skipped) <= set(main_line[4:-1])) == ([main_line[2]], True)
    [finding] = searched(made, {main_line[2]: 0.1}, broken=main_line[1:2]).findings
    assert (finding.pair[:2], "cannot be run" in finding.doubt) == ((main_line[0], main_line[2]), True)


def test_a_branch_is_searched_though_its_ends_fail_and_its_merge_is_not_blamed_for_them(history):
    made = history()
    merge = git("rev-list", "--merges", "main")[-1]
    [base], branch = git("merge-base", f"{merge}^1", f"{merge}^2"), git("rev-list", f"{merge}^1..{merge}^2")
    assert searched(made, {branch[1]: 0.1}, broken=[base, branch[0]]).named == [branch[1]]
    [finding] = searched(made, {branch[0]: 0.1}, broken=[branch[0]]).findings
    assert (finding.pair.new, "its branch" in finding.doubt) == (merge, True)


def test_a_merge_that_lost_much_more_than_its_branch_is_reported_too(history):
    made = history()
    merge, tip = git("rev-parse", *(git("rev-list", "--merges", "main")[0] + each for each in ("", "^2")))
    findings = searched(made, {merge: 0.2, tip: 0.04}).findings
    assert [(each.pair.new, bool(each.doubt)) for each in findings] == [(tip, False), (merge, True)]


def test_a_revert_does_not_hide_a_later_loss(history):
    made = history()
    git("checkout", "--detach", made.commits[0])
    commits, ancestors = made.commits[:1], {made.commits[0]: set()}
    for number in range(1, 17):
        message = f"This reverts commit {commits[7]}." if number == 10 else "Change"
        git("-c", "user.name=test", "-c", "user.email=test", "commit", "--allow-empty", "--message", message)
        commits += git("rev-parse", "HEAD")
        ancestors[commits[-1]] = set(commits)
    losses = {commits[7]: 0.1, commits[10]: -0.1, commits[14]: 0.1}
    assert searched(made._replace(commits=commits, ancestors=ancestors), losses).named == [commits[7], commits[14]]


def test_a_loss_that_came_little_by_little_has_no_culprit(history):
    made = history()
    search = searched(made, dict.fromkeys(made.commits[1:], 0.002))
    assert (search.named, all("spread" in each.doubt for each in search.findings)) == ([], True)
    assert search.findings


def test_whenever_the_budget_ends_the_range_holds_the_culprit(history):
    made = history()
    culprit = git("rev-list", "--merges", "main")[1] + "^2~1"
    [culprit] = git("rev-parse", culprit)
    for races in range(3, searched(made, {culprit: 0.1}).races):
        [finding] = searched(made, {culprit: 0.1}, races=races).findings
        assert culprit in made.ancestors[finding.pair.new] - made.ancestors[finding.pair.old]
        assert finding.loss is None or finding.loss.low > 0
        assert finding.doubt == "the budget was spent" or (finding.pair.new, finding.pair.confirms) == (culprit, True)


@pytest.fixture
def runs(monkeypatch):
    """A step takes 9 ms, and 1 ms for each slowdown. Ctrl-C comes before the run whose number is in `interrupts`."""
    monkeypatch.setattr(turns, "take_turns", lambda subjects, _: [subject.run() for subject in subjects])
    monkeypatch.setattr(ScriptSubject, "run", lambda subject: run(subject))

    def run(subject):
        if len(done) in done.interrupts:
            done.interrupts.remove(len(done))
            raise KeyboardInterrupt
        done.append(subject.checkout.revision)
        source = (subject.checkout.start / "model.py").read_text()
        if "missing" in source:
            return ResultBuilder().build("failed", "It failed with exit code 1.")
        slow = [line(20, text.strip(), 1, file="model.py") for text in source.splitlines() if "slowdown" in text]
        result = sampled(
            line(11, "x = layer(x)", 9, file="model.py"), *slow, step=(9 + len(slow)) / 1000 + len(done) / 1e9
        )
        result.sweep, result.profile = subject.sweep, result.profile if subject.options.profile else None
        if subject.path:
            result.save(subject.path, overwrite=True)
        return result

    done = type("Runs", (list,), {"interrupts": set()})()
    return done


def test_the_command_names_the_commit_its_loss_and_its_line(history, runs, capsys):
    made = history(seed=3, slowdowns=2)
    assert main(["bisect", "train", "--good", made.commits[0], "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert (answer["first_slow_commit"], [each["commit"] for each in answer["slowdowns"]]) == (
        made.planted[0],
        made.planted,
    )
    losses = [answer["loss"]["value"], *(each["loss"]["value"] for each in answer["slowdowns"])]
    assert losses == pytest.approx([2 / 11, 1 / 10, 1 / 11], abs=1e-4)
    assert [each["explanation"]["lines"][0]["source"][-10:].split()[-1] for each in answer["slowdowns"]] == [
        str(made.commits.index(each)) for each in made.planted
    ]
    [stored] = Path("runs").glob("*/answer.txt")
    assert f"{made.planted[0][:10]} lost 10.0% (95% interval" in stored.read_text()
    assert git("status", "--porcelain") == []


def test_a_races_quick_steps_leave_out_a_burst_but_not_a_smaller_batch():
    old, new = sampled(step=0.01), sampled(step=0.012)
    new.step_seconds = [0.008] * 6 + [0.024] * 2
    assert loss_in(*gather([[old], [new]])) == pytest.approx((math.log(1.2), math.log(0.8)))
    new.epochs[0]["samples"] //= 2
    new.summary["samples_per_second"] /= 2
    assert loss_in(*gather([[old], [new]])) == pytest.approx((math.log(2.4), math.log(1.6)))


def test_an_interrupted_search_repeats_no_finished_race(history, runs, tmp_path):
    made = history()
    options = {"good": made.commits[0], "bad": "main", "output": tmp_path / "found"}
    ignite_bench.bisect("train", **options)
    needed = len(runs)
    runs.clear()
    runs.interrupts = {9}
    with pytest.raises(KeyboardInterrupt):
        ignite_bench.bisect("train", **options, overwrite=True)
    assert (ignite_bench.bisect("train", **options).first_slow_commit, len(runs)) == (made.planted[0], needed + 1)
    with pytest.raises(ignite_bench.ResultFileError, match="holds another search"):
        ignite_bench.bisect("train --lr 1", **options)


def test_the_working_tree_can_be_the_culprit_and_a_broken_commit_is_named_as_skipped(history, runs):
    made = history(slowdowns=0)
    git("checkout", "--detach", next(each for each in made.commits if git("rev-parse", f"{each}^@") == made.broken[:1]))
    Path("model.py").write_text("# slowdown\n")
    found = ignite_bench.bisect("train", good="HEAD~2")
    assert (found.first_slow_commit, found.exit_code, list(found.skipped)) == (".", 0, made.broken[:1])
    assert "The working tree lost 10.0%" in str(found)


def test_lines_whose_growth_is_within_the_noise_are_named_as_that():
    def side(*milliseconds):
        return [sampled(line(1, "rest()", 8), line(2, "log()", each)) for each in milliseconds]

    comparison = ignite_bench.compare(side(2, 3, 1), side(3, 4, 2))
    causes = Slowdown(good="a", bad="b", commits=[], loss=None, doubt=None, merges=[], comparison=comparison).causes
    assert causes[-1] == "These lines grew most, though by no more than the noise: train.py:2 `log()` +1 ms."


def test_an_interval_above_zero_is_not_called_one_that_holds_none():
    ends = {"good": "a", "bad": "b", "verdict": Verdict.UNCLEAR, "loss": Estimate(0.097, 0.092, 0.102)}
    answer = Bisection(command="train", **ends, slowdowns=[], skipped={}, is_out_of_time=True, seconds=9, folder=None)
    assert "9.2% to 10.2%) is not confirmed: the budget was spent" in " ".join(str(answer).split())


def test_without_time_it_cannot_tell(history, runs, capsys):
    assert main(["bisect", "train", "--good", history().commits[0], "--budget", "1"]) == 4
    assert ("the budget was spent" in capsys.readouterr().out, runs) == (True, [])


@pytest.mark.parametrize(
    ("ends", "remedy"),
    [
        ({"good": "main", "bad": "main~5"}, "swap them"),
        ({"good": "main"}, "the same commit"),
        ({"good": "mian"}, "no revision 'mian'.* Did you mean main"),
        ({"good": "--all"}, "no revision"),
        ({"good": "main~3", "repeats": 2}, "bisect has no --repeats"),
        ({}, "needs one command and --good"),
    ],
)
def test_ends_that_make_no_range_are_refused(ends, remedy, history):
    history()
    with pytest.raises(ignite_bench.ConfigError, match=remedy):
        ignite_bench.bisect("train", **ends)


def test_it_says_what_to_do_beside_a_branch_in_a_shallow_clone_and_outside_a_repository(history, monkeypatch, tmp_path):
    made = history()
    merge = git("rev-list", "--merges", "main")[0]
    with pytest.raises(
        ignite_bench.ConfigError, match=f"part at {git('merge-base', f'{merge}^1', f'{merge}^2')[0][:10]}"
    ):
        ignite_bench.bisect("train", good=f"{merge}^2", bad=f"{merge}^1")
    git("clone", "--depth=1", Path.cwd().as_uri(), tmp_path / "shallow")
    monkeypatch.chdir(tmp_path / "shallow")
    with pytest.raises(ignite_bench.ConfigError, match="git fetch --unshallow"):
        ignite_bench.bisect("train", good=made.commits[0])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ignite_bench.ConfigError, match="is in no git repository"):
        ignite_bench.watch("train", revisions="main,.")
