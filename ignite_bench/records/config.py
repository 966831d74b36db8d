"""Every option, declared once. The command line, its help, validation and the result file derive from this."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ignite_bench.records.errors import ConfigError, did_you_mean
from ignite_bench.records.kinds import (
    FROM_PYTHON,
    Choice,
    DeviceName,
    Integer,
    Kind,
    LossScale,
    Model,
    Number,
    Share,
    Switch,
    Text,
)
from ignite_bench.records.precisions import PRECISIONS
from ignite_bench.records.recipes import DEFAULT_RECIPE, RECIPES, Recipe

WARMUP_STEPS = {"cuda": 10, "cpu": 2}
COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclass(frozen=True)
class Option:
    group: str
    kind: Kind
    help: str


def option(group: str, kind: Kind, help: str, default: object = None) -> Any:
    return field(default=default, metadata={"option": Option(group, kind, help)})


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The checked options of one run. None leaves an option to the recipe, the device or the data."""

    dataset_path: str | None = option(
        "workload",
        Text("PATH"),
        "The dataset's folder or archive, or a folder to download it into. Default: synthetic data.",
    )
    recipe: str | None = option("workload", Choice(tuple(RECIPES)), "Named set of defaults. Default: cifar100.")
    model: str | Callable[..., Any] = option(
        "workload", Model(), "A torchvision classifier such as resnet50, timm:NAME, or package.module:factory."
    )
    dataset: str = option(
        "workload",
        Choice(("cifar10", "cifar100", "folders", "synthetic")),
        "Which dataset to read or download. Default: recognised from the files, else from the folder's name.",
    )
    skip_corrupt: bool = option("workload", Switch(), "Skip and count image files that cannot be read.", False)
    image_size: int = option(
        "workload",
        Integer(1, 4096),
        "Side of the model's input in pixels. Under the default recipe it follows the data.",
    )
    num_classes: int = option(
        "workload", Integer(2, 1_000_000), "Outputs of the model. Default: from --recipe if given, else from the data."
    )
    batch_size: int = option("workload", Integer(1), "Images per step and device.")
    global_batch_size: int = option("workload", Integer(1), "Images per step on all ranks, instead of --batch_size.")
    seed: int = option("workload", Integer(0, 2**63 - 1), "Decides the first weights, data order and augmentation.")

    max_epochs: int = option("length", Integer(1), "Epochs to train; 2 for synthetic data on a CPU.")
    epoch_length: int | None = option(
        "length",
        Integer(1),
        "Shorten each epoch to this many steps. Default: the whole training set; 4 for synthetic data on a CPU.",
    )
    max_time: float | None = option(
        "length", Number(zero_allowed=False), "Stop after this many seconds of measured training. Default: no limit."
    )
    warmup_steps: int = option(
        "length", Integer(0), "Steps run, then undone, before the clock starts. Default: 10 on CUDA, 2 on a CPU."
    )
    evaluate: str = option(
        "length", Choice(("end", "epoch", "none")), "When to measure accuracy; always outside the clock."
    )
    target_accuracy: float | None = option(
        "length", Share(), "Evaluate each epoch, stop at this test accuracy, and report the time that it took."
    )

    optimizer: str = option("optimizer", Choice(("sgd", "adamw", "apex_sgd")), "apex_sgd is NVIDIA Apex's FusedSGD.")
    lr: float = option("optimizer", Number(), "The learning rate; 0.001 for adamw.")
    momentum: float = option("optimizer", Number(below=1), "SGD's momentum.")
    weight_decay: float = option("optimizer", Number(), "The weight decay; 0.01 for adamw.")
    lr_schedule: str = option(
        "optimizer", Choice(("constant", "linear", "cosine")), "How the rate falls to 0 over the run, step by step."
    )
    lr_warmup_epochs: float = option("optimizer", Number(), "Epochs over which the rate first rises to --lr.")

    precision: str = option(
        "precision", Choice((*PRECISIONS, "amp")), "fp32 has TF32 off; amp is amp-fp16 on CUDA and amp-bf16 on a CPU."
    )
    loss_scale: str | float | None = option(
        "precision", LossScale(), "For fp16. A step that overflows is skipped and counted. Default: dynamic."
    )
    keep_batchnorm_fp32: bool | None = option(
        "precision", Switch(), "Leave batch norm in fp32. Default: on for O2, off for O3."
    )
    emulate: bool = option(
        "precision",
        Switch(),
        "Round to the half type but multiply in fp32: true accuracy, meaningless speed. "
        "Default: on where the device has no hardware for that type.",
    )

    stock: bool = option(
        "speed", Switch(), "Plain PyTorch: turn off every speed-up not named, except cuDNN autotuning.", False
    )
    resident_data: bool = option(
        "speed", Switch(), "Keep the images on the device and augment them by the batch. Default: on."
    )
    prefetch: bool = option(
        "speed", Switch(), "Keep photographs uint8 until they are on the device, and overlap the copy. Default: on."
    )
    fast_crops: bool = option(
        "speed", Switch(), "Decode a JPEG only down to its crop, and resize it with torch, within 1/255. Default: on."
    )
    channels_last: bool = option("speed", Switch(), "Store images and weights with channels innermost. Default: on.")
    fused_optimizer: bool = option("speed", Switch(), "Update all weights in one kernel. Default: on.")
    lower_convs: bool = option(
        "speed",
        Switch(),
        "Compute most 1x1 and 3x3 convolutions as matrix products. Default: on for a CPU, off on CUDA.",
    )
    retain_heap: bool = option(
        "speed", Switch(), "Keep freed memory for the next step, to save page faults. Default: on for a CPU with glibc."
    )
    cudnn_benchmark: bool = option("speed", Switch(), "Let cuDNN time its algorithms in warm-up. Default: on on CUDA.")
    compile: bool | str = option(
        "speed", Switch(COMPILE_MODES), "Use torch.compile; reduce-overhead brings CUDA graphs. Default: off.", False
    )
    cuda_graph: bool = option(
        "speed", Switch(), "Launch the whole step as one CUDA graph, after checking it. Default: off.", False
    )
    num_workers: int = option(
        "speed",
        Integer(0, 1024),
        "Loader processes per rank, for data that is not resident. Default: sized to the machine.",
    )
    threads: int = option(
        "speed", Integer(1, 1024), "CPU threads per rank. Default: the cores, divided among the ranks."
    )

    device: str = option("devices", DeviceName(), "Where to train. Default: cuda if there is a GPU, else cpu.")
    backend: str | None = option(
        "devices",
        Choice(("nccl", "gloo")),
        "Train on several ranks: nccl for GPUs, gloo for CPUs. Default: one device.",
    )
    nproc_per_node: int | None = option(
        "devices", Integer(1, 1024), "Ranks on each machine. Default: every visible GPU, or 2 on a single CPU machine."
    )
    nnodes: int | None = option("devices", Integer(1), "Machines; run the command on each. Default: 1.")
    node_rank: int | None = option("devices", Integer(0), "This machine's number, from 0.")
    master_addr: str | None = option("devices", Text("HOST"), "The address of machine 0.")
    master_port: int | None = option(
        "devices", Integer(1, 65535), "The port on machine 0. Default: 29500, or any free one on a single machine."
    )
    sync: str | None = option(
        "devices",
        Choice(("allreduce", "fp16", "powersgd", "partial")),
        "What ranks exchange: gradients whole, in fp16 or as low-rank factors, or one part of the weights a step. "
        "Default: allreduce.",
    )
    bucket_mb: int | None = option("devices", Integer(1, 65536), "MiB of gradients per message. Default: DDP's 25.")
    sync_bn: bool = option("devices", Switch(), "Batch norm over the global batch; CUDA only.", False)
    timeout: float | None = option(
        "devices", Number(zero_allowed=False, below=1e6), "Seconds that a rank waits for the others. Default: 600."
    )

    output: str | None = option(
        "output", Text("PATH"), "The result file. Default: a new file under runs/ (from Python, no file)."
    )
    overwrite: bool = option("output", Switch(), "Replace existing results, traces and checkpoints.", False)
    phases: bool = option("output", Switch(), "Time the phases of a step, at a small cost in throughput.")
    diagnose: bool = option("output", Switch(), "After the run, find what limits its speed.", False)
    trace: str | None = option("output", Text("PATH"), "After the run, write a torch.profiler trace of extra steps.")
    tensorboard: str | None = option("output", Text("PATH"), "Log speed, loss and accuracy into this folder.")
    checkpoint_dir: str | None = option("output", Text("PATH"), "Save the run into this folder after each epoch.")
    resume: bool = option("output", Switch(), "Continue from --checkpoint_dir, or start afresh if it is empty.", False)
    log_every: int | None = option(
        "output", Integer(0), "Print step time, images/s and loss for every N steps. Default: 0, which prints none."
    )
    quiet: bool = option("output", Switch(), "Show no progress; from Python, no summary either.", False)
    debug: bool = option("output", Switch(), "Show the traceback of an error.", False)

    def __post_init__(self) -> None:
        for declared in fields(self):
            value = getattr(self, declared.name)
            parsed = declared.default if value is None else parse_option(declared.name, OPTIONS[declared.name], value)
            object.__setattr__(self, declared.name, parsed)
        self._check_combinations()

    def _check_combinations(self) -> None:
        if self.dataset == "synthetic" and self.dataset_path is not None:
            raise ConfigError("--dataset synthetic reads no files. Leave out either the path or --dataset.")
        if self.dataset not in (None, "synthetic") and self.dataset_path is None:
            raise ConfigError(
                f"--dataset {self.dataset} needs a path. Give the folder that holds it, or one to download it into."
            )
        if self.dataset_path is not None and self.chosen_recipe.fixed_batch_steps:
            raise ConfigError(f"--recipe {self.recipe} reads no files. Leave out the path, or choose another recipe.")
        if (self.node_rank or 0) >= (self.nnodes or 1):
            raise ConfigError(f"--node_rank counts from 0, so {self.node_rank} needs a larger --nnodes.")
        if self.target_accuracy and self.evaluate == "none":
            raise ConfigError("--target_accuracy needs evaluation. Leave out --evaluate none.")
        if self.resume and self.checkpoint_dir is None:
            raise ConfigError("--resume needs the checkpoints' folder. Add --checkpoint_dir.")

    @property
    def chosen_recipe(self) -> Recipe:
        return RECIPES[self.recipe or DEFAULT_RECIPE]

    @property
    def model_name(self) -> str:
        if not callable(self.model):
            return self.model
        function = getattr(self.model, "func", self.model)  # of a functools.partial
        return FROM_PYTHON + getattr(function, "__name__", type(function).__name__)

    @property
    def uses_apex_amp(self) -> bool:
        return (self.precision or "").startswith("apex")

    @property
    def uses_apex(self) -> bool:
        return self.uses_apex_amp or self.optimizer == "apex_sgd"

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "RunConfig":
        """Like the constructor, but an unknown name gets a ConfigError with a suggestion."""
        for name in options:
            find_option(name)
        return cls(**options)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "RunConfig":
        """A copy in which `defaults` fill the options that are still open."""
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OPTIONS} | {"model": self.model_name}

    def given_options(self) -> dict[str, Any]:
        """Those that are not left at their defaults."""
        unset = RunConfig().to_dict()
        return {name: value for name, value in self.to_dict().items() if value != unset[name]}


OPTIONS: dict[str, Option] = {declared.name: declared.metadata["option"] for declared in fields(RunConfig)}


def only_reports(name: str) -> bool:
    """Whether an option leaves alone both what is learned and how long a step takes."""
    return name in OPTIONS and OPTIONS[name].group == "output" and name != "phases"


def parse_option(name: str, option: Option, value: object) -> object:
    try:
        return option.kind.parse(value)
    except ValueError as problem:
        raise ConfigError(f"--{name} {problem}") from None


def find_option(name: str, options: Mapping[str, Option] = OPTIONS) -> Option:
    if name not in options:
        # An abbreviation such as --batch or --epochs is part of the name, which difflib may not rank first.
        wider = [known for known in options if len(name) > 3 and name in known]
        hint = did_you_mean(name, wider, "--") or did_you_mean(name, options, "--")
        raise ConfigError(f"Unknown option --{name}.{hint} --help lists the options.")
    return options[name]
