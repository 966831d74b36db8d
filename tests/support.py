"""Files and processes that several test modules need."""

import pickle
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import torch
from PIL import Image

from ignite_bench import RunConfig, Workload
from ignite_bench.machine.cgroups import usable_cores
from ignite_bench.machine.resources import RankShare
from ignite_bench.results.builder import ResultBuilder
from ignite_bench.runner.resolution import resolve
from ignite_bench.runner.run import run_rank
from ignite_bench.training.passes.table import build_learner
from ignite_bench.workloads.feed import Feed
from ignite_bench.workloads.nested import Counted
from ignite_bench.workloads.opening import fetch_workload
from ignite_bench.workloads.vision.classifiers import classification_loss
from ignite_bench.workloads.vision.datasets.opening import open_dataset

ROOT = Path(__file__).resolve().parents[1]
CPU = torch.device("cpu")
QUICK_FLAGS = ["--model=squeezenet1_1", "--batch_size=8", "--warmup_steps=1", "--device=cpu"]


def write_cifar(folder, name, train=10, test=5, protocol=2, labels=None):
    """Random images in the official Python layout. The returned images are (N, height, width, RGB)."""
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (train + test, 32, 32, 3), dtype=np.uint8)
    labels = random.integers(0, 10 if name == "cifar10" else 100, train + test) if labels is None else labels
    if name == "cifar10":
        key, files = "labels", {"test_batch": np.arange(train, train + test)}
        files |= {f"data_batch_{i + 1}": part for i, part in enumerate(np.array_split(np.arange(train), 5))}
    else:
        key, files = "fine_labels", {"train": np.arange(train), "test": np.arange(train, train + test)}
    folder.mkdir(parents=True, exist_ok=True)
    for file, rows in files.items():
        content = {"data": images[rows].transpose(0, 3, 1, 2).reshape(-1, 3072), key: labels[rows].tolist()}
        (folder / file).write_bytes(pickle.dumps(content, protocol))
    return SimpleNamespace(folder=folder, images=images, labels=labels, files=files)


def write_photos(folder, classes=("cat", "dog"), per_class=4):
    """JPEGs of several sizes in one folder per class."""
    random = np.random.default_rng(len(str(folder.name)))
    for name in classes:
        (folder / name).mkdir(parents=True)
        for number in range(per_class):
            blocks = Image.fromarray(random.integers(0, 256, (4, 4, 3), dtype=np.uint8))
            blocks.resize(tuple(random.integers(70, 160, 2).tolist())).save(folder / name / f"{number}.jpg")
    return folder


def command(*arguments, python=(sys.executable,), **options):
    line = [*python, "-m", "ignite_bench", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=900, check=False, **options)


def resolved(device=CPU, world_size=1, **options):
    """The settings and the workload, as a run would see them."""
    return resolve(RunConfig(quiet=True, **options), RankShare(device, usable_cores(), world_size))


def read(path, **options):
    config = RunConfig(dataset_path=path, **options)
    fetch_workload(config)
    return open_dataset(config, CPU)


def feed_for(device=CPU, rank=0, **options):
    settings, workload = resolved(device, **options)
    return Feed(workload, settings, device, rank)


def learner_for(model, settings, device=CPU, workload=None, feed=None):
    """By default, of a classifier."""
    workload = workload or Workload(model, None, partial(classification_loss, classes=settings.num_classes))
    return build_learner(model.to(device), workload, settings, device, feed)


def as_step(images, labels):
    return [Counted((images, labels), len(labels))]


def run_here(**options):
    """One rank's run, with no launcher around it."""
    return run_rank(RunConfig(**options), ResultBuilder())


def texts(notices):
    return [each["text"] for each in notices]


def epoch_of(feed, epoch=1):
    """Its batches."""
    feed.epoch = epoch
    return [counted.batch for step in feed for counted in step]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()
