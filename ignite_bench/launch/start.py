"""Starting a run here or in child processes, after the checks that need no training."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from ignite_bench.common.errors import ResultFileError, import_extra
from ignite_bench.common.files import check_writable, expanded
from ignite_bench.launch.mailbox import Mailbox
from ignite_bench.launch.placement import ONE_CHILD, Placement
from ignite_bench.launch.supervisor import supervise
from ignite_bench.options.config import RunConfig
from ignite_bench.results.builder import Change, ResultBuilder
from ignite_bench.results.faults import only_faults
from ignite_bench.results.file import ResultFile
from ignite_bench.results.records import Record
from ignite_bench.results.result import RunResult, load
from ignite_bench.runner.checkpointing.folder import holds_checkpoint
from ignite_bench.runner.checkpointing.matching import binding
from ignite_bench.runner.resolution import resolve_batch
from ignite_bench.runner.run import run_rank
from ignite_bench.runner.trace import may_replace_trace
from ignite_bench.runner.turns import Turns
from ignite_bench.workloads.opening import check_workload_is_known, fetch_workload


def start_ranks(
    config: RunConfig, placement: Placement | None, result: ResultBuilder, file: ResultFile | None, mailbox: Mailbox
) -> RunResult:
    """After an error, `result` holds what was measured until then, once it has the changes in `mailbox`."""
    if config.uses_apex:
        placement = placement or ONE_CHILD  # Apex patches torch for good
    resolve_batch(config, placement.world_size if placement else 1, config.recipe_defaults())
    if not (placement and placement.control.interpreter):  # another environment has other modules
        check_workload_is_known(config)

    def prepare_this_node() -> None:
        if file:
            file.check()
        if placement is None or placement.has_rank_0:
            check_other_outputs(config)
        if placement is None or placement.first_local_rank == 0:
            fetch_workload(config)

    if placement:
        return supervise(
            partial(_run_as_child, result, file, placement.control.turns), config, placement, prepare_this_node, mailbox
        )
    prepare_this_node()
    return run_rank(config, result, file)


def check_other_outputs(config: RunConfig) -> None:
    if config.trace:
        check_writable(expanded(config.trace), may_replace_trace(config), "trace")
    if config.tensorboard:
        import_extra("tensorboard", "--tensorboard")
        check_writable(expanded(config.tensorboard) / "events", overwrite=True, option="tensorboard")


def run_being_resumed(output: Path, config: RunConfig, given_options: Record) -> str | None:
    """The id of the run in `output`, if `config` continues it: from a checkpoint, or from before its first one."""
    if not (config.resume and config.checkpoint_dir):
        return None
    with suppress(ResultFileError):
        earlier, folder = load(output), expanded(config.checkpoint_dir)
        if expanded(str(earlier.options.checkpoint_dir)).resolve() == folder.resolve():
            is_same_command = binding(earlier.given_options or {}) == binding(given_options)
            starts_again = is_same_command and earlier.status != "completed"
            return earlier.run_id if starts_again or holds_checkpoint(folder) else None
    return None


def _run_as_child(result: ResultBuilder, file: ResultFile | None, turns: Turns | None, config: RunConfig) -> RunResult:
    def post(change: Change) -> None:
        if gpus := change.fields.get("telemetry"):  # or the mailbox would get all earlier readings each epoch
            change = change._replace(fields=change.fields | {"telemetry": list(map(only_faults, gpus))})
        Mailbox.of_this_rank.post(change)

    result.listener = post
    return run_rank(config, result, file, turns)
