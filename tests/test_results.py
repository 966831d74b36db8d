import getpass
import json
from pathlib import Path

import pytest
from support import ROOT

import ignite_bench
from ignite_bench import ConfigError, ResultFileError, RunError, load
from ignite_bench.launch import start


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


def test_the_environment_holds_no_user_name_or_secret(run, monkeypatch):
    monkeypatch.setenv("LOGNAME", "a-user-name")
    monkeypatch.setenv("API_TOKEN", "a-secret")
    described = json.dumps(run(epoch_length=1).environment)
    assert getpass.getuser() not in described
    assert "a-secret" not in described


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
    measure = start.measure
    monkeypatch.setattr(start, "measure", lambda *args: Path("result.json").write_text("mine") and measure(*args))
    result = run(output="result.json", epoch_length=1)
    assert Path("result.json").read_text() == "mine"
    assert load(result.path) == result


def test_a_file_that_cannot_be_written_does_not_cost_the_measurements(run, monkeypatch, capsys):
    Path("folder").write_text("a file is in the way")
    monkeypatch.setattr(start, "check_writable", lambda *_: None)  # as if it had been fine at the start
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
        ('{"schema_version": 1}', "status is missing"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(text, cause):
    Path("bad.json").write_text(text)
    with pytest.raises(ResultFileError, match=f"bad.json.*{cause}"):
        load("bad.json")
