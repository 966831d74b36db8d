"""What sets the sides apart, and the shortest names that say so."""

from collections.abc import Sequence

from ignite_bench.common.text import few
from ignite_bench.comparison.sides import Side
from ignite_bench.options.command_line import as_typed
from ignite_bench.results.records import Record

# Most of the other options follow from these.
TELLING = ("model", "precision", "stock", "recipe", "dataset", "ranks", "batch_size", "hardware", "torch", "driver")
ALWAYS_NAMED = ("model", "precision", "hardware")
TAG = "tag "  # before its key, which may be the name of an option
SELF_EXPLAINING = (*ALWAYS_NAMED, "workload", "recipe", "dataset", "source")


def differing(records: Sequence[Record]) -> list[str]:
    names = dict.fromkeys(name for record in records for name in record)
    return [name for name in names if len({record.get(name) for record in records}) > 1]


def labels(sides: Sequence[Side]) -> list[str]:
    swept = [side.swept for side in sides]
    tags = [{TAG + key: value for key, value in side.tags.items()} for side in sides]
    facts = [s.settings | s.machine | s.swept | own | {"source": s.source} for s, own in zip(sides, tags, strict=True)]
    for fact, side in zip(facts, sides, strict=True):
        fact["host"] = few(side.hosts, 2) or None  # last, so that it is named only where nothing else tells
    chosen = differing(tags) + (differing(swept) if all(side.typical.sweep for side in sides) else [])
    known = [fact for fact, side in zip(facts, sides, strict=True) if side.typical.environment]
    varied = differing(known)
    for name in dict.fromkeys([*(name for name in TELLING if name in varied), *varied]):
        is_named = name in chosen or (name == "model" and "workload" in chosen)
        if not is_named and (name in ALWAYS_NAMED or _kinds(known, [*chosen, name]) > _kinds(known, chosen)):
            chosen.append(name)
    chosen = chosen or list(tags[0]) or ["model", "precision"]
    named = [", ".join(_words(name, fact.get(name)) for name in chosen) for fact in facts]
    if len(set(named)) == len(named):
        return named
    return [f"{label} (row {number})" for number, label in enumerate(named, 1)]


def _kinds(facts: Sequence[Record], names: Sequence[str]) -> int:
    return len({tuple(fact.get(name) for name in names) for fact in facts})


def _words(name: str, value: object) -> str:
    return str(value or "unnamed") if name in SELF_EXPLAINING else f"{name.removeprefix(TAG)}={as_typed(value)}"
