"""A GPU node's first hour: a smoke run, the `gpu` tests, then the races. It needs no network and installs nothing.

python3 benchmarks/gpu_suite.py [--parts smoke,tests] [--output gpu-results]

It uses this Python's own PyTorch, and takes the other libraries from the folder that gpu_pack.py made. Until those are
unpacked, it can import only the standard library.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).resolve().parents[1]
RACES = ("cifar", "resnet50", "cifar10-fast", "precisions", "ranks", "gpt2", "llama-1b")
PARTS = ("smoke", "tests", *RACES, "fit", "slow-tests")
SHARE_FOR_RACING = 0.95  # of a part's time, so that a race ends by itself and stores what it has

Command = list[object]


def smoke(options: argparse.Namespace) -> list[Command]:
    data = sorted(options.pack.glob("data/*"))[:1]
    size = ["--model=resnet18", "--batch_size=8", "--epoch_length=2", "--evaluate=none"] if options.short else []
    flags = [*data, "--max_epochs=2", *size, "--overwrite"]
    if not options.short:
        flags.append("--device=cuda")  # or a node whose GPU is not found would pass on its CPU
    return [
        ["-m", "ignite_bench", name, *flags, f"--output={options.output}/smoke-{name}.json"] for name in ("fp32", "amp")
    ]


def tests(marks: str) -> Callable[[argparse.Namespace], list[Command]]:
    """Only the files that have such tests, as the others import libraries that are not packed."""
    files = sorted(path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text())
    return lambda _: [["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", "-m", marks, *files]]


def race(names: tuple[str, ...], file: Path, options: argparse.Namespace) -> list[Command]:
    limits = [f"--minutes={SHARE_FOR_RACING * options.minutes}", f"--rounds={options.rounds}"]
    return [[ROOT / "benchmarks/gpu_races.py", *names, f"--output={file}", *limits, f"--short={options.short}"]]


def commands(part: str, options: argparse.Namespace) -> list[Command]:
    if part in RACES:
        return race((part,), options.output / f"gpu-{part}.json", options)
    if part == "fit":
        return [
            [ROOT / "benchmarks/fitting.py", f"--output={options.output}/fitting-gpu.json", f"--short={options.short}"]
        ]
    return {"smoke": smoke, "tests": tests("gpu and not slow"), "slow-tests": tests("gpu and slow")}[part](options)


def unpack_wheels(pack: Path, target: Path) -> None:
    if not pack.is_dir():
        print(f"There is no {pack}, so every library must be installed, and the smoke run uses generated data.")
        return
    packed_for, running = (pack / "python-version").read_text().strip(), "{}.{}".format(*sys.version_info)
    if packed_for != running:
        sys.exit(f"{pack} is for Python {packed_for}, and this is {running}. Run: make gpu-pack NODE_PYTHON={running}")
    for wheel in pack.glob("wheels/*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(target)


def run(command: Command, variables: dict[str, str], deadline: float, log: TextIO) -> str:
    """Shows the output as it comes, and returns how the command ended."""
    process = subprocess.Popen(
        [sys.executable, *map(str, command)],
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )

    def kill() -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    alarm = threading.Timer(deadline - time.monotonic(), kill)
    alarm.start()
    try:
        for line in process.stdout or ():
            say(line.rstrip("\n"), log)
        code = process.wait()
    finally:
        alarm.cancel()
        kill()
    return "passed" if code == 0 else "ran out of time" if time.monotonic() >= deadline else "failed"


def run_parts(parts: dict[str, list[Command]], variables: dict[str, str], minutes: float, log: TextIO) -> bool:
    endings, all_passed = [], True
    for part, own_commands in parts.items():
        say(f"==== {part}", log)
        start = time.monotonic()
        outcomes = [run(command, variables, start + 60 * minutes, log) for command in own_commands]
        outcome = next((outcome for outcome in outcomes if outcome != "passed"), "passed")
        endings.append(f"{part}: {outcome} ({time.monotonic() - start:.0f} s)")
        all_passed &= outcome == "passed"
    say("\n".join(["====", *endings]), log)
    return all_passed


def say(text: str, log: TextIO) -> None:
    for stream in (sys.stdout, log):
        print(text, file=stream, flush=True)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--parts", default=",".join(PARTS), help="Default: %(default)s.")
    parser.add_argument(
        "--output", type=Path, default="gpu-results", help="A folder, or NAME.json for the races alone."
    )
    parser.add_argument("--pack", type=Path, default=ROOT / "gpu-pack", help="The folder that gpu_pack.py made.")
    parser.add_argument("--minutes", type=float, default=9.5, help="The limit for each part. Default: %(default)s.")
    parser.add_argument("--rounds", type=int, default=3, help="The most rounds of a race. Default: %(default)s.")
    parser.add_argument("--short", action="store_true", help="A small version that a CPU can run.")
    options = parser.parse_args(arguments)
    options.parts = options.parts.split(",")
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}. Choose from {', '.join(PARTS)}.")
    return options


def main() -> None:
    options = parse()
    if options.output.suffix == ".json":
        parts, log_path = {"races": race(RACES, options.output, options)}, Path(os.devnull)
    else:
        parts, log_path = {part: commands(part, options) for part in options.parts}, options.output / "log.txt"
        options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as libraries, log_path.open("a") as log:
        unpack_wheels(options.pack, Path(libraries))
        paths = os.pathsep.join(filter(None, [str(ROOT), libraries, os.environ.get("PYTHONPATH")]))
        # The node's pytest plugins may not fit the packed pytest.
        variables = {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        sys.exit(0 if run_parts(parts, os.environ | variables, options.minutes, log) else 1)


if __name__ == "__main__":
    main()
