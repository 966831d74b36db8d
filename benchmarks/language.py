"""gpt2 on a CPU, in turns against a plain loop and Transformers' Trainer. Run nothing else meanwhile.

python benchmarks/language.py --output benchmarks/results/language.json
"""

import fire
import torch
from contestants import Baseline, Ours
from peers import raced
from stored import store

from ignite_bench.machine.devices import has_half_hardware


def peer(work: dict[str, object], steps: int, **options: object) -> Baseline:
    return Baseline(work | {"steps": steps} | options, "language_loop.py")


def ours(work: dict[str, object], steps: int, **options: object) -> Ours:
    return Ours(work | {"recipe": "language-model", "epoch_length": steps} | options)


def main(output: str | None = None, rounds: int = 3, steps: int = 2, batch_size: int = 4) -> None:
    precisions = ["fp32", "amp-bf16"] if has_half_hardware(torch.device("cpu"), "bfloat16") else ["fp32"]
    figures: dict[str, list[object]] = {precision: [] for precision in precisions}
    for number in range(rounds):
        for precision in precisions:
            work = {"model": "gpt2", "sequence_length": 512, "batch_size": batch_size, "precision": precision}
            work["warmup_steps"] = 1
            sides = {
                "plain loop": peer(work, steps),
                "Trainer": peer(work, steps, trainer=True),
                "default": ours(work, steps, device="cpu"),
                "--activation_checkpointing": ours(work, steps, device="cpu", activation_checkpointing=True),
            }
            figures[precision].append(raced(sides, seed=number))
            store(output, {"batch_size": batch_size, "rounds": figures}, on_cpu=True)


if __name__ == "__main__":
    fire.Fire(main)
