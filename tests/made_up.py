"""Results with chosen figures, made from a stored real one."""

import copy
import itertools

from support import ROOT

from ignite_bench import load

STORED = load(ROOT / "tests/fixtures/result-format-1.json")
_numbers = itertools.count()


def result(speed, accuracy=0.5, status="completed", environment=None, fields=None, **config):
    made = copy.deepcopy(STORED)
    made.path, made.status, made.run_id = None, status, str(next(_numbers))
    made.config |= config
    made.environment |= environment or {}
    made.summary |= {"samples_per_second": speed, "mean_epoch_seconds": 1024 / speed, "shortened": False}
    made.dataset["synthetic"] = False
    made.step_seconds = [256 / speed] * 8 if speed < 1000 else [1.0] * 8
    made.metrics["test"]["accuracy"] = accuracy
    vars(made).update(fields or {})
    return made


def repeats(*speeds, **options):
    return [result(speed, seed=seed, **options) for seed, speed in enumerate(speeds)]


def folder_of(name, results):
    for number, each in enumerate(results):
        each.save(f"{name}/{number}.json")
    return name
