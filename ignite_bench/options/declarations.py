"""Every option, declared once. Flags, help, checks, sweeping, resuming and the manual's table derive from this.

A field's docstring is its help. `Open` marks an option that the user may leave to the recipe, the device or the data.
It stands for None in what was asked for (RunConfig), and for nothing in what was resolved (Settings).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, TypeVar

from ignite_bench.options.arguments import Arguments
from ignite_bench.options.kinds import (
    Choice,
    ColumnName,
    DeviceName,
    Integer,
    LossScale,
    Model,
    Number,
    Share,
    Switch,
    Tags,
    Text,
    WorkloadFactory,
)
from ignite_bench.options.option import Trait as T
from ignite_bench.options.option import option
from ignite_bench.options.precisions import PRECISIONS
from ignite_bench.options.recipes import RECIPES

Open = TypeVar("Open", covariant=True)

DEFAULT_TIMEOUT = 600
DEFAULT_REPEATS, DEFAULT_BUDGET = 3, 600  # of a sweep or a race
WARMUP_STEPS = {"cuda": 10, "cpu": 2}
# Long enough that refilling the caches counts for little. A GPU must also refill its queue and raise its clock.
TURN_SECONDS = {"cpu": 0.2, "cuda": 1.0}
PROFILED_STEPS = 8
DATASET_KINDS = ("cifar10", "cifar100", "folders", "parquet", "webdataset", "arrays", "synthetic")
COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclass(frozen=True, kw_only=True)
class WorkloadOptions(Generic[Open]):
    dataset_path: str | None = option(Text("PATH"), T.LOCATION)
    """The dataset's folder or archive, or a folder to download it into. Default: synthetic data."""
    workload: Any = option(WorkloadFactory(), T.SUBJECT | T.COMMON)
    """A function that returns your own Workload: a model, data and a loss. Default: image classification."""
    args: str | None = option(Arguments(), T.WORK | T.COMMON)
    """Keyword arguments for --workload's function. A sweep takes lists, as in "width=64,128"."""
    recipe: str | Open = option(Choice(tuple(RECIPES)), T.WORK | T.NEEDS_RECIPE | T.FOR_DOCTOR)
    """A built-in workload with its defaults. Default: cifar100."""
    model: str | Callable[..., Any] | Open = option(Model(), T.SUBJECT | T.WORK | T.NEEDS_RECIPE | T.COMMON)
    """A torchvision classifier such as resnet50, timm:NAME, or package.module:factory. With --recipe language-model:
    llama-tiny, gpt2, llama-1b, llama-8b or hf:NAME_OR_CONFIG."""
    dataset: str | Open = option(Choice(DATASET_KINDS), T.FOR_DOCTOR | T.NEEDS_IMAGES)
    """Which dataset to read or download. Default: recognised from the files, else from the folder's name."""
    labels: str | None = option(Text("FILE"), T.LABELLING)
    """The table or list that gives classes or splits, or a pattern for several; `folders` or `subfolders` to go by
    those alone. Default: recognised from the files."""
    image_column: str | None = option(ColumnName(), T.LABELLING)
    """The column that names or holds the images, by its title or its number from 1. Default: recognised."""
    label_column: str | None = option(ColumnName(), T.LABELLING)
    """The column that holds the classes. Default: recognised."""
    skip_corrupt: bool = option(Switch(), T.NEEDS_IMAGES, default=False)
    """Skip and count image files that cannot be read."""
    image_size: int | Open = option(Integer(1, 4096), T.WORK | T.FOLLOWS_DATA | T.NEEDS_IMAGES)
    """Side of the model's input in pixels. Under the default recipe it follows the data."""
    num_classes: int | Open = option(Integer(2, 1_000_000), T.WORK | T.NEEDS_IMAGES)
    """Outputs of the model. Default: from --recipe if given, else from the data."""
    sequence_length: int | Open = option(Integer(1, 2**20), T.WORK | T.NEEDS_TOKENS)
    """Tokens in each of a language model's samples. Default: the model's usual length."""
    tokenizer: str | None = option(Text("NAME"), T.NEEDS_TOKENS | T.FOR_DOCTOR)
    """A tokenizer of Transformers, by name or folder, for text files. Default: each byte is a token."""
    batch_size: int | Open = option(Integer(1), T.WORK | T.COMMON)
    """Samples per forward pass and device; 32 for --workload."""
    global_batch_size: int | Open = option(Integer(1))
    """Samples per step on all ranks, instead of --batch_size."""
    accumulate: int = option(Integer(1, 65536), T.WORK | T.NEEDS_TRAINING, default=1)
    """Batches whose gradients make one step. Default: 1."""
    inference: bool = option(Switch(), T.WORK, default=False)
    """Time the forward pass alone, in evaluation mode, and report its latency too."""
    seed: int | Open = option(Integer(0, 2**63 - 1), T.FREE_BY_REPEAT)
    """Decides the first weights, data order and augmentation."""


@dataclass(frozen=True, kw_only=True)
class LengthOptions(Generic[Open]):
    max_epochs: int | Open = option(Integer(1), T.LENGTH | T.COMMON)
    """Epochs to train; 2 for synthetic data on a CPU, 1 for --workload."""
    epoch_length: int | None = option(Integer(1), T.LENGTH)
    """Shorten each epoch to this many steps. Default: the whole training set; 4 for synthetic data on a CPU."""
    max_time: float | None = option(Number(zero_allowed=False), T.LENGTH | T.COMMON)
    """Stop after this many seconds of measured training. Default: no limit."""
    warmup_steps: int | Open = option(Integer(0), T.FREE_ON_RESUME)
    """Steps run, then undone, before the clock starts. Default: 10 on CUDA, 2 on a CPU."""
    evaluate: str | Open = option(Choice(("end", "epoch", "none")), T.FOLLOWS_DATA)
    """When to measure accuracy; always outside the clock."""
    target_accuracy: float | None = option(Share(), T.NEEDS_TRAINING)
    """Evaluate each epoch, stop at this test accuracy, and report the time that it took."""


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions(Generic[Open]):
    optimizer: str | Open = option(Choice(("sgd", "adamw", "apex_sgd")), T.BUILDS_OPTIMIZER)
    """apex_sgd is NVIDIA Apex's FusedSGD."""
    lr: float | Open = option(Number(), T.BUILDS_OPTIMIZER)
    """The learning rate; 0.001 for adamw."""
    momentum: float | None = option(Number(below=1), T.BUILDS_OPTIMIZER)
    """SGD's momentum."""
    weight_decay: float | Open = option(Number(), T.BUILDS_OPTIMIZER)
    """The weight decay; 0.01 for adamw."""
    clip_grad_norm: float | None = option(Number(zero_allowed=False), T.NEEDS_TRAINING)
    """Scale each update's gradients down to at most this norm. Default: no clipping."""
    lr_schedule: str | Open = option(Choice(("constant", "linear", "cosine", "triangle", "workload")))
    """How the rate falls over the run, step by step; triangle first rises, and workload is a Workload's `schedule`."""
    lr_warmup_epochs: float | Open = option(Number())
    """Epochs over which the rate first rises to --lr."""


@dataclass(frozen=True, kw_only=True)
class PrecisionOptions(Generic[Open]):
    precision: str | Open = option(Choice((*PRECISIONS, "amp")), T.COMMON)
    """fp32 has TF32 off; amp is amp-fp16 on CUDA and amp-bf16 on a CPU; bf16 is the weights themselves."""
    loss_scale: str | float | None = option(LossScale(), T.FOLLOWS_PRECISION)
    """For fp16. A step that overflows is skipped and counted. Default: dynamic."""
    keep_batchnorm_fp32: bool | None = option(Switch(), T.FOLLOWS_PRECISION)
    """Leave batch norm in fp32. Default: on for O2, off for O3 and bf16."""
    emulate: bool | Open = option(Switch(), T.FOLLOWS_PRECISION)
    """Round to the half type but multiply in fp32: true accuracy, meaningless speed. Default: on where the device has
    no hardware for that type."""


@dataclass(frozen=True, kw_only=True)
class SpeedOptions(Generic[Open]):
    stock: bool = option(Switch(), default=False)
    """Plain PyTorch: turn off every speed-up not named, except cuDNN autotuning."""
    resident_data: bool | Open = option(Switch(), T.SPEED_UP | T.NEEDS_IMAGES)
    """Keep the images on the device and augment them by the batch. Default: on."""
    prefetch: bool | Open = option(Switch(), T.SPEED_UP | T.NEEDS_IMAGES | T.NEEDS_PHOTOS)
    """Keep photographs uint8 until they are on the device, and overlap the copy. Default: on."""
    fast_crops: bool | Open = option(Switch(), T.SPEED_UP | T.NEEDS_IMAGES | T.NEEDS_PHOTOS | T.FORMERLY_OFF)
    """Decode a JPEG only down to its crop, and resize it with torch, within 1/255. Default: on."""
    channels_last: bool | Open = option(Switch(), T.SPEED_UP)
    """Store images and weights with channels innermost. Default: on."""
    fused_optimizer: bool | Open = option(Switch(), T.SPEED_UP | T.BUILDS_OPTIMIZER)
    """Update all weights in one kernel. Default: on."""
    lower_convs: bool | Open = option(Switch(), T.SPEED_UP | T.FOLLOWS_PRECISION)
    """Compute most 1x1 and 3x3 convolutions as matrix products. Default: on for training on a CPU."""
    chunked_loss: bool | Open = option(Switch(), T.SPEED_UP | T.NEEDS_TOKENS)
    """Compute a built-in language model's logits and loss for a few tokens at a time. Default: on on a CPU."""
    activation_checkpointing: bool = option(Switch(), T.SAVES_MEMORY | T.NEEDS_TRAINING, default=False)
    """Save memory: compute the model's repeated blocks again in the backward pass."""
    retain_heap: bool | Open = option(Switch(), T.SPEED_UP | T.FOLLOWS_MACHINE | T.FREE_BY_RANK)
    """Keep freed memory for the next step, to save page faults. Default: on for a CPU with glibc."""
    cudnn_benchmark: bool | Open = option(Switch(), T.SPEED_UP | T.NEEDS_GPU)
    """Let cuDNN time its algorithms in warm-up. Default: on on CUDA."""
    compile: bool | str = option(Switch(COMPILE_MODES), T.SPEED_UP, default=False)
    """Use torch.compile; reduce-overhead brings CUDA graphs. Default: off."""
    cuda_graph: bool | str = option(Switch(("auto",), has_plain_on=True), T.SPEED_UP | T.NEEDS_GPU, default=False)
    """Launch the whole step as one CUDA graph, after checking it; with auto, only where that works. Default: off."""
    num_workers: int | Open = option(Integer(0, 1024), T.FOLLOWS_MACHINE | T.FOLLOWS_RANKS | T.FREE_BY_RANK)
    """Loader processes per rank, for data that is not resident. Default: sized to the machine."""
    threads: int | Open = option(Integer(1, 1024), T.FOLLOWS_MACHINE | T.FOLLOWS_RANKS | T.FREE_BY_RANK | T.FOR_DOCTOR)
    """CPU threads per rank. Default: the cores, divided among the ranks."""


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(Generic[Open]):
    device: str | Open = option(DeviceName(), T.FOLLOWS_RANKS | T.FREE_BY_RANK | T.FOR_DOCTOR)
    """Where to train. Default: cuda if there is a GPU, else cpu."""
    backend: str | None = option(Choice(("nccl", "gloo")), T.SETS_RANKS | T.FOR_DOCTOR | T.COMMON)
    """Train on several ranks: nccl for GPUs, gloo for CPUs. Default: one device."""
    nproc_per_node: int | None = option(Integer(1, 1024), T.SETS_RANKS | T.FOR_DOCTOR)
    """Ranks on each machine. Default: every visible GPU, or 2 on a single CPU machine."""
    nnodes: int | None = option(Integer(1), T.SETS_RANKS | T.FOR_DOCTOR)
    """Machines; run the command on each. Default: 1."""
    node_rank: int | None = option(Integer(0), T.LOCATION)
    """This machine's number, from 0."""
    master_addr: str | None = option(Text("HOST"), T.LOCATION | T.NEEDS_BACKEND)
    """The address of machine 0."""
    master_port: int | None = option(Integer(1, 65535), T.LOCATION | T.NEEDS_BACKEND)
    """The port on machine 0. Default: 29500, or any free one on a single machine."""
    shard: bool | str = option(
        Switch(("all", "node")), T.SAVES_MEMORY | T.NEEDS_BACKEND | T.NEEDS_TRAINING, default=False
    )
    """Save memory: divide weights, gradients and optimizer state over all ranks, or over each node's, with FSDP2."""
    sync: str | None = option(Choice(("allreduce", "fp16", "powersgd", "partial")), T.NEEDS_BACKEND | T.NEEDS_TRAINING)
    """What ranks exchange: gradients whole, in fp16 or as low-rank factors, or one part of the weights a step. Default:
    allreduce."""
    bucket_mb: int | None = option(Integer(1, 65536), T.NEEDS_BACKEND | T.NEEDS_TRAINING)
    """MiB of gradients per message. Default: DDP's 25."""
    find_unused_parameters: bool = option(Switch(), T.NEEDS_BACKEND | T.NEEDS_TRAINING, default=False)
    """Let DDP look for parameters without a gradient in every step. Default: only if a trial step shows some."""
    sync_bn: bool = option(Switch(), T.NEEDS_BACKEND | T.NEEDS_GPU | T.NEEDS_TRAINING, default=False)
    """Batch norm over the global batch; CUDA only."""
    timeout: float | None = option(Number(zero_allowed=False, below=1e6), T.LOCATION)
    """Seconds without a step after which a run counts as hung, and that a rank waits for the others. Default: 600."""


@dataclass(frozen=True, kw_only=True)
class OutputOptions(Generic[Open]):
    output: str | None = option(Text("PATH"), T.DESTINATION | T.FOR_DOCTOR | T.COMMON)
    """The result file. Default: a new file under runs/ (from Python, no file)."""
    overwrite: bool = option(Switch(), T.DESTINATION | T.FOR_DOCTOR, default=False)
    """Replace existing results, traces and checkpoints."""
    tags: str | None = option(Tags(), T.DESTINATION | T.FOR_DOCTOR)
    """Stored in the result. Runs with other tags are other sides of a comparison, and are named by them."""
    price: float | None = option(Number(zero_allowed=False, below=1e9), T.DESTINATION)
    """What all of the run's machines cost for an hour, in any currency. Gives the cost per million samples."""
    phases: bool | Open = option(Switch())
    """Time the phases of a step, at a small cost in throughput."""
    diagnose: bool = option(Switch(), T.OUTPUT | T.ON_FOR_ALL_RANKS | T.COMMON, default=False)
    """After the run, find what limits its speed."""
    profile: bool = option(Switch(), T.OUTPUT | T.ON_FOR_ALL_RANKS | T.COMMON, default=False)
    """After the run, take extra steps that show time by module and by operator, and memory at its peak."""
    trace: str | None = option(Text("PATH"), T.DESTINATION | T.ON_FOR_ALL_RANKS)
    """After the run, write a torch.profiler trace of extra steps."""
    tensorboard: str | None = option(Text("PATH"), T.DESTINATION | T.FOLDER_PER_RUN)
    """Log speed, loss and accuracy into this folder."""
    checkpoint_dir: str | None = option(Text("PATH"), T.DESTINATION | T.FOLDER_PER_RUN | T.ON_FOR_ALL_RANKS)
    """Save the run into this folder after each epoch."""
    resume: bool = option(Switch(), T.DESTINATION | T.ON_FOR_ALL_RANKS, default=False)
    """Continue from --checkpoint_dir, or start afresh if it is empty."""
    log_every: int | None = option(Integer(0), T.OUTPUT)
    """Print step time, speed and loss for every N steps. Default: 0, which prints none."""
    quiet: bool = option(Switch(), T.DESTINATION, default=False)
    """Show no progress; from Python, no summary either."""
    debug: bool = option(Switch(), T.DESTINATION | T.FOR_DOCTOR, default=False)
    """Show the traceback of an error."""


GROUPS = {
    "workload": WorkloadOptions,
    "length": LengthOptions,
    "optimizer": OptimizerOptions,
    "precision": PrecisionOptions,
    "speed": SpeedOptions,
    "devices": DeviceOptions,
    "output": OutputOptions,
}

PrecisionSettings = PrecisionOptions[NoReturn]
