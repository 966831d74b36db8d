"""What the user should know before trusting a run's figures."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from ignite_bench.analysis.units import count
from ignite_bench.data.dataset import Dataset, FileSplit
from ignite_bench.devices import has_half_hardware, unsupported_gpu
from ignite_bench.environment import usable_cores
from ignite_bench.handlers.memory import sees_graph_memory
from ignite_bench.records.capturing import COMPILE_MODES_WITH_GRAPHS
from ignite_bench.records.config import RunConfig
from ignite_bench.records.precisions import PRECISIONS
from ignite_bench.records.result import Record

MANY_SKIPPED_STEPS = 0.1

_cudnn_benchmark_settings_used: set[bool] = set()


def warnings_for(config: RunConfig, data: Dataset, device: torch.device) -> list[str]:
    warnings = list(data.warnings)
    if isinstance(data.train, FileSplit) and not config.chosen_recipe.preprocessing.photo_crops:
        warnings.append(
            f"These images get imagenet-resnet50's random resized crops at {config.image_size} px, "
            f"not the augmentation of {config.recipe}."
        )
    if not len(data.test) and not data.synthetic:
        warnings.append("There is no labelled val or test folder beside a train folder, so accuracy is not evaluated.")
    if half_type := PRECISIONS[config.precision].half_type:
        lacks = "" if has_half_hardware(device, half_type) else f"This device has no {half_type} hardware. "
        if config.emulate:
            warnings.append(
                f"{lacks}{config.precision} is emulated: accuracy and overflow behave as on real hardware, but the "
                "time tells nothing about AMP's speed. --emulate=false uses PyTorch's own kernels."
            )
        elif lacks:
            warnings.append(f"{lacks}PyTorch's fallback can be many times slower than fp32; --emulate avoids it.")
    if config.warmup_steps == 0 and not config.cuda_graph:
        warnings.append("With --warmup_steps 0, start-up costs such as autotuning and compiling are in the time.")
    elif config.compile and config.warmup_steps < 3 and not config.cuda_graph and device.type == "cuda":
        warnings.append("Recording CUDA graphs takes three steps, so some of it may be timed. Raise --warmup_steps.")
    if config.target_accuracy and config.evaluate == "end":
        warnings.append("Time to accuracy is the whole run's, as only its end is evaluated. Use --evaluate epoch.")
    if config.sync_bn and config.phases:
        warnings.append("What --sync_bn exchanges counts as forward and backward, not as communication.")
    if device.type == "cuda":
        if (config.cuda_graph or config.compile in COMPILE_MODES_WITH_GRAPHS) and not sees_graph_memory():
            warnings.append("Under cudaMallocAsync, peak memory leaves out the CUDA graph's. Use the native allocator.")
        _cudnn_benchmark_settings_used.add(config.cudnn_benchmark)
        if len(_cudnn_benchmark_settings_used) > 1:
            warnings.append(
                "cuDNN keeps the algorithms that an earlier run in this process chose, so --cudnn_benchmark may "
                "have no effect. Compare it in separate processes."
            )
    threads, cores = config.threads * (config.nproc_per_node or 1), usable_cores()
    if threads > cores:
        remedy = "fewer ranks" if config.threads == 1 else f"--threads {max(1, cores // (config.nproc_per_node or 1))}"
        warnings.append(f"{threads} threads share {cores} cores, which slows the run. Use {remedy}.")
    return warnings


def device_warnings(asked: str | None, devices: Sequence[Record]) -> list[str]:
    """`asked` is --device, and `devices` describes each rank's."""
    if asked is None and devices[0]["device"] == "cpu" and (other := unsupported_gpu()):
        return [f"This machine has {other}, which is not supported, so these figures are the CPU's."]
    ranks_by_gpu = defaultdict(list)
    for rank, device in enumerate(devices):
        ranks_by_gpu[device.get("uuid")].append(rank)
    return [
        f"Ranks {', '.join(map(str, ranks))} share one GPU ({uuid}), so each gets only a part of it. "
        "Start one rank per GPU, and check CUDA_VISIBLE_DEVICES and the launcher's GPU binding."
        for uuid, ranks in ranks_by_gpu.items()
        if uuid and len(ranks) > 1
    ]


def skipped_step_warnings(skipped: int, steps: int) -> list[str]:
    if skipped <= MANY_SKIPPED_STEPS * steps:
        return []
    return [
        f"Loss scaling skipped {skipped:,} of {count(steps, 'step')}. Those learn nothing and may take less time. "
        "Run longer, so that the scale settles, set a lower --loss_scale, or use --precision amp-bf16."
    ]


def skipped_image_warnings(faults: set[str]) -> list[str]:
    """Each fault is an error's message, whose last sentence, the remedy, no longer applies."""
    if not faults:
        return []
    example = min(faults).rpartition(". ")[0]
    return [f"--skip_corrupt left out {count(len(faults), 'image')}; doctor --deep lists them. {example}."]
