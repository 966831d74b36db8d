"""The loop to beat: plain Ignite, torchvision and DataLoader, as a user would write it. It uses none of ignite_bench.

python benchmarks/baseline.py [PATH/cifar-100-python] [--precision amp-fp16] [--fixed_batch] [--channels_last]
"""

import itertools
import json
import pickle
import re
from pathlib import Path

import fire
import numpy as np
import torch
import torchvision
from ignite.engine import Engine, Events
from PIL import Image
from stopwatch import Stopwatch
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

HALF_TYPES = {"amp-fp16": torch.float16, "amp-bf16": torch.bfloat16}
TRAIN_TRANSFORM = transforms.Compose(
    [
        transforms.Pad(4),
        transforms.RandomCrop(32),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        transforms.RandomErasing(),
    ]
)
PHOTO_TRANSFORM = transforms.Compose(
    [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), *TRAIN_TRANSFORM.transforms[3:5]]
)


class Cifar100(Dataset[tuple[torch.Tensor, int]]):
    """Works like torchvision's class, which refuses subsets for their checksums. Without a folder, noise."""

    def __init__(self, folder: str | None) -> None:
        if folder is None:
            self.images = np.random.default_rng(0).integers(0, 256, (50_000, 32, 32, 3), dtype=np.uint8)
            self.labels = [number % 100 for number in range(50_000)]
            return
        with Path(folder, "train").open("rb") as file:
            content = NumpyOnly(file, encoding="latin1").load()
        self.images = content["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        self.labels = content["fine_labels"]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return TRAIN_TRANSFORM(Image.fromarray(self.images[index])), self.labels[index]


class NumpyOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if module.split(".")[0] not in ("numpy", "_codecs") or name not in (
            "_reconstruct",
            "ndarray",
            "dtype",
            "encode",
        ):
            raise pickle.UnpicklingError(f"{module}.{name} does not belong in a CIFAR file")
        return super().find_class(module, name)


def make_loader(folder: str | None, batch_size: int, num_workers: int) -> DataLoader[tuple[torch.Tensor, int]]:
    return _loader(Cifar100(folder), batch_size, num_workers)


def make_photo_loader(folder: str, batch_size: int, num_workers: int) -> DataLoader[tuple[torch.Tensor, int]]:
    return _loader(torchvision.datasets.ImageFolder(folder, PHOTO_TRANSFORM), batch_size, num_workers)


def _loader(dataset: Dataset, batch_size: int, num_workers: int) -> DataLoader[tuple[torch.Tensor, int]]:
    return DataLoader(
        dataset,
        batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=num_workers,
        persistent_workers=num_workers > 0,
        pin_memory=torch.cuda.is_available(),
    )


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main(
    folder: str | None = None,
    model: str = "wide_resnet50_2",
    batch_size: int = 256,
    steps: int = 3,
    warmup_steps: int = 2,
    num_workers: int = 0,
    precision: str = "fp32",
    fixed_batch: bool = False,
    channels_last: bool = False,
    seed: int = 0,
    progress_file: str | None = None,
) -> None:
    """`fixed_batch` is the synthetic-resnet50 recipe: one batch of 224 px on the device, and SGD with momentum."""
    torch.manual_seed(seed)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    half_type = HALF_TYPES.get(precision)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    network = torchvision.models.get_model(model, num_classes=1000 if fixed_batch else 100).to(
        device, memory_format=layout
    )
    sgd = {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-5} if fixed_batch else {"lr": 0.01}
    optimizer = torch.optim.SGD(network.parameters(), **sgd)
    scaler = torch.amp.GradScaler(device.type, enabled=half_type is torch.float16)
    if fixed_batch:
        noise = torch.randn(batch_size, 3, 224, 224, device=device).to(memory_format=layout)
        loader = itertools.repeat((noise, torch.randint(1000, (batch_size,), device=device)))
    else:
        loader = make_loader(folder and str(folder), batch_size, num_workers)

    def train_step(engine: Engine, batch: list[torch.Tensor]) -> float:
        images, labels = (tensor.to(device, non_blocking=True) for tensor in batch)
        optimizer.zero_grad()
        with torch.autocast(device.type, half_type, enabled=half_type is not None):
            loss = torch.nn.functional.cross_entropy(network(images.to(memory_format=layout)), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    stopwatch, trainer = Stopwatch(progress_file, steps), Engine(train_step)
    Engine(train_step).run(loader, epoch_length=warmup_steps)
    if scaler.is_enabled():
        scaler.update(2.0**16)  # as ignite_bench undoes its warm-up, both may skip steps on the clock
    reset_peak_memory(device)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, stopwatch.lap)
    stopwatch.start()
    trainer.run(loader, epoch_length=steps)
    rate = steps * batch_size / stopwatch.seconds
    print(json.dumps({"samples_per_second": rate, "peak_memory_bytes": peak_memory(device)}))


if __name__ == "__main__":
    fire.Fire(main)
