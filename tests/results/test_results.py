import json
import os
import pwd
import sys
from pathlib import Path

import pytest
from small_models import tiny
from support import ROOT

import ignite_bench
from ignite_bench import ConfigError, ResultFileError, RunError, load
from ignite_bench.launch import start
from ignite_bench.results.file import ResultFile
from ignite_bench.results.notices import notice


def strict_json(path):
    return json.loads(Path(path).read_text(), parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_the_file_has_the_public_fields_and_loads_back(run):
    result = run(output="deep/result.json", evaluate="end")
    stored = strict_json("deep/result.json")
    assert (stored["schema_version"], stored["status"], stored["world_size"]) == (1, "completed", 1)
    assert {"config", "environment", "emulated", "warmup_seconds", "warnings", "step_seconds"} <= set(stored)
    assert {"name", "synthetic", "num_classes", "train_samples", "test_samples", "fingerprint"} <= set(
        stored["dataset"]
    )
    assert {"seconds", "samples", "loss", "accuracy", "complete", "test"} <= set(stored["epochs"][0])
    assert {"mean_epoch_seconds", "samples_per_second", "peak_memory_bytes"} <= set(stored["summary"])
    assert set(stored["metrics"]["train"]) == set(stored["metrics"]["test"]) == {"accuracy", "top5", "loss", "samples"}
    assert load("deep/result.json") == result
    assert [path.name for path in Path("deep").iterdir()] == ["result.json"]


def test_a_stored_result_of_format_1_opens_whole():
    stored = ROOT / "tests/fixtures/result-format-1.json"
    assert load(stored).to_dict() == strict_json(stored)
    assert ignite_bench.RunConfig(**load(stored).config).model == "wide_resnet50_2"


def test_the_result_holds_no_user_name_home_or_secret(run, monkeypatch):
    """The name is given wherever a program could look it up."""
    account = pwd.struct_passwd(("a-user", "x", 1, 1, "a-user", "/home/a-user", "/bin/sh"))
    monkeypatch.setattr(pwd, "getpwuid", lambda _: account)
    monkeypatch.setattr(os, "getlogin", lambda: "a-user")
    for name in ("LOGNAME", "USER", "USERNAME"):
        monkeypatch.setenv(name, "a-user")
    for name in ("API_TOKEN", "NCCL_TOKEN", "PYTORCH_TOKEN"):
        monkeypatch.setenv(name, "a-secret")
    monkeypatch.setenv("NCCL_ALGO", "a-setting")
    stored = json.dumps(run(dataset_path=None, epoch_length=1).to_dict())
    assert "a-setting" in stored
    private = ["a-user", "a-secret", os.environ["HOME"], sys.prefix, str(Path.cwd())]
    assert [text for text in private if len(text) > 1 and text in stored] == []


def test_a_run_does_not_read_its_own_file_back(run, monkeypatch):
    reads = []
    monkeypatch.setattr("ignite_bench.results.file.load", lambda path: reads.append(path) or load(path))
    assert run(model=tiny, max_epochs=3, output="result.json") == load("result.json")
    assert reads == []


def test_the_steps_that_are_written_over_a_long_run_grow_with_it_and_not_with_its_square(run, monkeypatch):
    written, save = [], ResultFile.save
    monkeypatch.setattr(
        ResultFile, "save", lambda file, result: written.append(len(result.epochs)) or save(file, result)
    )
    monkeypatch.setattr("ignite_bench.results.recorder.EPOCHS_ALWAYS_SAVED", 10)
    run(model=tiny, max_epochs=200, epoch_length=1, output="result.json")
    assert (written[:11], len(load("result.json").epochs)) == (list(range(11)), 200)
    assert sum(written) < 25 * 200  # saving after each epoch would give 100 * 200


def test_a_tilde_that_names_no_user_is_part_of_the_name(run):
    with pytest.raises(ignite_bench.DataError, match="~data/set does not exist"):
        run(dataset_path="~data/set")
    run(model=tiny, output="~data/r.json", checkpoint_dir="~data/saved", trace="~data/t.json")
    assert ignite_bench.report(load("~data/r.json"), "~data/r.json", output="~data/r.md").exists()


def test_each_warning_is_a_notice_with_a_code_and_its_figures(run):
    run(model=tiny, precision="amp-fp16", emulate=True, loss_scale=1e20, warmup_steps=0, output="result.json")
    result = load("result.json")
    figures = {each["code"]: each["figures"] for each in result.notices}
    assert (figures["no_warm_up"], figures["skipped_steps"]) == ({}, {"skipped": 5, "steps": 5})
    assert result.warnings == [notice(each["code"], **each["figures"])["text"] for each in result.notices]
    assert "tells nothing about AMP's speed" in str(result.warnings)
    assert "tells nothing about AMP's speed" not in str(ignite_bench.compare(result).warnings)  # it has its own


def test_python_writes_no_file_unless_asked(run, capsys):
    assert run(epoch_length=1, quiet=False).path is None
    assert list(Path().iterdir()) == []
    assert "Mean elapsed time for 1 epoch" in capsys.readouterr().out


def test_python_gets_typed_errors():
    with pytest.raises(ConfigError, match="Did you mean --batch_size"):
        ignite_bench.run(batchsize=3)
    with pytest.raises(ConfigError, match="whole number"):
        ignite_bench.run(batch_size=True)


def test_a_file_is_replaced_only_with_overwrite(run):
    Path("result.json").write_text("mine")
    with pytest.raises(ResultFileError, match="--overwrite"):
        run(output="result.json")
    assert Path("result.json").read_text() == "mine"
    assert run(output="result.json", overwrite=True, epoch_length=1) == load("result.json")


def test_a_file_that_appears_during_the_run_costs_neither_result(run, monkeypatch):
    measure = start.run_rank
    monkeypatch.setattr(start, "run_rank", lambda *args: Path("result.json").write_text("mine") and measure(*args))
    result = run(output="result.json", epoch_length=1)
    assert Path("result.json").read_text() == "mine"
    assert load(result.path) == result


def test_a_file_that_cannot_be_written_does_not_cost_the_measurements(run, monkeypatch, capsys):
    Path("folder").write_text("a file is in the way")
    monkeypatch.setattr(ResultFile, "check", lambda *_: None)  # as if it had been fine at the start
    with pytest.raises(RunError, match="Cannot write") as raised:
        run(output="folder/result.json", epoch_length=1, quiet=False)
    assert raised.value.result.status == "completed"
    assert "Mean elapsed time" in capsys.readouterr().out


def test_a_diverged_result_is_still_strict_json(run):
    with pytest.raises(RunError, match="not finite"):
        run(lr=1e29, output="result.json")
    assert None in strict_json("result.json")["step_losses"]


def test_unknown_fields_a_bom_and_crlf_survive_loading(run):
    content = run(epoch_length=1).to_dict() | {"added_later": [1]}
    Path("edited.json").write_text(json.dumps(content, indent=1), encoding="utf-8-sig", newline="\r\n")
    load("edited.json").save("again.json")
    assert strict_json("again.json") == content


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"schema_version": 1, "sta', "not valid JSON"),
        ("[]", "no schema_version"),
        ('{"schema_version": 2}', "Upgrade ignite_bench"),
        ('{"schema_version": 1}', "missing required field `status`"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(text, cause):
    Path("bad.json").write_text(text)
    with pytest.raises(ResultFileError, match=f"bad.json.*{cause}"):
        load("bad.json")
