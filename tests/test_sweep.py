import shlex
from pathlib import Path

import pytest
from small_models import hungry, tiny

import ignite_bench
from ignite_bench import CheckpointError, ConfigError, ResultFileError, load
from ignite_bench.cli.main import main, parse
from ignite_bench.sweeps import running
from ignite_bench.sweeps.plan import Sweep

SMALL = "--model=small_models:tiny --batch_size=8 --max_epochs=1 --device=cpu"


@pytest.fixture
def in_this_process(monkeypatch):
    """For what does not depend on fresh processes, which take seconds to start."""
    monkeypatch.setattr(running, "ONE_CHILD", None)


def test_rounds_alternate_and_repeat_i_has_seed_plus_i():
    sweep = parse(["sweep", "--precision", "fp32,amp", "--stock", "true,false", "--seed", "5", "--repeats", "2"]).sweep
    order = [("fp32", True), ("fp32", False), ("amp", True), ("amp", False)]
    expected = [(*setting, 5) for setting in order] + [(*setting, 6) for setting in order[::-1]]
    assert [(run.config.precision, run.config.stock, run.config.seed) for run in sweep.runs()] == expected
    assert len({run.name for run in sweep.runs()}) == 8


def test_each_run_has_its_own_process_and_a_failed_one_keeps_its_row(tiny_cifar):
    options = {"batch_size": 8, "max_epochs": 1, "device": "cpu", "repeats": 1, "quiet": True}
    comparison = ignite_bench.sweep(tiny_cifar, model=[hungry, tiny], **options)
    failed, completed = comparison.to_dicts()
    assert (failed["status"], failed["samples_per_second"], completed["status"]) == ("out_of_memory", None, "completed")
    assert "Try --batch_size 4" in comparison.warnings[0]
    assert len({result.process_id for result in comparison.results}) == 2
    assert list(Path().iterdir()) == []


@pytest.mark.usefixtures("in_this_process")
def test_the_same_command_continues_where_it_stopped(tiny_cifar, monkeypatch, capsys):
    line = f"sweep {tiny_cifar} {SMALL} --model=small_models:scripted --lr 0.1,0.2 --repeats 2".split()
    monkeypatch.setenv("AT_STEP_3", "if len(list(Path('runs').glob('*/*.json'))) == 3: raise KeyboardInterrupt")
    assert main(line) == 130
    [folder] = Path("runs").iterdir()
    before = {path.name: load(path) for path in folder.iterdir()}
    assert sorted(result.status for result in before.values()) == ["completed", "completed", "interrupted"]
    assert "speed-up" in capsys.readouterr().out

    monkeypatch.delenv("AT_STEP_3")
    assert main(line) == 0
    printed, after = capsys.readouterr(), {path.name: load(path) for path in folder.iterdir()}
    assert [result.status for result in after.values()] == ["completed"] * 4
    assert all(after[name] == result for name, result in before.items() if result.status == "completed")
    assert ("Run 3/4" in printed.err, "Run 2/4" in printed.err, "ETA" in printed.err) == (True, False, True)
    assert printed.out == f"{ignite_bench.compare(folder)}\n"
    assert parse(shlex.split(printed.out.splitlines()[-1])[3:]).config.lr in (0.1, 0.2)

    monkeypatch.setattr("ignite_bench.sweeps.folder.datetime", type("Later", (), {"now": lambda: _Tomorrow()}))
    assert main(line) == 0  # a finished sweep is not passed off as a new measurement
    assert len(list(Path("runs").iterdir())) == 2


class _Tomorrow:
    def __format__(self, spec):
        return "99990101-000000"


@pytest.mark.usefixtures("in_this_process")
def test_a_folder_takes_more_repeats_but_no_other_sweep(tiny_cifar):
    def sweep(**options):
        small = {"model": tiny, "batch_size": 8, "max_epochs": 1, "device": "cpu", "output": "out", "repeats": 1}
        return ignite_bench.sweep(tiny_cifar, **small | options).results

    first = sweep()
    assert sweep(repeats=2)[0] == first[0]
    with pytest.raises(ResultFileError, match="holds another sweep"):
        sweep(lr=0.5)
    with pytest.raises(ConfigError, match="larger than the training set"):
        sweep(batch_size=99, overwrite=True)
    assert len(list(Path("out").iterdir())) == 2
    assert sweep(lr=0.5, overwrite=True) == [load(path) for path in Path("out").iterdir()]
    first[0].sweep = None
    first[0].save("out/mine.json")
    with pytest.raises(ResultFileError, match=r"mine\.json belongs to no sweep"):
        sweep(overwrite=True)


@pytest.mark.usefixtures("in_this_process")
def test_a_sweep_resumes_its_own_checkpoints_only_and_a_damaged_one_costs_no_result(tiny_cifar, monkeypatch):
    def sweep(output):
        job = {"model": "small_models:scripted", "checkpoint_dir": "saved", "resume": True, "output": output}
        return ignite_bench.sweep(tiny_cifar, batch_size=8, max_epochs=2, device="cpu", repeats=1, **job).results[0]

    monkeypatch.setenv("AT_STEP_9", "raise KeyboardInterrupt")
    with pytest.raises(KeyboardInterrupt):
        sweep("base")
    monkeypatch.delenv("AT_STEP_9")
    [checkpoint], [stored] = Path("saved").rglob("*.pt"), Path("base").iterdir()
    intact = checkpoint.read_bytes()
    checkpoint.write_text("damaged")
    assert (sweep("base").status, load(stored).status) == ("failed", "interrupted")
    checkpoint.write_bytes(intact)
    assert sweep("base").restarts[0]["after_epoch"] == 1
    with pytest.raises(CheckpointError, match="a run that is not in new"):
        sweep("new")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--precision fp32,tf32", "With tf32: tf32 needs an NVIDIA GPU"),
        ("--batch_size 8,41", "With batch_size=41: --batch_size 41 is larger"),
        ("--model resnet18,resnet5", "Did you mean resnet50?"),
        ("--model resnet18 --batch_size 8,1", "Use --batch_size 2 or more"),
        ("--num_workers 0,2", "--resident_data=false"),
        ("--lr 0.1,", "must be a number"),
        ("--lr 0.1,0.10", "Give each once"),
        ("--repeats 1001", "add --max_runs 1001"),
        ("--nnodes 2 --node_rank 0 --master_addr 127.0.0.1", "on one machine"),
    ],
)
def test_every_combination_is_checked_before_the_first_run(flags, message, tiny_cifar, capsys):
    assert main(f"sweep {tiny_cifar} {SMALL} {flags}".split()) == 2
    assert message in capsys.readouterr().err
    assert list(Path().iterdir()) == []


def test_a_large_sweep_can_be_asked_for_and_a_path_may_hold_a_comma():
    Path("a,b").mkdir()
    sweep = Sweep.from_options({"dataset_path": "a,b", "repeats": 1001, "max_runs": 1001, "output": "c,d"})
    assert (len(list(sweep.runs())), sweep.shared.dataset_path, sweep.shared.output) == (1001, "a,b", "c,d")


@pytest.mark.slow
def test_sweeping_ranks_gives_scaling_efficiency(tiny_cifar, capsys):
    assert main(f"sweep {tiny_cifar} {SMALL} --nproc_per_node 1,2 --repeats 1 --output out".split()) == 0
    one, two = ignite_bench.compare("out").to_dicts()
    assert two["scaling_efficiency"] == pytest.approx(two["samples_per_second"] / one["samples_per_second"] / 2)
    printed = capsys.readouterr().out
    assert "weak" in printed
    assert "share one machine's cores" in printed
