"""Filling in the options that the user left open, and refusing those that this device or data cannot honour."""

import os
from dataclasses import replace

import torch

from ignite_bench import cuda_graphs
from ignite_bench.data.dataset import Dataset, NoiseSplit, PixelSplit
from ignite_bench.data.loaders import gets_photo_crops
from ignite_bench.devices import TF32_GPUS, device_name, has_half_hardware, has_tf32
from ignite_bench.environment import usable_cores
from ignite_bench.heap import can_retain_heap
from ignite_bench.records.capturing import obstacle_to_capture
from ignite_bench.records.config import WARMUP_STEPS, RunConfig
from ignite_bench.records.errors import ConfigError, DeviceError
from ignite_bench.records.precisions import AMP_BY_DEVICE_TYPE, PRECISIONS
from ignite_bench.records.recipes import DEFAULT_RECIPE, PHOTO_SIDE
from ignite_bench.sync.powersgd import UNCOMPRESSED_STEPS

# Enough to see that everything works, in about a minute.
SYNTHETIC_CPU_LENGTH = {"max_epochs": 2, "epoch_length": 4}
DEPEND_ON_THE_DATA = ("image_size", "evaluate")
ADAMW_DEFAULTS = {"lr": 0.001, "weight_decay": 0.01, "momentum": None}  # the recipes' values are SGD's
FOR_PHOTOGRAPHS = ("prefetch", "fast_crops")
MOST_WORKERS = 16


def resolve_batch(config: RunConfig, world_size: int) -> RunConfig:
    total = config.global_batch_size
    if total is None:
        config = config.with_defaults({"batch_size": config.chosen_recipe.defaults["batch_size"]})
        return replace(config, global_batch_size=config.batch_size * world_size)
    if total % world_size:
        raise ConfigError(
            f"--global_batch_size {total} does not divide among {world_size} ranks. "
            f"Use a multiple of {world_size}, such as {total + -total % world_size}."
        )
    if config.batch_size not in (None, total // world_size):
        raise ConfigError(
            f"--batch_size {config.batch_size} on {world_size} ranks is not --global_batch_size {total}. Give only one."
        )
    return replace(config, batch_size=total // world_size)


def resolve_for_device(config: RunConfig, device: torch.device, world_size: int = 1) -> RunConfig:
    on_cuda, tuned, recipe = device.type == "cuda", not config.stock, config.chosen_recipe
    config = resolve_batch(config, world_size)
    if config.recipe:
        config = config.with_defaults({"num_classes": recipe.num_classes})
    if config.dataset_path is None and not on_cuda and not recipe.fixed_batch_steps:
        config = config.with_defaults(SYNTHETIC_CPU_LENGTH)
    if config.precision in (None, recipe.defaults["precision"]):
        config = config.with_defaults(recipe.precision_options)
    if config.cuda_graph:
        config = config.with_defaults({"phases": False})  # a recipe may have them on
    config = config.with_defaults(
        {
            **{name: value for name, value in recipe.defaults.items() if name not in DEPEND_ON_THE_DATA},
            **(ADAMW_DEFAULTS if config.optimizer == "adamw" else {}),
            "recipe": DEFAULT_RECIPE,
            "warmup_steps": WARMUP_STEPS[device.type],
            "channels_last": tuned,
            "fused_optimizer": tuned or config.optimizer == "apex_sgd",
            "lower_convs": tuned and not on_cuda and config.precision != "apex-o1",
            "retain_heap": tuned and not on_cuda and can_retain_heap(),
            "cudnn_benchmark": on_cuda,
            "threads": torch.get_num_threads(),
        }
    )
    if config.cudnn_benchmark and not on_cuda:
        raise ConfigError("--cudnn_benchmark has no effect on a CPU. Leave it out.")
    if config.retain_heap and not can_retain_heap():
        raise DeviceError("--retain_heap needs glibc's allocator with its usual settings. Leave it out.")
    if config.optimizer == "adamw" and config.momentum is not None:
        raise ConfigError("--momentum applies to SGD, not to adamw. Leave it out.")
    if config.uses_apex:
        _check_apex_options(config)
    if config.lr_warmup_epochs > config.max_epochs:
        raise ConfigError(f"--lr_warmup_epochs is more than the run's {config.max_epochs}. Lower it.")
    config = _resolve_precision(config if config.backend else replace(config, device=str(device)), device)
    config = _resolve_sync(config, device)
    if config.cuda_graph:
        _check_can_be_captured(config, device)
    return config


def _check_can_be_captured(config: RunConfig, device: torch.device) -> None:
    if not cuda_graphs.can_capture(device):
        raise DeviceError("--cuda_graph needs a GPU, and this run is on the CPU. Leave it out.")
    if obstacle := obstacle_to_capture(config.to_dict()):
        raise ConfigError(f"--cuda_graph cannot capture {obstacle}")


def _check_apex_options(config: RunConfig) -> None:
    if config.optimizer == "apex_sgd" and not config.fused_optimizer:
        raise ConfigError("apex_sgd is always fused. Leave out --fused_optimizer, or use --optimizer sgd.")
    conflicts = {
        "--emulate": config.emulate,
        "--compile": config.compile,
        "--lower_convs": config.lower_convs and config.precision == "apex-o1",
        f"--sync {config.sync}": config.sync in ("powersgd", "partial"),
    }
    for flag, is_set in conflicts.items():
        if is_set and config.uses_apex_amp:
            counterpart = PRECISIONS[config.precision].counterpart
            raise ConfigError(
                f"{flag} does not work with apex.amp. Leave it out, or use: run --precision {counterpart}"
            )


def _resolve_precision(config: RunConfig, device: torch.device) -> RunConfig:
    name = AMP_BY_DEVICE_TYPE[device.type] if config.precision == "amp" else config.precision
    spec = PRECISIONS[name]
    if spec.tf32 and not has_tf32(device):
        raise DeviceError(f"tf32 needs {TF32_GPUS}, not {device_name(device)}. Use fp32 or amp.")
    _check_no_override(name, device)
    if config.emulate and spec.half_type is None:
        raise ConfigError(f"--emulate applies to half precision, not to {name}. Leave it out, or use amp.")
    if config.loss_scale is not None and spec.loss_scale is None:
        raise ConfigError(f"--loss_scale applies to amp-fp16, amp-o2 and Apex, not to {name}. Leave it out.")
    if config.keep_batchnorm_fp32 is not None and not spec.casts_model:
        raise ConfigError(f"--keep_batchnorm_fp32 applies to a half-precision model, not to {name}. Leave it out.")
    return replace(config, precision=name).with_defaults(
        {
            "emulate": bool(spec.half_type and not spec.counterpart and not has_half_hardware(device, spec.half_type)),
            "loss_scale": spec.loss_scale,
            "keep_batchnorm_fp32": spec.master_weights if spec.casts_model else None,
        }
    )


def _check_no_override(precision: str, device: torch.device) -> None:
    """These variables overrule torch's switches, which would make the precision's name untrue."""
    if device.type == "cpu":
        harmless = {"ONEDNN_DEFAULT_FPMATH_MODE": "strict", "DNNL_DEFAULT_FPMATH_MODE": "strict"}
    elif PRECISIONS[precision].tf32:
        harmless = {"NVIDIA_TF32_OVERRIDE": "1"}
    else:
        harmless = {"NVIDIA_TF32_OVERRIDE": "0"}
    for variable, harmless_value in harmless.items():
        if (value := os.environ.get(variable)) and value.lower() != harmless_value:
            raise DeviceError(
                f"{variable}={value} overrules the precision, so this would not be {precision}. Unset it."
            )


def _resolve_sync(config: RunConfig, device: torch.device) -> RunConfig:
    if config.backend is None:
        for name in ("sync", "bucket_mb", "sync_bn", "timeout", "master_addr", "master_port"):
            if getattr(config, name):
                raise ConfigError(f"--{name} applies to several ranks. Add --backend nccl or gloo, or leave it out.")
        return config
    config = config.with_defaults({"sync": "allreduce"})
    if config.sync == "partial" and config.bucket_mb:
        raise ConfigError("--bucket_mb has no effect on --sync partial, which sends no gradients. Leave it out.")
    if config.sync == "powersgd" and config.warmup_steps < UNCOMPRESSED_STEPS:
        raise ConfigError(f"--sync powersgd cannot compress its first steps. Use --warmup_steps {UNCOMPRESSED_STEPS}.")
    if config.sync_bn and device.type != "cuda":
        raise DeviceError("--sync_bn needs GPUs: PyTorch has no such kernel for a CPU. Leave it out.")
    if config.sync_bn and config.keep_batchnorm_fp32 is False:
        raise ConfigError("--sync_bn needs batch norm in fp32. Add --keep_batchnorm_fp32.")
    return config


def resolve_for_data(config: RunConfig, data: Dataset, device: torch.device, cores: int | None = None) -> RunConfig:
    """`cores` is this rank's share of the machine."""
    config = config.with_defaults(
        {
            "dataset": data.name,
            "num_classes": data.num_classes,
            "image_size": _default_image_size(config, data),
            "evaluate": _default_evaluation(config, data),
        }
    )
    _check_fit(config, data)
    return _resolve_loading(config, data, device, cores or usable_cores())


def _default_evaluation(config: RunConfig, data: Dataset) -> object:
    if config.target_accuracy:
        return "epoch"
    return config.chosen_recipe.defaults["evaluate"] if len(data.test) else "none"


def _default_image_size(config: RunConfig, data: Dataset) -> object:
    if config.recipe != DEFAULT_RECIPE:
        return config.chosen_recipe.defaults["image_size"]
    return data.train.images.shape[1] if isinstance(data.train, PixelSplit) else PHOTO_SIDE


def _check_fit(config: RunConfig, data: Dataset) -> None:
    samples, world_size = len(data.train), config.global_batch_size // config.batch_size
    if config.global_batch_size > samples:
        ranks = f" on {world_size} ranks" if world_size > 1 else ""
        raise ConfigError(
            f"--batch_size {config.batch_size}{ranks} is larger than the training set of {samples:,} images. "
            f"Use at most {samples // world_size}."
        )
    if (config.epoch_length or 0) > (steps := data.full_epoch_steps(config.global_batch_size)):
        raise ConfigError(
            f"--epoch_length {config.epoch_length} is more than the training set gives at batch "
            f"{config.global_batch_size}. Use at most {steps}, and --max_epochs for a longer run."
        )
    if (highest := data.highest_label) >= config.num_classes:
        raise ConfigError(
            f"--num_classes {config.num_classes} is too few for this dataset, which has the label {highest}. "
            f"Use at least {highest + 1}."
        )
    if config.target_accuracy and not len(data.test):
        raise ConfigError("--target_accuracy needs test images, and there are none. Leave it out.")
    if config.evaluate != "none" and not len(data.test):
        raise ConfigError(f"--evaluate {config.evaluate} needs test images, and there are none. Use --evaluate none.")


def _resolve_loading(config: RunConfig, data: Dataset, device: torch.device, cores: int) -> RunConfig:
    photos, is_noise = gets_photo_crops(data, config), isinstance(data.train, NoiseSplit)
    if photos and config.resident_data:
        raise ConfigError("--resident_data cannot make the random crops that this run needs. Leave it out.")
    if is_noise and config.resident_data is False:
        raise ConfigError(f"--recipe {config.recipe} always keeps its batch on the device. Leave out --resident_data.")
    for name in FOR_PHOTOGRAPHS:
        if getattr(config, name) and not photos:
            raise ConfigError(f"--{name} applies to photographs only. Leave it out.")
    tuned = not config.stock
    config = config.with_defaults({"resident_data": is_noise or (tuned and not photos)})
    config = config.with_defaults(dict.fromkeys(FOR_PHOTOGRAPHS, tuned and photos))
    if config.resident_data and config.num_workers:
        raise ConfigError("--num_workers has no effect on resident data. Add --resident_data=false, or leave it out.")
    if config.resident_data:
        workers = 0
    elif device.type == "cuda":
        workers = min(MOST_WORKERS, max(1, cores - 1))
    else:  # workers take their cores from the model, which needs far more
        workers = max(1, cores // 8) if photos else 0
    return config.with_defaults({"num_workers": workers})
