"""Rewrites the tables and the quoted output in PAGES from results/. Each stands between two comments that name it.

python benchmarks/tables.py
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

from ignite_bench import load
from ignite_bench.comparison.intervals import Estimate, geometric_mean, mean
from ignite_bench.options.command_line import as_typed

HERE = Path(__file__).parent
PAGES = [HERE.parent / name for name in ("benchmarks.md", "README.md", "docs/guides/nodes.md", "docs/guides/fit.md")]
MIB = 2**20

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


def against(name: str, reference: str) -> str:
    sides = stored(name)["runs"]
    rows = [
        [
            labelled(side, runs),
            f"{median(speeds(runs)):,.1f}",
            "1" if side == reference else paired_ratio(speeds(runs), speeds(sides[reference])),
            memory(runs),
        ]
        for side, runs in sorted(sides.items(), key=lambda item: item[0] != reference)
    ]
    return table(f"side | images/s | times {reference} | peak MiB", rows)


def machines() -> str:
    files: dict[tuple[str, ...], list[str]] = {}
    for file in sorted(path.stem for path in HERE.glob("results/*.json")):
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


def _peer_races() -> Iterator[tuple[str, dict[str, Runs]]]:
    """The sides are the fastest peer, the plain loop with our heap setting, and our default."""
    for name, work in stored("peers")["works"].items():
        yield name, {side: [each[side] for each in work["rounds"]] for side in work["rounds"][0]}


def _ratios(runs: Runs, reference: Runs) -> str:
    return _spanned([own / other for own, other in zip(speeds(runs), speeds(reference), strict=True)])


def _spanned(ratios: Sequence[float]) -> str:
    return f"{geometric_mean(ratios).value:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def headline() -> str:
    rows = []
    for name, sides in _peer_races():
        peer, heap, ours = sides.values()
        rows.append([name, next(iter(sides)), _ratios(ours, peer), _ratios(ours, heap)])
    header = "work | fastest peer | our speed over it | over a plain loop with our heap setting"
    return table(header, rows)


def peers() -> str:
    rows = (
        ["" if number else name, side, f"{median(speeds(runs)):.1f}", memory(runs)]
        for name, sides in _peer_races()
        for number, (side, runs) in enumerate(sides.items())
    )
    return table("work | side | images/s | peak MiB", rows)


def time_to_accuracy() -> str:
    runs = [load(path) for path in sorted(HERE.glob("results/cifar10_fast/*.json"))]
    seconds = [run.summary["total_seconds"] for run in runs]
    rows = (
        [name, f"{run.metrics['test']['accuracy']:.2%}", f"{own:.0f}", f"{own / seconds[0]:.2f}"]
        for name, run, own in zip(("`--stock --channels_last`", "default"), runs, seconds, strict=True)
    )
    return table("side | test accuracy | seconds | share of the first", rows)


def tuning() -> str:
    rows = []
    for name, found in stored("tuning")["workloads"].items():
        gain = Estimate(*found["speed_up"]).format(".2f") if found["speed_up"] else "none"
        promised, again = Estimate(*found["promised"]).format(",.0f"), f"{found['run_again']:,.0f}"
        changes, best = (
            ", ".join(f"{k}={as_typed(v)}" for k, v in found[key].items()) or "none" for key in ("changes", "best")
        )
        over_tuned = _spanned(found["best_over_winner"])
        rows.append([name, f"{found['seconds']:.0f}", changes, gain, promised, again, best, over_tuned])
    header = (
        "workload | seconds | changes | gain | promised rate | run again | best of the sweep | its speed over tune's"
    )
    return table(header, rows)


def fleet() -> str:
    figures = stored("fleet")
    named = [host["host"] for host in figures["hosts"] if host["standing"] in ("slow", "fast")]
    rows = [
        [f"named among {len(figures['hosts'])} hosts, of which {figures['planted']} was slowed", ", ".join(named)],
        *(
            [f"healthy fleets of {int(n):,} with an alarm", f"{share:.1%}"]
            for n, share in figures["false_alarms"].items()
        ),
        ["`compare --by host` on 1,000 files", f"{figures['seconds_for_1000']:.1f} s"],
    ]
    return table("check | result", rows)


def shaped_links() -> str:
    def errors(runs: Runs, neighbour: str) -> str:
        return ", ".join(f"{run[neighbour] / run['measured'] - 1:+.0%}" for run in runs)

    rows = []
    for link, runs in stored("scaling")["shaped_links"].items():
        efficiency = median(run["measured"] / (2 * run["one, busy"]) for run in runs)
        rate = median(run["measured"] for run in runs)
        rows.append([link, f"{rate:.0f}", f"{efficiency:.0%}", errors(runs, "busy"), errors(runs, "idle")])
    return table("link, Gb/s | images/s | efficiency | error by round | error, other core idle", rows)


def published_series() -> str:
    rows = (
        [name, gpus, f"{real:,}", f"{predicted:,.0f} ({low:,.0f} to {high:,.0f})", f"{predicted / real - 1:+.1%}"]
        for name, series in stored("scaling")["published"].items()
        for gpus, real, predicted, low, high in series
    )
    return table("series | GPUs | published images/s | predicted, with its range | error", rows)


def overhead() -> str:
    steps, rows = stored("overhead")["step_seconds"], []
    for side in ("default", "--stock", "--phases"):
        bare = steps["bare loop" if side == "--stock" else "bare loop, fused SGD"]
        added = mean([1e6 * (own - other) for own, other in zip(steps[side], bare, strict=True)])
        rows.append([side, f"{1e6 * fmean(steps[side]):.0f}", f"{1e6 * fmean(bare):.0f}", added.format(".0f")])
    return table("side | µs a step | the bare loop's | µs added", rows)


def pipeline(name: str) -> str:
    sides = stored(name)["samples_per_second"]
    ratios = {side: "1" if side == "torchvision" else paired_ratio(sides[side], sides["torchvision"]) for side in sides}
    return table("pipeline | images/s | times torchvision", ([s, f"{median(sides[s]):,.0f}", ratios[s]] for s in sides))


def operators() -> str:
    steps = stored("operators")["steps"]
    rows = []
    for name, step in steps.items():
        total = sum(step["seconds"].values())
        shares = (f"{seconds / total:.0%}" for seconds in step["seconds"].values())
        rows.append([name, f"{total:.2f}", *shares, f"{step['hfu']:.0%}"])
    return table(f"work | seconds a step | {' | '.join(next(iter(steps.values()))['seconds'])} | HFU", rows)


def indexing() -> str:
    rows = []
    for files, runs in stored("indexing")["runs"].items():
        seconds, index, worker = (median(run[name] for run in runs) for name in runs[0])
        rows.append([f"{int(files):,}", f"{seconds:.2f}", f"{index:.0f}", f"{worker:.0f}"])
    return table("files | seconds | peak MiB added | a worker's MiB", rows)


def language() -> str:
    rows = []
    for precision, rounds in stored("language")["rounds"].items():
        sides = {side: [each[side] for each in rounds] for side in rounds[0]}
        peer = max((sides["plain loop"], sides["Trainer"]), key=lambda runs: median(speeds(runs)))
        for side, runs in sides.items():
            peaks = [median(run["peak_memory_bytes"] for run in each) for each in (runs, peer)]
            ratio = "1" if runs is peer else paired_ratio(speeds(runs), speeds(peer))
            rows.append(
                [precision, side, f"{median(speeds(runs)):,.1f}", ratio, memory(runs), f"{peaks[0] / peaks[1]:.2f}"]
            )
    return table("precision | side | tokens/s | times the faster peer | peak MiB | share of that peer's", rows)


def busy_machine() -> str:
    def span(sweeps: Runs, name: str, spec: str) -> str:
        values = [sweep[name] for sweep in sweeps]
        return f"{min(values):{spec}} to {max(values):{spec}}"

    rows = []
    for name, label in (("planted", "a planted slowdown of 5%"), ("itself", "a setting against itself")):
        sweeps = stored("busy_machine")[name]
        outcomes = Counter(sweep["outcome"] for sweep in sweeps)
        verdicts = ", ".join(f"{outcome}: {count}" for outcome, count in outcomes.items())
        spans = span(sweeps, "speed_up", ".3f"), span(sweeps, "runs", "d"), span(sweeps, "seconds", ".0f")
        rows.append([label, len(sweeps), verdicts, *spans])
    return table("with default threads and budget | sweeps | verdicts | ratios | repeats | seconds", rows)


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


def watching() -> str:
    figures = stored("watching")
    rows = [
        [kind.replace("_", " "), *(f"{each:.4f}" for each in own)] for kind, own in figures["over_the_truth"].items()
    ]
    return table("script | rate over the truth, 1 rank | 2 ranks under torchrun", rows)


def watching_cost() -> str:
    added = mean([1e6 * each for each in stored("watching")["seconds_added"]])
    return f"They add {added.format('.0f')} µs to a step."


def watching_races() -> str:
    rows = [
        [
            f"{race['planted']:.0%}",
            race["runs"],
            Estimate(race["speed_up"], race["speed_up_low"], race["speed_up_high"]).format(".3f"),
            race["gate"],
        ]
        for race in stored("watching")["races"]
    ]
    return table("longer steps by | repeats | speed-up | exit code of `--fail_if_slower 5`", rows)


def profiling() -> str:
    figures = stored("profiling")

    def sizes(seconds: Sequence[float]) -> str:
        return " to ".join(dict.fromkeys(f"{1000 * each:.1f}" for each in (min(seconds), max(seconds))))

    rows = []
    for place, own in figures["planted"].items():
        singles = [each.get(figures["row"], 0) for each in own["by_single_runs"]]
        others = sum(len(each.keys() - {figures["row"]}) for each in (*own["by_single_runs"], own["by_repeats"]))
        first = f"{sum(own['is_first'])} of {len(singles)}"
        repeats = sizes([own["by_repeats"].get(figures["row"], 0)])
        rows.append([place, first, sizes(own["by_profile"]), sizes(singles), repeats, others])
    alike, overhead = figures["named_in_like_runs"], median(figures["overhead"])
    header = "delay in | first row | `--profile`, ms | `compare`, one run a side | all repeats | other modules named"
    return (
        f"{table(header, rows)}\n\nOf {len(alike)} pairs of single runs of the same work, {sum(map(bool, alike))} had "
        f"a module or operator named. A profiled step took {overhead:.0%} longer than a measured one."
    )


def fitting(file: Path = HERE / "results/fitting.json") -> str:
    def cells(estimated: int, measured: int) -> list[str]:
        return [f"{measured / MIB:,.0f}", f"{round(estimated / measured - 1, 3) + 0:+.1%}"]

    peaks = json.loads(file.read_text())["peaks"]
    rows = [[name, *(cell for each in own.values() for cell in cells(*each))] for name, own in peaks.items()]
    return table("work | fp32, measured MiB | `fit` | amp, measured MiB | `fit`", rows)


def fitting_gpu(file: Path = HERE / "results/fitting-gpu.json") -> str:
    return fitting(file) if file.exists() else "It has not been measured on a GPU."


def large_fit() -> str:
    large = stored("fitting")["large_model"]
    return f"For llama-8b it took {large['seconds']:.0f} s and {large['peak_memory_bytes'] / MIB:,.0f} MiB."


def _printed(text: str) -> str:
    return f"```text\n{text.rstrip()}\n```"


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
    return table(
        "side, on synthetic data | runs | images or tokens/s | ratio | MFU | limited by | peak MiB | total, s", rows
    )


def _completed(runs: Iterable[dict[str, Any]]) -> Runs:
    return [run for run in runs if run["status"] == "completed"]


def _reference(workload: str, sides: dict[str, Runs]) -> tuple[str, Runs]:
    """The faster of timm's ways on this workload, or else its first side that completed."""
    own = {side.partition(": ")[2]: runs for side, runs in sides.items() if side.startswith(f"{workload}: ")}
    done = {name: runs for name, runs in own.items() if _completed(runs)}
    timms = [item for item in done.items() if item[0].startswith("timm")]
    return max(timms, key=lambda item: median(speeds(_completed(item[1]))), default=next(iter(done.items())))


TABLES: dict[str, Callable[[], str]] = {
    **{make.__name__: make for make in (machines, headline, peers, operators, time_to_accuracy, tuning)},
    **{make.__name__: make for make in (own_loop, indexing, overhead, recording, turns, stopping)},
    **{make.__name__: make for make in (fleet, shaped_links, published_series, gpu, language, busy_machine)},
    **{make.__name__: make for make in (watching, watching_cost, watching_races, profiling)},
    **{make.__name__: make for make in (fitting, fitting_gpu, large_fit)},
    "fit_example": lambda: _printed(stored("fitting")["large_model"]["printed"]),
    "tune_example": lambda: _printed(stored("tuning")["workloads"]["compute-bound"]["printed"]),
    "fleet_example": lambda: _printed(stored("fleet")["printed"]),
    "speed_ups": lambda: against("speed_ups", "default"),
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
