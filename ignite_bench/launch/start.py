"""Starting a run here or in child processes, after the checks that need no training."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from ignite_bench.analysis.draft import Draft, Note
from ignite_bench.checkpointing.folder import holds_checkpoint
from ignite_bench.checkpointing.matching import binding
from ignite_bench.data.sources import download_if_missing
from ignite_bench.extra_steps.trace import may_replace_trace
from ignite_bench.launch.mailbox import Mailbox
from ignite_bench.launch.placement import ONE_CHILD, Placement
from ignite_bench.launch.supervisor import supervise
from ignite_bench.models.sources import find_factory
from ignite_bench.records.config import RunConfig
from ignite_bench.records.errors import ResultFileError
from ignite_bench.records.extras import import_extra
from ignite_bench.records.files import check_writable
from ignite_bench.records.result import Record, RunResult, load
from ignite_bench.resolution import resolve_batch
from ignite_bench.runner import measure


def start_run(config: RunConfig, placement: Placement | None, draft: Draft, mailbox: Mailbox) -> RunResult:
    """After an error, `draft` holds what was measured until then, once it has the notes in `mailbox`."""
    if config.uses_apex:
        placement = placement or ONE_CHILD  # Apex patches torch for good
    resolve_batch(config, placement.world_size if placement else 1)
    if config.model is not None:
        find_factory(config.model)

    def prepare_this_node() -> None:
        if draft.output:
            check_writable(draft.output, draft.may_replace_output())
        if placement is None or placement.has_rank_0:
            check_other_outputs(config)
        if placement is None or placement.first_local_rank == 0:
            download_if_missing(config)

    if placement:
        return supervise(partial(_measure_as_rank, draft), config, placement, prepare_this_node, mailbox)
    prepare_this_node()
    return measure(config, draft)


def check_other_outputs(config: RunConfig) -> None:
    if config.trace:
        check_writable(Path(config.trace).expanduser(), may_replace_trace(config), "trace")
    if config.tensorboard:
        import_extra("tensorboard", "--tensorboard")
        check_writable(Path(config.tensorboard, "events").expanduser(), overwrite=True, option="tensorboard")


def run_being_resumed(output: Path, config: RunConfig, given_options: Record) -> str | None:
    """The id of the run in `output`, if `config` continues it: from a checkpoint, or from before its first one."""
    if not (config.resume and config.checkpoint_dir):
        return None
    with suppress(ResultFileError):
        earlier, folder = load(output), Path(config.checkpoint_dir).expanduser()
        if Path(str(earlier.config.get("checkpoint_dir"))).expanduser().resolve() == folder.resolve():
            is_same_command = binding(earlier.given_options or {}) == binding(given_options)
            starts_again = is_same_command and earlier.status != "completed"
            return earlier.run_id if starts_again or holds_checkpoint(folder) else None
    return None


def _measure_as_rank(draft: Draft, config: RunConfig) -> RunResult:
    def post(note: Note) -> None:
        if gpus := note.fields.get("telemetry"):  # each note would hold all readings so far, and the mailbox all notes
            note = note._replace(fields=note.fields | {"telemetry": [gpu | {"samples": {}} for gpu in gpus]})
        Mailbox.of_this_rank.post(note)

    draft.listener = post
    return measure(config, draft)
