"""A machine whose speeds are a given function and whose time passes at once. It also stands in for a GPU."""

import copy
import math
import random
from dataclasses import dataclass, field
from types import SimpleNamespace

from ignite_bench.experiments import turns
from ignite_bench.experiments.tuning import budget, largest_batch, running, trial_runner
from ignite_bench.results.builder import ResultBuilder

GIB = 2**30
START_UP_SECONDS = 4


@dataclass
class Machine:
    like: object  # a real result, for what the simulation leaves out
    rate: object  # of a config
    device: str = "cpu"
    defaults: dict = field(default_factory=dict)
    bytes_per_sample: int = 2**20
    kept_by_checkpointing: float = 1.0
    noise: float = 0.0
    loader_share: float = 0.0
    accuracy: object = lambda config: 0.9 + config["seed"] / 1000
    compile_seconds: float = 30
    seed: int = 0
    traced_batch: int | None = None  # what `fit` would say
    interrupt_after: float = math.inf

    def install(self, monkeypatch):
        self.now, self.ran, self.random = 0.0, [], random.Random(self.seed)
        for module in (budget, trial_runner, running):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        for module in (trial_runner, turns):
            monkeypatch.setattr(module, "available_memory", lambda: 16 * GIB)
        monkeypatch.setattr(trial_runner, "run_trial", lambda trial, deadline, **_: self.run([trial], deadline)[0])
        monkeypatch.setattr(turns, "take_turns", self.run)
        monkeypatch.setattr(largest_batch, "traced_largest_batch", lambda *_: self.traced_batch)
        return self

    def resolved(self, config):
        usual = {"batch_size": 32, "device": self.device, "threads": 2, "epoch_length": None} | self.defaults
        return self.like.config | usual | config.given_options()

    def run(self, trials, deadline):
        if len(self.ran) >= self.interrupt_after:
            raise KeyboardInterrupt
        identity, configs = str(self.random.random()), [self.resolved(trial.config) for trial in trials]
        peaks = list(map(self._peak, configs))
        assert sum(peaks) < 16 * GIB or self.device != "cpu", "the machine has run out of memory"
        results = [
            self._result(config, peak, sum(peaks) < 16 * GIB) for config, peak in zip(configs, peaks, strict=True)
        ]
        for result in results:
            result.turns = {"id": identity, "others": []} if len(trials) > 1 else None
            self.now += START_UP_SECONDS + result.warmup_seconds + sum(result.step_seconds)
        if self.now > deadline:
            self.now = deadline
            return [ResultBuilder().build("failed", "The time was up.") for _ in trials]
        return results

    def _peak(self, config):
        kept = self.kept_by_checkpointing if config["activation_checkpointing"] else 1
        return GIB + self.bytes_per_sample * config["batch_size"] * kept

    def _result(self, config, peak, fits):
        is_new = config["compile"] and not any(earlier["compile"] for earlier in self.ran)
        self.ran.append(config)
        if not fits or not (rate := self.rate(config)):
            return ResultBuilder(config=config).build(
                *(("failed", "It is refused.") if fits else ("out_of_memory", "Full."))
            )
        rate *= self.random.lognormvariate(0, self.noise)
        result, step = copy.deepcopy(self.like), config["batch_size"] / rate
        result.config, result.run_id = config, str(self.random.random())
        result.step_seconds = [step] * math.ceil((config["max_time"] or 100) / step)
        result.warmup_seconds = 3 * step + self.compile_seconds * (1 if is_new else 0.2 * bool(config["compile"]))
        result.summary |= {"samples_per_second": rate, "peak_memory_bytes": peak}
        result.dataset["train_samples"] = 10**6
        result.epochs[0]["samples"] = config["batch_size"] * config["epoch_length"] if config["epoch_length"] else 10**6
        result.environment |= {
            "cores": 2,
            "devices": [{"name": "It", "memory_bytes": 16 * GIB, "half_types": ["bfloat16"]}],
        }
        result.metrics = {"test": {"accuracy": self.accuracy(config)}} if config["evaluate"] == "end" else {}
        parts = {"run_seconds": step, "loader_seconds": self.loader_share * step}
        result.diagnosis = {"verdict": "", "findings": [], **parts} if config["diagnose"] else None
        return result
