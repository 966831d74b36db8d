"""Carrying out `fit`."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ignite_bench.common import units
from ignite_bench.common.errors import ConfigError
from ignite_bench.experiments.fitting.answer import Fit, Remedy
from ignite_bench.experiments.fitting.search import largest_batch, remedies
from ignite_bench.experiments.fitting.tracing import CPU, Tracer, Variant
from ignite_bench.machine.cgroups import available_memory
from ignite_bench.machine.devices import select_device
from ignite_bench.machine.process import describe_device
from ignite_bench.options.callables import stored_name
from ignite_bench.options.config import UNSET, RunConfig, options_with
from ignite_bench.options.option import Trait
from ignite_bench.options.precisions import AMP_BY_DEVICE_TYPE, PRECISIONS

GIB = 2**30
USUAL_NODE = 8  # GPUs


def estimate_memory(config: RunConfig, memory_gb: float | None) -> Fit:
    has_gpu = torch.cuda.is_available()
    usual = "cuda" if config.backend == "nccl" or (has_gpu and config.backend != "gloo") else "cpu"
    is_for_a_gpu = (config.device or usual) != "cpu"
    if is_for_a_gpu and not (has_gpu or memory_gb):
        raise ConfigError("There is no GPU here whose memory fit could read. Add --memory_gb, as in --memory_gb 80.")
    device = select_device(config.device) if is_for_a_gpu and has_gpu else CPU
    tracer = tracer_for(config, device, is_for_a_gpu)
    room, memory_of = (memory_gb * GIB, None) if memory_gb else _room(device, tracer.ranks_per_node)
    memory, asked = tracer.memory(tracer.asked), tracer.asked
    fits = memory["peak"] <= room
    found = [] if fits else remedies(tracer, room)
    return Fit(
        title=_title(tracer, config, is_for_a_gpu),
        **memory,
        memory_bytes=int(room),
        memory_of=memory_of,
        fits=fits,
        largest_batch=largest_batch(tracer, asked, room),
        remedies=[
            Remedy(_options(each, asked, config, tracer.ranks_per_node), tracer.memory(each)["peak"]) for each in found
        ],
        parameters=tracer.parameters,
        left_out=list(_left_out(tracer, config, is_for_a_gpu, device)),
    )


def tracer_for(config: RunConfig, device: torch.device, is_for_a_gpu: bool) -> Tracer:
    """On `device`, which may be a CPU that stands in for a GPU."""
    nodes = config.nnodes or 1
    usual = (torch.cuda.device_count() if is_for_a_gpu else 0) or (2 if nodes == 1 else 1)
    has_ranks = config.backend or config.shard or config.nproc_per_node or config.nnodes
    ranks = nodes * (config.nproc_per_node or usual) if has_ranks else 1
    changes: dict[str, Any] = {name: UNSET[name] for name in options_with(Trait.NEEDS_GPU)}
    changes |= {"device": str(device), "num_workers": None, "evaluate": "none", "target_accuracy": None}
    precision = AMP_BY_DEVICE_TYPE["cuda" if is_for_a_gpu else "cpu"] if config.precision == "amp" else config.precision
    if precision:  # the same memory as each of these
        changes["precision"] = "fp32" if precision == "tf32" else PRECISIONS[precision].counterpart or precision
    changes |= {"optimizer": "sgd"} if config.optimizer == "apex_sgd" else {}
    defaults: dict[str, Any] = {"emulate": False, "backend": "gloo" if has_ranks else None}
    if is_for_a_gpu:
        defaults |= {"lower_convs": False} | (
            {} if config.chosen_recipe.refuses & Trait.NEEDS_TOKENS else {"chunked_loss": False}
        )
    return Tracer(replace(config, **changes).with_defaults(defaults), device, ranks)


def _room(device: torch.device, ranks: int) -> tuple[float, str]:
    if device.type == "cpu":
        share = "a rank's share of " if ranks > 1 else ""
        return available_memory() / ranks, f"{share}this machine's free memory"
    gpu = describe_device(device)
    return gpu["memory_bytes"], f"the memory of this {gpu['name']}"


def _title(tracer: Tracer, config: RunConfig, is_for_a_gpu: bool) -> str:
    settings = tracer.settings
    parts = [f"{stored_name(settings.subject)} ({units.count(tracer.parameters, 'parameter')})"]
    parts.append(settings.precision if config.precision in (None, "amp") else config.precision)
    batch = f"batch {settings.batch_size}" + (
        f" of {settings.sequence_length:,} tokens" if settings.sequence_length else ""
    )
    batch += f" at {settings.image_size} px" if settings.image_size else ""
    parts.append(batch + (f" x {settings.accumulate} accumulated" if settings.accumulate > 1 else ""))
    parts.append("inference" if settings.inference else settings.optimizer or "its own optimizer")
    parts += ["checkpointed"] if settings.activation_checkpointing else []
    parts += [f"sharded over {tracer.asked.shards} ranks"] if settings.shard else []
    parts += [f"one of {settings.world_size} ranks"] if settings.sync else []
    return ", ".join([*parts, "on a GPU" if is_for_a_gpu else "on a CPU"])


def _options(variant: Variant, asked: Variant, config: RunConfig, ranks_per_node: int) -> dict[str, Any]:
    options = {name: value for name, value in vars(variant).items() if value != getattr(asked, name)}
    if shards := options.pop("shards", None):
        per_node = math.gcd(shards, ranks_per_node if config.nnodes else USUAL_NODE) if shards > USUAL_NODE else shards
        options |= {"shard": True, "nproc_per_node": per_node}
        if config.nnodes or per_node < shards:
            options["nnodes"] = shards // per_node
    if "batch_size" in options and config.global_batch_size:  # with the accumulation, it follows from that
        del options["batch_size"]
    return options


def _left_out(tracer: Tracer, config: RunConfig, is_for_a_gpu: bool, device: torch.device) -> Iterator[str]:
    own = "the CUDA context and libraries (often about 1 GiB)" if is_for_a_gpu else "Python and its libraries"
    yield (
        f"Left out: {own}, the allocator's fragmentation, what a kernel needs within itself, resident or prefetched "
        "data, evaluation, and the copy that undoes warm-up. So leave some room."
    )
    if is_for_a_gpu and device.type == "cpu":
        yield (
            "With no GPU here, a CPU's kernels and its default batch and precision stood in. A GPU keeps other "
            "activations, above all under autocast and for attention with dropout."
        )
    elif not is_for_a_gpu and config.device is None:
        yield "For a GPU, add --device cuda."
    if config.compile or config.cuda_graph:
        yield "The step was traced eagerly. torch.compile mostly needs less, and a CUDA graph somewhat more."
    if tracer.dropped:
        yield f"The step could be traced only without {', '.join(tracer.dropped)}."
