"""Does a sweep with default threads and budget reach a verdict beside a busy neighbour? Run nothing else meanwhile.

python benchmarks/busy_machine.py PATH/cifar-10-batches-py --output benchmarks/results/busy_machine.json
"""

from functools import partial

import fire
from stored import store
from turns import PLANTED, bursty_load, raced, resnet18

from ignite_bench.experiments.trials import in_turn


def main(cifar: str, output: str | None = None, sweeps: int = 10) -> None:
    """`sweeps` of each kind, which take up to 10 minutes each. The output is written after every one."""
    found: dict[str, list[object]] = {"planted": [], "itself": []}
    with bursty_load():
        for _, way in in_turn(found, sweeps):
            models = [partial(resnet18, slowdown=slowdown) for slowdown in (0, PLANTED if way == "planted" else 1e-9)]
            found[way].append(raced(str(cifar), model=models, max_epochs=10, max_time=6, within=2))
            store(output, found, on_cpu=True)


if __name__ == "__main__":
    fire.Fire(main)
