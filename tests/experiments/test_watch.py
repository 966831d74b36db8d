"""`watch` on real commands: how it starts, races and ends them."""

import os
import re
import shutil
import signal
import subprocess
import sys
import venv
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from made_up import folder_of, result
from support import ROOT, is_alive, wait_until

import ignite_bench
from ignite_bench import ConfigError, RunError, compare, load, watch
from ignite_bench.cli.main import main

TRAIN = """
import gc
gc.disable()  # collecting among torch's objects would add a third to its start
import os, sys, time, torch
print("pid", os.getpid(), file=open("pids", "a"))
order = dict(word.split("=") for word in sys.argv[1:] if "=" in word)
if "port" in order:
    os.open(order["port"], os.O_CREAT | os.O_EXCL)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters())
try:
    for step, batch in enumerate(torch.utils.data.DataLoader(torch.randn(8000, 2), 8)):
        print("at step", step)
        print(sys.argv[-1], step, file=open("steps", "a"))
        if step == int(order.get("at", -1)):
            exec(order["do"])
        time.sleep(float(order.get("seconds", 0.01)))
        model(batch).sum().backward()
        optimizer.step()
finally:
    print(len(open("steps").readlines()), file=open("cleaned", "a"))
    if "port" in order:
        os.remove(order["port"])
"""
BRIEF = {"steps": 5, "warmup_steps": 2, "quiet": True}


@pytest.fixture(autouse=True)
def _script(monkeypatch):
    Path("train.py").write_text(TRAIN)
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))


def survivors():
    lines = [line for path in Path().rglob("pids*") for line in path.read_text().splitlines()]
    assert lines
    return [line for line in lines if is_alive(int(line.split()[-1]))]


def test_a_script_in_another_environment_behind_a_shell_script(capfd, monkeypatch):
    """That Python has torch, but nothing else that we need. The user has a sitecustomize, and resets PYTHONPATH."""
    venv.create("other")
    site = next(Path("other").glob("lib/*/site-packages"))
    ours = ("ignite", "msgspec", "psutil", "torchvision", "numpy", "__editable__", "triton")
    for entry in Path(torch.__file__).parents[1].iterdir():
        if not entry.name.startswith(ours):
            (site / entry.name).symlink_to(entry)
    Path("mine").mkdir()
    Path("mine/sitecustomize.py").write_text("open('customized', 'w').close()")
    Path("job.sh").write_text(
        "export PYTHONPATH=mine\nsetsid sleep 600 &\necho $! > pids\npython train.py $@\ntouch next\n"
    )
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path("other/bin").resolve()), os.environ["PATH"]]))
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef")
    command = "HF_TOKEN=hunter2 sh job.sh --run 0123456789abcdef"
    assert main(["watch", command, "--steps=5", "--profile", "--tags=node=a", "--output=result.json"]) == 0

    shown, found = capfd.readouterr(), load("result.json")
    assert (found.status, len(found.step_seconds), found.epochs[0]["samples"], found.tags) == (
        *("completed", 5, 40),
        {"node": "a"},
    )
    assert min(found.step_seconds) >= 0.01
    assert found.summary["peak_memory_bytes"] > 0
    assert "Linear" in str(found.profile["modules"])
    assert "numpy" not in found.environment["versions"]
    assert re.sub("#.{5}", "", found.config["command"]) == "HF_TOKEN=*** sh job.sh --run ***"
    assert "samples/s" in shown.out
    for text in ("at step 1", "hunter2", "0123456789abcdef"):
        assert text not in shown.out + shown.err + Path("result.json").read_text()
    sampled = found.profile["sampled_steps"]  # then come the replay, five to empty a queue, and the profiler's
    assert int(Path("result.files/steps").read_text().split()[-1]) == 14 + sampled + min(sampled, 20) + 5 + 8
    assert [Path("result.files", name).exists() for name in ("customized", "cleaned", "next")] == [True, True, False]
    assert survivors() == []


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        (
            "echo first; echo last >&2; exit 3",
            1,
            "exit code 3 before any optimizer step.\nThe end of its output:\n  first",
        ),
        ("kill -SEGV $$", 1, "was ended by SIGSEGV"),
        ("echo CUDA out of memory; exit 1", 1, "It ran out of memory"),
        ("true", 1, "ended before any optimizer step. It must step a torch.optim.Optimizer"),
        ("(echo 'Traceback (most recent call last):'; exit 1) | cat", 1, "printed a traceback"),
        ("echo --env PYTHONPATH=src; exit 1", 1, "\n  --env PYTHONPATH=src"),
        ("no-such-program train.py", 2, "command not found"),
        (
            "echo $$ > pids; printf '1%%\\r2%%'; trap '' TERM; sleep 600",
            1,
            "raise --timeout.\nThe end of its output:\n  2%",
        ),
    ],
)
def test_a_command_that_does_not_train_gets_its_cause(command, code, message, capsys):
    timeout = 2 if "sleep" in command else 60
    assert main(["watch", command, f"--timeout={timeout}", "--output=result.json"]) == code
    assert message in capsys.readouterr().err
    assert "output" not in load("result.json").error
    assert "pids" not in command or survivors() == []


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ("1/0", r"exit code 1 after 4 optimizer steps(.|\n)*ZeroDivisionError"),
        pytest.param("exit()", "after 4 optimizer steps, too few for 2 of warm-up and 5", marks=pytest.mark.slow),
    ],
)
def test_the_steps_before_an_early_end_are_kept(action, message):
    with pytest.raises(RunError, match=message) as raised:
        watch(f"PYTHONPATH=. {sys.executable} train.py at=4 'do={action}'", output="result.json", **BRIEF)
    assert (load("result.json").status, len(raised.value.result.step_seconds)) == ("failed", 2)


def test_a_script_that_ends_before_its_steps_are_measured_gives_those_that_it_took():
    result = watch("python train.py at=14 'do=exit()' seconds=0", **BRIEF | {"steps": 100}, total_steps=500)
    assert (result.status, len(result.step_seconds), result.notices[0]["code"]) == ("completed", 12, "ended_early")
    assert result.summary["peak_memory_bytes"] > 0
    assert result.script["job"]["seconds_by_phase"]["start_up"] >= result.script["start_seconds"] / 2


def test_a_script_that_updates_its_weights_by_hand_is_not_waited_for(monkeypatch):
    monkeypatch.setattr("ignite_bench.experiments.scripts.subject.SHORTEST_WAIT_SECONDS", 0)
    Path("train.py").write_text("import torch\nwhile True:\n    torch.ones(1, requires_grad=True).backward()")
    with pytest.raises(RunError, match="backward passes and made no optimizer, and was ended"):
        watch("python train.py", quiet=True)


@pytest.mark.slow
def test_a_python_that_keeps_the_probe_out_is_not_left_to_train():
    with pytest.raises(ConfigError, match="cannot reach"):
        watch("python -E train.py", **BRIEF)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_us(number):
    command = "trap '' INT TERM HUP; (setsid sleep 600 & echo $! >> pids); echo $$ >> pids; touch ready; sleep 600"
    line = [sys.executable, "-m", "ignite_bench", "watch", command]
    process = subprocess.Popen(line, start_new_session=True, env=os.environ | {"TMPDIR": str(Path.cwd())})
    assert wait_until(Path("ready").exists, 60)
    os.killpg(process.pid, number)
    assert process.wait(60) == (-number if number == signal.SIGKILL else 130)
    assert wait_until(lambda: not list(Path().glob("*ignite_bench-*")), 30)
    assert survivors() == []


@pytest.mark.slow
def test_under_torchrun_the_ranks_are_merged():
    line = (
        f"torchrun --standalone --local-addr=127.0.0.1 --nproc_per_node=2 {ROOT}/benchmarks/training_scripts.py plain"
    )
    found = watch(f"PERIOD=0.005 {line}", steps=50, warmup_steps=2, quiet=True)
    assert (found.world_size, found.epochs[0]["samples"], found.config["global_batch_size"]) == (2, 49 * 16, 16)
    assert [each["step"] for each in found.script["set_apart"]] == [47]


@pytest.mark.slow
def test_a_race_takes_turns_and_its_gate_has_the_first_command_as_its_baseline(capsys):
    commands = ["python train.py seconds=0.02", "python train.py seconds=0.1"]
    assert (
        main(["watch", *commands, "--steps=12", "--warmup_steps=2", "--repeats=3", "--output=race", "--keep_writes"])
        == 0
    )
    assert "\nseconds=0.1 runs at 0." in capsys.readouterr().out
    sides = [line.split()[0] for line in Path("steps").read_text().splitlines()][:28]
    assert sum(one != other for one, other in pairwise(sides)) > 2
    assert int(Path("cleaned").read_text().split()[0]) >= 28  # neither exits before both have taken their steps
    rows = compare("race").to_dicts()
    assert [(row["setting"], row["runs"], row["took_turns"]) for row in rows] == [
        ("seconds=0.02", 3, True),
        ("seconds=0.1", 3, True),
    ]
    assert all(command in row["command"] for command, row in zip(commands, rows, strict=True))
    assert main(["compare", "race", "--fail_if_slower=5"]) == 3
    assert main(["report", "race", "--output=race.html"]) == 0
    assert "seconds=0.02" in str(compare("race", by="host"))
    assert survivors() == []
    assert main(["watch", *commands, "--output=race"]) == 2
    assert "runs are old" in compare("race").check(5).reasons[0]


@pytest.mark.slow
def test_commands_that_cannot_be_alive_together_run_one_after_the_other():
    race = watch("python train.py port=taken", "python train.py port=taken", repeats=1, keep_writes=True, **BRIEF)
    assert [(run.status, run.turns) for run in race.results] == [("completed", None)] * 2
    assert any("failed while another was alive" in warning for warning in race.warnings)


def race_of(*sides, **fields):
    runs = []
    for position, speeds in enumerate(sides):
        for repeat, speed in enumerate(speeds):
            place = {"id": "a", "position": position, "repeat": repeat, "repeats": 3, "setting": {"command": "same"}}
            runs.append(result(speed, own_engine=True, command="same", fields={"sweep": place}))
            vars(runs[-1]).update({name: values[position] for name, values in fields.items()})
    return folder_of("race", runs)


@pytest.mark.parametrize(
    ("others", "code"), [([(100, 101, 102)], 0), ([(90, 90.1, 90.2)], 3), ([(100, 101, 102), (80, 81, 82)], 3)]
)
def test_a_gate_holds_each_later_command_against_the_first(others, code):
    assert compare(race_of((100, 100.5, 101), *others)).check(5, allow_changes="data").exit_code == code


@pytest.mark.parametrize(
    ("commands", "labels"),
    [
        (["python old.py --lr 1", "python new.py --lr 1"], ["old.py", "new.py"]),
        (["python t.py --lr 1 -v", "python t.py --lr -2 -v"], ["--lr 1", "--lr -2"]),
        (["python t.py --fast", "python t.py --fast --amp"], ["the plain command", "--amp"]),
        (["python t.py", "A=1 python t.py", "A=2 python t.py"], ["the plain command", "A=1", "A=2"]),
        (["python t.py", "python t.py"], ["python t.py (row 1)", "python t.py (row 2)"]),
    ],
)
def test_sides_are_labelled_by_what_differs(commands, labels):
    runs = []
    for position, command in enumerate(commands):
        place = {"id": "a", "position": position, "repeat": 0, "repeats": 1, "setting": {"command": command}}
        runs.append(result(100, own_engine=True, command=command, fields={"sweep": place}))
    assert [row.label for row in compare(runs).rows] == labels


def test_scripts_that_count_other_units_are_compared_by_their_steps():
    found = compare(race_of((100, 100, 100), (100, 100, 100), unit=["samples", "steps"]))
    found.results[-1].summary["samples_per_second"] = 1
    assert compare(found).rows[1].speed_up.value == pytest.approx(1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "each command as one text"),
        (["python", "train.py"], "Put each in quotes"),
        (["python train.py", "--lr", "3"], "within the command's quotes"),
        (["python train.py", "--epochz", "3"], "within its command's quotes"),
        (["python train.py", "--within", "2"], "needs a second side"),
        (["python train.py", "--output", "train.py"], "already exists"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(words, message, capsys):
    assert main(["watch", *words]) == 2
    assert message in capsys.readouterr().err
    assert not Path("pids").exists()


def test_the_scripts_output_is_shown_if_asked_for(capsys):
    with pytest.raises(ignite_bench.RunError):
        watch("echo $((6 * 7))", show_output=True)
    assert "42" in capsys.readouterr().err


def test_a_full_temporary_folder_is_named(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    with pytest.raises(ignite_bench.DeviceError, match=r"temporary folder .* is full.* TMPDIR"):
        watch("python train.py", **BRIEF)
    assert [path.name for path in Path().iterdir()] == ["train.py"]
