"""Rewrites the tables of benchmarks.md and the README from results/. Each stands between two comments that name it.

python benchmarks/tables.py
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

from ignite_bench import compare
from ignite_bench.comparison.intervals import Estimate, geometric_mean, mean

HERE = Path(__file__).parent
PAGES = [HERE.parent / name for name in ("benchmarks.md", "README.md")]
MIB = 2**20
CPUS = {"Xeon, AVX-512": "", "EPYC, AVX2": "avx2/"}  # and where in results/ their figures for the targets are

Runs = list[dict[str, Any]]


def stored(name: str) -> dict[str, Any]:
    return json.loads((HERE / f"results/{name}.json").read_text())


def table(header: str, rows: Iterable[Sequence[object]]) -> str:
    names = header.split(" | ")
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in (names, ["---"] * len(names), *rows))


def paired_ratio(values: Sequence[float], references: Sequence[float]) -> str:
    """The geometric mean of each round's ratio, with Student's interval. Pairing by round cancels slow drift."""
    ratios = [value / reference for value, reference in zip(values, references, strict=True)]
    return geometric_mean(ratios).format(".2f")


def speeds(runs: Runs) -> list[float]:
    return [run["samples_per_second"] for run in runs]


def memory(runs: Runs) -> str:
    return f"{median(run['peak_memory_bytes'] for run in runs) / MIB:,.0f}"


def labelled(name: str, runs: Runs) -> str:
    return f"{name}, emulated" if runs[0].get("emulated") else name


def against(name: str, reference: str, *extras: tuple[str, Callable[[Runs], str]]) -> str:
    sides = stored(name)["runs"]
    rows = [
        [
            labelled(side, runs),
            f"{median(speeds(runs)):,.1f}",
            "1" if side == reference else paired_ratio(speeds(runs), speeds(sides[reference])),
            memory(runs),
            *(cell(runs) for _, cell in extras),
        ]
        for side, runs in sorted(sides.items(), key=lambda item: item[0] != reference)
    ]
    titles = "".join(f" | {title}" for title, _ in extras)
    return table(f"side | images/s | times {reference} | peak MiB{titles}", rows)


def machines() -> str:
    files: dict[tuple[str, ...], list[str]] = {}
    names = [folder + path.stem for folder in CPUS.values() for path in sorted(HERE.glob(f"results/{folder}*.json"))]
    for file in names:
        figures = stored(file)
        machine, versions = figures["machine"], figures["machine"]["versions"]
        hardware = f"{machine['devices'][0]['name']}, {machine['cores']} cores"
        software = ", ".join(f"{name} {versions[name]}" for name in ("torch", "torchvision", "ignite", "python"))
        driver = f", driver {machine['driver']}" if machine["driver"] else ""
        files.setdefault((hardware, software + driver, figures["date"]), []).append(file)
    return table(
        "hardware | software | date | tables",
        ([*key, ", ".join(v) if len(files) > 1 else "all"] for key, v in files.items()),
    )


def targets() -> str:
    workloads = (
        "wide_resnet50_2, 32 px, batch 256",
        "resnet50, 224 px, batch 32",
        "ImageNet JPEGs to 224 px batches",
        "our cost per step",
    )
    goals = ("3.5 times the baseline", "1.5 times the baseline", "1.5 times torchvision", "under 100 µs")
    columns = zip(workloads, goals, *map(_target_figures, CPUS.values()), strict=True)
    return table(f"workload | target | {' | '.join(CPUS)}", columns)


def _target_figures(folder: str) -> list[str]:
    photos = stored(f"{folder}photo_pipeline")["samples_per_second"]
    return [
        *(_default_over_baseline(stored(folder + name)["runs"]) for name in ("wide_resnet", "resnet50")),
        paired_ratio(photos["ours"], photos["torchvision"]),
        f"{_added_microseconds(stored(f'{folder}overhead')['step_seconds'], 'default')} µs",
    ]


def _default_over_baseline(sides: dict[str, Runs]) -> str:
    return paired_ratio(speeds(sides["default"]), speeds(sides["baseline"]))


def _added_microseconds(steps: dict[str, list[float]], side: str) -> str:
    return mean([1e6 * (own - bare) for own, bare in zip(steps[side], steps["bare loop"], strict=True)]).format(".0f")


def overhead() -> str:
    steps = stored("overhead")["step_seconds"]
    added = {side: "" if side == "bare loop" else _added_microseconds(steps, side) for side in steps}
    return table("side | µs a step | µs added", ([s, f"{1e6 * fmean(steps[s]):.0f}", added[s]] for s in steps))


def pipeline(name: str) -> str:
    sides = stored(name)["samples_per_second"]
    ratios = {side: "1" if side == "torchvision" else paired_ratio(sides[side], sides["torchvision"]) for side in sides}
    return table("pipeline | images/s | times torchvision", ([s, f"{median(sides[s]):,.0f}", ratios[s]] for s in sides))


def other_models() -> str:
    sides, rows = stored("other_models")["runs"], []
    for workload in dict.fromkeys(side.partition(": ")[0] for side in sides):
        stock, ours = sides[f"{workload}: --stock"], sides[f"{workload}: default"]
        rates = (f"{median(speeds(runs)):.1f}" for runs in (stock, ours))
        rows.append([workload, *rates, paired_ratio(speeds(ours), speeds(stock)), f"{memory(stock)}, {memory(ours)}"])
    return table("workload | --stock, images/s | default, images/s | times --stock | peak MiB", rows)


def phases() -> str:
    rows = []
    for cpu, folder in CPUS.items():
        for side, [run, *_] in stored(f"{folder}phases")["runs"].items():
            times, found = (f"{1000 * seconds:,.0f}" for seconds in run["phases"].values()), run["diagnosis"]
            rate = f"{found['share_of_matrix_rate']:.0%} of {found['matrix_flops_per_second'] / 1e9:.0f}"
            rows.append([f"{cpu}: {side}", *times, f"{found['flops_per_step'] / 1e9:.0f}", rate, found["verdict"]])
    return table("run | data, ms | forward | loss | backward | optimizer | GFLOP | share of GFLOP/s | verdict", rows)


def operators() -> str:
    steps = stored("operators")["step_seconds"]
    shares = {kind: mean([100 * step[kind] / sum(step.values()) for step in steps]) for kind in steps[0]}
    return table("operators | % of their time", ([kind, share.format(".0f")] for kind, share in shares.items()))


def learning() -> str:
    sides, rows = stored("learning")["runs"], []
    reference = [run["accuracy"] for run in sides["fp32 --stock"]]
    for side, runs in sides.items():
        own = [run["accuracy"] for run in runs]
        change = mean([100 * (one - other) for one, other in zip(own, reference, strict=True)]).format("+.1f")
        by_seed = ", ".join(f"{accuracy:.1%}" for accuracy in own)
        rows.append([labelled(side, runs), by_seed, f"{fmean(own):.1%}", "" if side == "fp32 --stock" else change])
    return table("side | test accuracy by seed | mean | change, points", rows)


def indexing() -> str:
    rows = []
    for files, runs in stored("indexing")["runs"].items():
        seconds, index, worker = (median(run[name] for run in runs) for name in runs[0])
        rows.append([f"{int(files):,}", f"{seconds:.2f}", f"{index:.0f}", f"{worker:.0f}"])
    return table("files | seconds | peak MiB added | a worker's MiB", rows)


def trust() -> str:
    figures, kills = stored("trust"), stored("kills")["kills"]
    differing = sum(Estimate(*each).excludes(1) or 0 for each in figures["with_itself"])
    rows = [
        [f"simulated, with noise of {one:.0%} and {other:.0%}: the interval covers the truth", f"{share:.1%}"]
        for one, other, share in figures["coverage"]
    ]
    slow = figures["slow_loader"]
    gains = "; ".join(f"{run['predicted']:.2f} and {run['measured']:.2f}" for run in slow)
    rows += [
        ["a setting against itself: differences found", f"{differing} of {len(figures['with_itself'])}"],
        ["the default against `--stock`", Estimate(*figures["stock"]).format(".2f")],
        ["a slow loader: called input-bound", f"{sum(r['verdict'] == 'input-bound' for r in slow)} of {len(slow)}"],
        ["its predicted gain, and that of a run with no loader", gains],
        ["`compare` on 1,000 files", ", ".join(f"{seconds:.1f} s" for seconds in stored("comparing")["seconds"])],
        ["kills that were survived; of them, during a save", f"{len(kills)}; {sum(k['in_a_save'] for k in kills)}"],
    ]
    return table("check | result", rows)


def turns() -> str:
    figures = stored("turns")
    itself, planted = figures["against_itself"], figures["planted"]

    def by_way(sweeps: dict[str, Runs], cell: Callable[[Runs], str]) -> list[str]:
        return [cell(sweeps[way]) for way in ("turns", "no turns")]

    def rms_error(sweeps: Runs) -> str:
        return f"{fmean((sweep['speed_up'] - 1) ** 2 for sweep in sweeps) ** 0.5:.1%}"

    def called(sweeps: Runs, outcomes: Sequence[str] = ("faster", "slower")) -> str:
        return f"{sum(sweep['outcome'] in outcomes for sweep in sweeps)} of {len(sweeps)}"

    def span(name: str, spec: str) -> str:
        values = [sweep[name] for sweep in planted]
        return f"{min(values):{spec}} to {max(values):{spec}}"

    rows = [
        ["a setting against itself: rms error of the ratio", *by_way(itself, rms_error)],
        ["differences found", *by_way(itself, called)],
        ["a planted slowdown of 5%: called slower", called(planted, ["slower"]), ""],
        ["its ratios; repeats", f"{span('speed_up', '.3f')}; {span('runs', 'd')}", ""],
        *(
            [
                f"no neighbour, {name}: images/s",
                f"{median(rates['turns']):,.0f}, which is {paired_ratio(rates['turns'], rates['no turns'])} times",
                f"{median(rates['no turns']):,.0f}",
            ]
            for name, rates in figures["quiet"].items()
        ),
    ]
    return table("check | with turns | without", rows)


def stopping() -> str:
    rows = ([f"{share:.1%}" for share in row] for row in stored("turns")["false_alarms"])
    return table("noise of one ratio | false alarms at a nominal 95% | at 98%, as used", rows)


def own_loop() -> str:
    rates = stored("own_loop")["rates"]
    rows = [
        [name, f"{median(own):.1f}", "1" if name == "plain" else paired_ratio(own, rates["plain"])]
        for name, own in rates.items()
    ]
    return table("model | images/s | times plain", rows)


def recording() -> str:
    figures = stored("recording")
    seconds, ratios = figures["step_seconds"], [ratio for some in figures["over_stopwatch"].values() for ratio in some]
    added = mean([1e6 * (own - bare) for own, bare in zip(seconds["record"], seconds["bare loop"], strict=True)])
    rows = [
        ["µs added to a step", added.format(".1f")],
        ["its rate over a stopwatch's", f"{min(ratios):.4f} to {max(ratios):.4f}"],
    ]
    return table("`record` | measured", rows)


def example() -> str:
    comparison = compare(HERE / "results/example")
    title, figures, *_ = str(comparison).split("\n\n")
    return f"```text\n{title}\n\n{figures}\n\n{comparison.verdict}\n```"


def gpu(folder: Path = HERE / "results") -> str:
    files = sorted(folder.glob("gpu*.json"))
    sides = {side: runs for file in files for side, runs in json.loads(file.read_text())["runs"].items()}
    if not sides:
        return "**No GPU has been measured.**"
    rows = []
    for side, runs in sides.items():
        if not (done := _completed(runs)):
            rows.append([side, 0, runs[0]["status"], "", "", "", "", ""])
            continue
        name, reference = _reference(side.partition(": ")[0], sides)
        pairs = [pair for pair in zip(runs, reference, strict=True) if len(_completed(pair)) == 2]
        ratio = f"{paired_ratio(*map(speeds, zip(*pairs, strict=True)))} times {name}" if pairs else ""
        use = [f"{median(run['mfu'] for run in done):.0%}" if "mfu" in done[0] else "", done[0].get("limited_by", "")]
        rate = f"{median(speeds(done)):,.0f}"
        use += [
            memory(done),
            f"{median(run['total_seconds'] for run in done):.2f}" if "total_seconds" in done[0] else "",
        ]
        rows.append([labelled(side, done), len(done), rate, "" if runs is reference else ratio, *use])
    return table("side, on synthetic data | runs | images/s | ratio | MFU | limited by | peak MiB | total, s", rows)


def _completed(runs: Iterable[dict[str, Any]]) -> Runs:
    return [run for run in runs if run["status"] == "completed"]


def _reference(workload: str, sides: dict[str, Runs]) -> tuple[str, Runs]:
    """The faster of timm's ways on this workload, or else its first side that completed."""
    own = {side.partition(": ")[2]: runs for side, runs in sides.items() if side.startswith(f"{workload}: ")}
    done = {name: runs for name, runs in own.items() if _completed(runs)}
    timms = [item for item in done.items() if item[0].startswith("timm")]
    return max(timms, key=lambda item: median(speeds(_completed(item[1]))), default=next(iter(done.items())))


TABLES: dict[str, Callable[[], str]] = {
    **{
        make.__name__: make
        for make in (machines, targets, overhead, other_models, phases, operators, learning, indexing, trust, gpu)
    },
    "turns": turns,
    "recording": recording,
    "own_loop": own_loop,
    "stopping": stopping,
    "example": example,
    "wide_resnet": lambda: against("wide_resnet", "baseline"),
    "resnet50": lambda: against("resnet50", "baseline"),
    "speed_ups": lambda: against("speed_ups", "default"),
    "compiled": lambda: against("compiled", "default"),
    "sync": lambda: against(
        "sync", "allreduce", ("MiB sent a step", lambda r: f"{r[0]['sync_bytes_per_step'] / MIB:.2f}")
    ),
    "input_pipeline": lambda: pipeline("input_pipeline"),
    "photo_pipeline": lambda: pipeline("photo_pipeline"),
}


def regenerated(page: str) -> str:
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n\n{TABLES[found[1]]()}\n\n<!-- end -->",
        page,
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerated(page.read_text()))
