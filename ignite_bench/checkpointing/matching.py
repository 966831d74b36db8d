"""Whether a run may continue the one in a checkpoint."""

from pathlib import Path

from ignite_bench.analysis.summary import hardware_words
from ignite_bench.records.command_line import as_typed
from ignite_bench.records.config import only_reports
from ignite_bench.records.errors import CheckpointError
from ignite_bench.records.result import Record

# A requeued job may land elsewhere. The data is told by its fingerprint.
MAY_CHANGE = {"dataset_path", "node_rank", "master_addr", "master_port", "timeout", "warmup_steps"}
FOLLOW_THE_MACHINE = {"threads", "num_workers", "retain_heap"}  # unless they are given
BEFORE_THEY_EXISTED = {"cuda_graph": False}


def check_same_run(earlier: Record, now: Record, path: Path) -> None:
    """Both hold a result's fields."""
    before, after = _settings(earlier), _settings(now)
    for name in FOLLOW_THE_MACHINE - {*(earlier.get("given_options") or ()), *(now.get("given_options") or ())}:
        del before[name]
    if before["lr_schedule"] == "constant" and after["max_epochs"] >= before["max_epochs"]:
        del before["max_epochs"]
    differences = [
        f"  --{name} was {as_typed(value)}, and is {as_typed(after.get(name))}"
        + (f", on which the {before['lr_schedule']} schedule depends" if _moves_schedule(name, before) else "")
        for name, value in before.items()
        if value != after.get(name)
    ]
    if earlier["world_size"] != now["world_size"]:
        differences.append(f"  the ranks were {earlier['world_size']}, and are {now['world_size']}")
    if earlier["dataset"]["fingerprint"] != now["dataset"]["fingerprint"]:
        differences.append(f"  the data was {_data(earlier)}, and is {_data(now)}")
    if differences:
        remedy = "Use the earlier settings, or another --checkpoint_dir."
        raise CheckpointError("\n".join([f"{path} belongs to another run:", *differences, remedy]))


def moved_warnings(earlier: Record, now: Record, epoch: int) -> list[str]:
    before, after = _machine(earlier), _machine(now)
    if before == after:
        return []
    return [f"The figures mix two machines: {before} up to epoch {epoch}, and {after} after it. Compare by epoch."]


def _moves_schedule(name: str, settings: Record) -> bool:
    return name == "max_epochs" and settings["lr_schedule"] != "constant"


def binding(options: Record) -> Record:
    """Those that a restart must keep."""
    return {name: value for name, value in options.items() if name not in MAY_CHANGE and not only_reports(name)}


def _settings(fields: Record) -> Record:
    config = BEFORE_THEY_EXISTED | fields["config"]
    return binding(config | {"device": config["device"].partition(":")[0]})


def _data(fields: Record) -> str:
    return "{name} with {train_samples:,} training images and the fingerprint {fingerprint}".format(**fields["dataset"])


def _machine(fields: Record) -> str:
    environment, config = fields["environment"], fields["config"]
    driver = f", driver {environment['driver']}" if environment["driver"] else ""
    use = f"{config['threads']} threads, {config['num_workers']} workers"
    return f"{hardware_words(environment)} (torch {environment['versions']['torch']}{driver}, {use})"
