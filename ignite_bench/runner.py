"""The one place where a rank's run is assembled. Every rank ends up with the same figures."""

from contextlib import ExitStack, closing

import ignite.distributed as idist
import torch
from ignite.engine import Engine, Events

from ignite_bench.advice import device_warnings, warnings_for
from ignite_bench.agreement import check_ranks_agree, physical, ranks_on_this_host, share_of_cores
from ignite_bench.analysis.draft import Draft
from ignite_bench.analysis.summary import batch_words, caveats
from ignite_bench.analysis.units import count
from ignite_bench.bookkeeping import Bookkeeper, describe_run
from ignite_bench.checkpointing.checkpoints import Checkpoints
from ignite_bench.data.dataset import Dataset
from ignite_bench.data.loaders import Loaders
from ignite_bench.data.shared_memory import check_shared_memory
from ignite_bench.data.sources import open_dataset
from ignite_bench.devices import select_device
from ignite_bench.engines.arithmetic import describe_arithmetic
from ignite_bench.engines.evaluation import Evaluator
from ignite_bench.engines.learner import build_learner
from ignite_bench.engines.training import quiet_engine
from ignite_bench.engines.warmup import time_solo_steps, warm_up
from ignite_bench.extra_steps.parts import time_the_parts
from ignite_bench.extra_steps.trace import write_trace
from ignite_bench.handlers.guards import stop_after, stop_at_accuracy, stop_on_divergence
from ignite_bench.handlers.metrics import EpochHistory
from ignite_bench.handlers.progress import Progress
from ignite_bench.handlers.tensorboard import Board
from ignite_bench.handlers.timers import DeviceTimer, EpochTimer
from ignite_bench.handlers.windows import LogWindows
from ignite_bench.models.build import build_model, fit_speed_ups
from ignite_bench.records.config import RunConfig
from ignite_bench.records.errors import BenchError, RunError, smaller_batch
from ignite_bench.records.result import RunResult
from ignite_bench.resolution import resolve_for_data, resolve_for_device
from ignite_bench.schedules import Schedule
from ignite_bench.torch_state import torch_state


def measure(asked: RunConfig, draft: Draft | None = None) -> RunResult:
    """After an error, `draft` holds what was measured until then."""
    draft, config = draft or Draft(), asked
    try:
        device = select_device(asked.device)
        cores = share_of_cores()
        config = asked.with_defaults({"threads": physical(cores)}) if asked.backend else asked
        config = resolve_for_device(config, device, idist.get_world_size())
        data = open_dataset(config, device)
        config = resolve_for_data(config, data, device, cores)
        check_ranks_agree(config, data)
        check_shared_memory(config, ranks_on_this_host())
        with torch_state(config, device), ExitStack() as cleanup:
            config, warnings = fit_speed_ups(config, asked)
            draft.update(**describe_run(config, data, device))
            warnings += device_warnings(asked.device, draft.fields["environment"]["devices"])
            draft.warn(warnings + warnings_for(config, data, device))
            _run(config, data, device, draft, cleanup)
    except BenchError:
        raise
    except Exception as error:
        raise RunError.caused_by(error, smaller_batch(config.batch_size, asked.global_batch_size)) from error
    return draft.result("completed")


def _run(config: RunConfig, data: Dataset, device: torch.device, draft: Draft, cleanup: ExitStack) -> None:
    rank, world_size = idist.get_rank(), idist.get_world_size()
    checkpoints = cleanup.enter_context(closing(Checkpoints(config, draft)))
    shortened = 0 < (config.epoch_length or 0) < data.full_epoch_steps(config.global_batch_size)
    labels = caveats(synthetic=data.synthetic, shortened=shortened, emulated=config.emulate)
    progress = cleanup.enter_context(Progress(config.quiet or rank > 0, labels))
    books = cleanup.enter_context(closing(Bookkeeper(draft, device, progress)))
    if config.compile:
        cleanup.callback(torch.compiler.reset)  # its cache holds the model, and the pools of CUDA graphs
    model = build_model(config, device)
    loaders = cleanup.enter_context(closing(Loaders(data, config, device, rank)))
    learner = cleanup.enter_context(closing(build_learner(model, config, device, loaders.prepare)))
    books.open(learner, loaders)

    workload = f"{config.model_name}, {config.precision}, {batch_words(config.batch_size, world_size)}"
    progress.say(f"{workload}, on {config.device}: warming up for {count(config.warmup_steps, 'step')}")

    def count_arithmetic() -> None:
        if draft.fields.get("arithmetic") is None:  # a resumed run keeps the peak of the machine that it began on
            draft.update(arithmetic=describe_arithmetic(learner, loaders, config, device))

    warmup_seconds = 0.0
    if config.warmup_steps or config.cuda_graph:
        stopwatch = DeviceTimer(device)
        count_arithmetic()
        warm_up(learner, loaders.train, config, device)
        stopwatch.pause()
        warmup_seconds = stopwatch.value()
    can_work_alone = world_size > 1 and config.warmup_steps > 0 and not config.sync_bn
    books.note_warm_up(warmup_seconds, time_solo_steps(learner, loaders.train, device) if can_work_alone else None)

    trainer, evaluator = quiet_engine(learner.step), Evaluator(learner, config.num_classes, device)
    windows = LogWindows(EpochTimer(device).attach(trainer)).attach(trainer)
    history = EpochHistory(windows, loaders.waited_seconds).attach(trainer)
    checkpoints.restore(trainer, learner, loaders, windows, history, device)
    Schedule(learner.optimizer, config, len(loaders.train)).attach_to(trainer)
    learner.phases.attach(trainer)
    books.attach(trainer, windows, history)

    @trainer.on(Events.EPOCH_STARTED)
    def reshuffle(engine: Engine) -> None:
        loaders.train.epoch = engine.state.epoch

    def score_on_test_set() -> None:
        if "test" not in history.epochs[-1]:
            learner.sync.align()
            history.epochs[-1]["test"] = evaluator.score(loaders.test)
            draft.set_last_epoch(len(history.epochs), history.epochs[-1])

    if config.evaluate == "epoch":
        trainer.add_event_handler(Events.EPOCH_COMPLETED, score_on_test_set)
    checkpoints.attach(trainer, books.warn)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, books.save)
    if config.tensorboard and rank == 0:
        cleanup.enter_context(closing(Board(config.tensorboard, books.warn))).attach(trainer, windows, history)
    progress.attach(trainer, windows, history, config.max_time, config.log_every)
    stop_on_divergence(trainer, windows)
    if config.max_time:
        stop_after(trainer, windows, config.max_time)
    if config.target_accuracy:
        stop_at_accuracy(trainer, history, config.target_accuracy)

    if draft.has_epochs_left:
        trainer.run(loaders.train, max_epochs=config.max_epochs)
    if windows.has_diverged:
        return
    if config.evaluate == "none":
        books.note_scores()
    else:
        progress.say("Evaluating")
        score_on_test_set()
        books.note_scores(train=evaluator.score(loaders.train_subset), test=history.epochs[-1]["test"])
    if not warmup_seconds:  # earlier, it would have been a warm-up
        count_arithmetic()
    if config.diagnose:
        progress.say("Timing the loader and the step alone")
        draft.update(diagnosis=time_the_parts(learner, loaders, data, config, device, draft.result("running")))
    if config.trace:
        progress.say("Tracing")
        books.warn(write_trace(learner, loaders.train, config, device))
