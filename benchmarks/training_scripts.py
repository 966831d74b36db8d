"""Training scripts of each kind, which know nothing of ignite_bench: python benchmarks/training_scripts.py KIND

A forward pass ends on the beat of a metronome, so the true rate is known: a batch of 8 each period, on each rank.
Between epochs they evaluate and save.
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

BATCH, BATCHES, EPOCHS = 8, 48, 50
PERIOD = float(os.environ.get("PERIOD", "0.04"))
_beat = 0.0


def wait_for_the_beat() -> None:
    global _beat
    _beat = max(_beat + PERIOD, time.perf_counter())
    time.sleep(max(0, _beat - time.perf_counter()))


class Model(nn.Module):
    def __init__(self, is_paced: bool = True) -> None:
        super().__init__()
        self.layer, self.is_paced = nn.Linear(4, 1), is_paced

    def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        if self.is_paced:
            wait_for_the_beat()
        return {"loss": (self.layer(inputs) - labels).square().mean()}


def samples(batches: int) -> list[dict[str, torch.Tensor]]:
    count = BATCH * batches * int(os.environ.get("WORLD_SIZE", "1"))
    return [{"inputs": torch.full((4,), number / count), "labels": torch.ones(1)} for number in range(count)]


def by_hand(*models: nn.Module) -> tuple:
    """The models and a loader, for the ranks of torchrun if there are any."""
    if "RANK" not in os.environ:
        return *models, DataLoader(samples(BATCHES), BATCH)
    dist.init_process_group("gloo")
    data = samples(BATCHES)
    return *map(DistributedDataParallel, models), DataLoader(data, BATCH, sampler=DistributedSampler(data))


def end_epoch(model: nn.Module) -> None:
    if os.environ.get("RANK", "0") == "0":
        model = getattr(model, "module", model).eval()
        with torch.no_grad():
            for batch in DataLoader(samples(3), BATCH):
                model(**batch)
        torch.save(model.train().state_dict(), "model.pt")


def plain(accumulate: int = 1) -> None:
    model, loader = by_hand(Model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(EPOCHS):
        for number, batch in enumerate(loader, 1):
            model(**batch)["loss"].backward()
            if number % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
        end_epoch(model)


def accumulation() -> None:
    plain(accumulate=4)


def two_optimizers() -> None:
    *models, loader = by_hand(Model(is_paced=False), Model())
    optimizers = [torch.optim.Adam(model.parameters()) for model in models]
    for _ in range(EPOCHS):
        for batch in loader:
            for model, optimizer in zip(models, optimizers, strict=True):
                optimizer.zero_grad()
                model(**batch)["loss"].backward()
                optimizer.step()
        end_epoch(models[1])


def ignite() -> None:
    from ignite.engine import Events, create_supervised_trainer

    model, loader = by_hand(Model())
    trainer = create_supervised_trainer(
        model,
        torch.optim.SGD(model.parameters(), lr=0.01),
        lambda output, _: output["loss"],
        prepare_batch=lambda batch, **_: (batch, None),
        model_fn=lambda model, batch: model(**batch),
    )
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: end_epoch(model))
    trainer.run(loader, EPOCHS)


def lightning() -> None:
    from lightning import LightningModule, Trainer

    class Task(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = Model()

        def training_step(self, batch: dict) -> torch.Tensor:
            return self.model(**batch)["loss"]

        validation_step = training_step

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), lr=0.01)

    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    trainer = Trainer(accelerator="cpu", devices=ranks, max_epochs=EPOCHS, accumulate_grad_batches=2, logger=False)
    trainer.fit(Task(), DataLoader(samples(BATCHES), BATCH), DataLoader(samples(3), BATCH))


def transformers() -> None:
    from transformers import Trainer, TrainingArguments

    sizes = {"per_device_train_batch_size": BATCH, "gradient_accumulation_steps": 4, "num_train_epochs": EPOCHS}
    each_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 1}
    arguments = TrainingArguments("saved", use_cpu=True, report_to=[], **sizes, **each_epoch)
    Trainer(Model(), arguments, train_dataset=samples(BATCHES), eval_dataset=samples(3)).train()


def accelerate() -> None:
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), Model()
    optimizer, loader = torch.optim.SGD(model.parameters(), lr=0.01), DataLoader(samples(BATCHES), BATCH)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for _ in range(EPOCHS):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
        end_epoch(model)


KINDS = {
    kind.__name__: kind for kind in (plain, accumulation, two_optimizers, ignite, lightning, transformers, accelerate)
}

if __name__ == "__main__":
    KINDS[sys.argv[1]]()
