"""One rank's run, from options to result. Every rank ends up with the same figures."""

from contextlib import ExitStack, closing, nullcontext
from itertools import islice

import ignite.distributed as idist
from torch import nn

from ignite_bench.common.errors import BenchError, ConfigError, DataError, RunError, smaller_batch
from ignite_bench.common.git import file_of_module, revision_of
from ignite_bench.common.redaction import without_secrets
from ignite_bench.handlers.memory import PeakMemory
from ignite_bench.handlers.ranks import first_of_any_rank, from_all_ranks
from ignite_bench.machine.devices import select_device
from ignite_bench.machine.environment import describe_environment
from ignite_bench.machine.heap import release_retained_heap
from ignite_bench.machine.process import describe_device
from ignite_bench.machine.resources import RankShare, share_of_this_rank
from ignite_bench.machine.torch_state import seed_generators, torch_state
from ignite_bench.machine.watchdog import Watchdog
from ignite_bench.options.callables import module_of
from ignite_bench.options.config import RunConfig, Settings, options_with, without
from ignite_bench.options.declarations import DEFAULT_TIMEOUT
from ignite_bench.options.option import Trait
from ignite_bench.options.precisions import PRECISIONS
from ignite_bench.results.builder import ResultBuilder, process_id, stored_revision
from ignite_bench.results.file import ResultFile
from ignite_bench.results.result import RunResult
from ignite_bench.runner.checkpointing.checkpoints import Checkpoints
from ignite_bench.runner.diagnosis import time_the_gradients, time_the_parts
from ignite_bench.runner.loop import EpochLoop
from ignite_bench.runner.notices import device_notices, setting_notices
from ignite_bench.runner.profile import add_profile
from ignite_bench.runner.resolution import resolve, with_precision_of
from ignite_bench.runner.run_recorder import RunRecorder
from ignite_bench.runner.trace import write_trace
from ignite_bench.runner.turns import BEFORE_WARM_UP, Turns
from ignite_bench.training.evaluation import evaluate
from ignite_bench.training.passes.choosing import choose_passes
from ignite_bench.training.passes.table import build_learner
from ignite_bench.training.warmup import time_solo_steps, warm_up
from ignite_bench.workloads.feed import Feed
from ignite_bench.workloads.model import checked_model
from ignite_bench.workloads.opening import describe_data
from ignite_bench.workloads.workload import Workload


def run_rank(
    asked: RunConfig, result: ResultBuilder, file: ResultFile | None = None, turns: Turns | None = None
) -> RunResult:
    """After an error, `result` holds what was measured until then."""
    try:
        with Watchdog(asked.timeout or DEFAULT_TIMEOUT, waits_for_ranks=idist.get_world_size() > 1).watching():
            share = share_of_this_rank(select_device(asked.device))
            settings, workload = resolve(asked, share)
            with torch_state(settings, share.device, settings.seed, PRECISIONS[settings.precision].tf32):
                memory = PeakMemory(share.device)  # before the model is on the device, so that it counts
                settings, model = prepare_model(asked, settings, workload, share, result)
                train(model, workload, asked, settings, share, result, file, turns, memory)
    except BenchError:
        raise
    except SystemExit as error:
        raise RunError(
            f"The workload called sys.exit({without_secrets(repr(error.code))}). Let it return instead."
        ) from error
    except Exception as error:
        remedy = smaller_batch(result.known.options.batch_size, asked.global_batch_size)
        raise RunError.caused_by(error, remedy) from error
    return result.build("completed")


def prepare_model(
    asked: RunConfig, settings: Settings, workload: Workload, share: RankShare, result: ResultBuilder
) -> tuple[Settings, nn.Module]:
    """Builds the plain model, and describes the run. The settings lose the passes that it does not take."""
    dataset, data_notices = describe_data(workload, settings)
    check_ranks_agree(settings, dataset["fingerprint"])
    memory_bytes = describe_device(share.device)["memory_bytes"]
    model, description, model_notices = checked_model(workload, settings, share.device, memory_bytes)
    # Only one asks, as `git status` is slow on shared storage.
    revision = None if idist.get_rank() else revision_of(file_of_module(module_of(settings.subject)))
    result.update(**description, revision=stored_revision(first_of_any_rank(revision)))
    settings = with_precision_of(model, workload, asked, settings)
    settings, pass_notices = choose_passes(model, workload, settings, asked, share.device)
    environment = describe_environment(share.device)
    result.update(config=settings.to_dict(), dataset=dataset, environment=environment, unit=workload.unit)
    result.update(world_size=share.ranks, emulated=settings.emulate, process_id=process_id())
    result.notify([*pass_notices, *device_notices(asked.device, environment["devices"]), *model_notices, *data_notices])
    result.notify(setting_notices(settings, share.device))
    return settings, model


def train(
    model: nn.Module,
    workload: Workload,
    asked: RunConfig,
    settings: Settings,
    share: RankShare,
    result: ResultBuilder,
    file: ResultFile | None,
    turns: Turns | None,
    memory: PeakMemory,
) -> None:
    with ExitStack() as cleanup:
        checkpoints = cleanup.enter_context(closing(Checkpoints(settings, result)))
        recorder = cleanup.enter_context(closing(RunRecorder(result, file, share.device, settings, memory)))
        feed = cleanup.enter_context(closing(Feed(workload, settings, share.device, idist.get_rank())))
        if turns and (settings.backend or workload.set_up):  # both are timed, and must not run beside another side
            turns.wait(BEFORE_WARM_UP)
        is_warmed_up = settings.warmup_steps > 0 or bool(settings.cuda_graph)
        if workload.set_up:
            recorder.time_set_up(workload.set_up, model, is_warmed_up)
        if rank := idist.get_rank():  # the same seed has given the same weights; dropout should differ
            seed_generators(hash((settings.seed, rank)) % 2**63, share.device)
        with recorder.timing_warm_up() if is_warmed_up else nullcontext():
            learner = build_learner(model, workload, settings, share.device, feed)
        cleanup.callback(learner.close)
        if settings.retain_heap:  # trials and sharding may have needed more than a step does
            release_retained_heap()
        recorder.begin(learner)

        if turns:
            turns.wait(BEFORE_WARM_UP)
        if is_warmed_up:
            with recorder.timing_warm_up():
                recorder.note_arithmetic()
                warm_up(learner, asked)
                recorder.note_passes()
                if workload.set_up and settings.evaluate != "none":  # its last evaluation is timed too
                    evaluate(learner, islice(feed.evaluation("test"), 1))
        can_work_alone = learner.sync.can_work_alone and not (settings.sync_bn or settings.inference)
        is_timed_alone = can_work_alone and share.ranks > 1 and settings.warmup_steps > 0
        recorder.note_start(time_solo_steps(learner) if is_timed_alone else None)
        checkpoints.restore(learner)

        if not EpochLoop(learner, recorder, checkpoints, turns).run():
            return
        recorder.note_arithmetic()  # for a run that had finished in a release without it
        if settings.diagnose:
            recorder.progress.say("Timing the loader and the step alone")
            result.update(diagnosis=time_the_parts(learner, share, result.build("running")))
            result.update(gradients=time_the_gradients(learner, result.steps[-1][0]))
        if settings.profile:
            recorder.progress.say("Profiling")
            add_profile(learner, result)
        if settings.trace:
            recorder.progress.say("Tracing")
            recorder.notify(write_trace(learner))


def check_ranks_agree(settings: Settings, fingerprint: str | None) -> None:
    """Nodes are started one by one, and a difference between them would give a hang or a wrong figure."""
    options = without(Trait.FREE_BY_RANK | Trait.OUTPUT, settings.to_dict())
    options |= {name: bool(getattr(settings, name)) for name in options_with(Trait.ON_FOR_ALL_RANKS)}
    everyone = from_all_ranks((options, fingerprint))
    first_options, first_fingerprint = everyone[0]
    for rank, (options, fingerprint) in enumerate(everyone):
        if fingerprint != first_fingerprint:
            raise DataError(f"Ranks 0 and {rank} have different data. Give every node the same copy.")
        for name, value in options.items():
            if value != first_options[name]:
                raise ConfigError(
                    f"--{name} is {first_options[name]} on rank 0 and {value} on rank {rank}. "
                    "Give every node the same value."
                )
