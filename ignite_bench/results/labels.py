"""The words that name a run, and those that must stand beside its figures."""

from ignite_bench.results.records import Environment
from ignite_bench.results.result import RunResult


def caveats(*, synthetic: bool, shortened: bool, emulated: bool) -> list[str]:
    """The words that must stand beside any figure from such a run."""
    applies = {"synthetic data": synthetic, "shortened epochs": shortened, "emulated precision": emulated}
    return [words for words, is_true in applies.items() if is_true]


def title_of(result: RunResult) -> str:
    config, ranks = result.config, result.world_size
    spread = f" on each of {ranks} ranks (global batch {config['global_batch_size']})" if ranks > 1 else ""
    return f"{config['model']}, {config['precision']}, batch {config['batch_size']}{spread}"


def hardware_words(environment: Environment) -> str:
    return " and ".join(dict.fromkeys(device["name"] for device in environment.get("devices") or []))


def caveats_of(result: RunResult) -> list[str]:
    synthetic, shortened = result.dataset.get("synthetic"), result.summary.get("shortened")
    return caveats(synthetic=bool(synthetic), shortened=bool(shortened), emulated=result.emulated)
