"""Do --profile and `compare` name and size a planted delay, and name nothing between two runs of the same work?

python benchmarks/profiling.py --output benchmarks/results/profiling.json
"""

import time
from itertools import combinations
from statistics import fmean

import fire
import torch
import torchvision
from stored import store
from torch import nn

import ignite_bench

DELAY, PLACE = 0.05, "layer3.0.downsample.1"
ROW = PLACE.replace(".0.", ".*.")


def make(delay: str = "none") -> ignite_bench.Workload:
    model = torchvision.models.resnet18(num_classes=10)
    if delay == "forward":
        model.get_submodule(PLACE).register_forward_pre_hook(lambda *_: time.sleep(DELAY))
    if delay == "backward":
        model.get_submodule(PLACE).register_full_backward_hook(lambda *_: time.sleep(DELAY))
    data = torch.utils.data.TensorDataset(torch.randn(640, 3, 32, 32), torch.randint(10, (640,)))
    return ignite_bench.Workload(
        model, data, lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1])
    )


def main(output: str | None = None, repeats: int = 5) -> None:
    delays = ("none", "forward", "backward")
    race = ignite_bench.sweep(workload=make, args={"delay": list(delays)}, profile=True, repeats=repeats, quiet=True)
    runs = {delay: row.side.runs for delay, row in zip(delays, race.rows, strict=True)}

    def in_profile(run: ignite_bench.RunResult) -> float:
        return next(row["seconds"] for row in run.profile["modules"] if row["name"] == ROW)

    def named(base: object, new: object) -> dict[str, float]:
        [explanation] = ignite_bench.compare(base, new).explanations
        return {cause.name: cause.seconds for cause in explanation.modules}

    usual = fmean(map(in_profile, runs["none"]))
    figures = {
        delay: {
            "is_first": [run.profile["modules"][0]["name"] == ROW for run in runs[delay]],
            "by_profile": [in_profile(run) - usual for run in runs[delay]],
            "by_single_runs": list(map(named, runs["none"], runs[delay])),
            "by_repeats": named(runs["none"], runs[delay]),
        }
        for delay in delays[1:]
    }
    pairs = [pair for own in runs.values() for pair in combinations(own, 2)]
    alike = [ignite_bench.compare(*pair).explanations[0] for pair in pairs]
    figures = {"delay": DELAY, "row": ROW, "planted": figures}
    figures["named_in_like_runs"] = [[cause.name for cause in (*each.modules, *each.operators)] for each in alike]
    figures["overhead"] = [run.profile["overhead"] for run in runs["none"]]
    print(race, figures, sep="\n")
    store(output, figures)


if __name__ == "__main__":
    fire.Fire(main)
