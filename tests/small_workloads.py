"""Workloads that take no time, and the plain loop that runs of them must match."""

from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset, default_collate

from ignite_bench import Workload

FIRST_ID = 2049  # fp16 cannot hold the odd numbers from here on


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(FIRST_ID + 40, 4), nn.Linear(4, 3)

    def forward(self, ids, labels=None):
        return {"logits": self.head(self.embedding(ids)).transpose(1, 2)}


def sentences(count):
    """Of 1 to 5 tokens."""
    return [torch.arange(FIRST_ID + n, FIRST_ID + n + 1 + n % 5) for n in range(count)]


def padded(samples):
    ids = pad_sequence(samples, batch_first=True)
    return {"ids": ids, "labels": torch.where(ids > 0, ids % 3, -100)}


def tagging(**changes):
    parts = {
        "model": Tagger(),
        "data": sentences(24),
        "loss": lambda model, batch: nn.functional.cross_entropy(model(batch["ids"])["logits"], batch["labels"]),
        "unit": "tokens",
        "count": lambda batch: (batch["ids"] > 0).sum(),
        "collate": padded,
        "optimizer": partial(torch.optim.AdamW, lr=0.05),
    }
    return Workload(**parts | changes)


class Stream(IterableDataset):
    def __init__(self, count, divides=False):
        self.count, self.divides = count, divides

    def __iter__(self):
        worker, is_rank = torch.utils.data.get_worker_info(), torch.distributed.is_initialized()
        start, step = (
            (worker.id, worker.num_workers) if worker else (torch.distributed.get_rank(), 2) if is_rank else (0, 1)
        )
        return iter(sentences(self.count)[start::step] if self.divides else sentences(self.count))


def plain_loop(factory, batch_size, epochs=1, steps=None, ranks=1, half_type=None, seed=0):
    """Each step's loss. With `ranks`, gradients are averaged over that many batches, as DDP does."""
    torch.manual_seed(seed)
    workload, losses = factory(), []
    model, collate = workload.model.train(), workload.collate or default_collate
    optimizer = (workload.optimizer or partial(torch.optim.SGD, lr=0.01))(model.parameters())
    generators = [torch.manual_seed(hash((seed, rank)) % 2**63 if rank else seed).get_state() for rank in range(ranks)]
    for epoch in range(1, epochs + 1):
        order = np.random.default_rng([seed, epoch]).permutation(len(workload.data))
        whole = len(order) // (ranks * batch_size)
        for step in order[: whole * ranks * batch_size].reshape(whole, ranks, batch_size)[:steps]:
            optimizer.zero_grad()
            losses.append(0)
            for rank, rows in enumerate(step):
                torch.set_rng_state(generators[rank])
                with torch.autocast("cpu", half_type, enabled=bool(half_type)):
                    loss = workload.loss(model, collate([workload.data[row] for row in rows.tolist()])) / ranks
                loss.backward()
                generators[rank] = torch.get_rng_state()
                losses[-1] += loss.item()
            optimizer.step()
    return losses
