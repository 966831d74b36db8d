"""Kills a checkpointing run at seeded random moments, and resumes it with the same command each time.

python benchmarks/kills.py --kills 100 --output benchmarks/results/kills.json
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fire
import torch
from stored import store

import ignite_bench

# Short epochs and a checkpoint of 10 MB, so that a good part of the time is spent saving.
OPTIONS = {"model": "shufflenet_v2_x0_5", "batch_size": 4, "epoch_length": 2, "momentum": 0.9, "lr": 0.001}
OPTIONS |= {"precision": "fp32", "warmup_steps": 1, "evaluate": "none", "device": "cpu", "threads": 1, "quiet": True}
LONGEST_DELAY = 0.6  # seconds after the process writes its result file: before warm-up, or after its first epoch


def main(kills: int = 100, seed: int = 0, output: str | None = None) -> None:
    draws, moments = random.Random(seed), []
    with tempfile.TemporaryDirectory() as scratch:
        saved, result = Path(scratch, "saved"), Path(scratch, "result.json")
        options = OPTIONS | {"checkpoint_dir": saved, "resume": True, "output": result, "max_epochs": 10 * kills + 10}
        epoch, traces = 0, set()
        for _ in range(kills):
            _kill_once(options, result, draws.choice((1, 2, 2, 2)), draws.uniform(0, LONGEST_DELAY))
            reached = _check_files(saved, result)
            assert reached >= epoch, f"epoch {epoch} was saved, and is lost"
            epoch = reached
            earlier, traces = traces, _traces_of_saving(saved, result)
            moments.append({"epoch": epoch, "in_a_save": bool(traces - earlier)})
        resumed = ignite_bench.run(**options)
        unbroken = ignite_bench.run(**options | {"checkpoint_dir": Path(scratch, "unbroken"), "output": None})
        assert resumed.step_losses == unbroken.step_losses
        weights = [torch.load(next(folder.glob("*.pt")))["model"] for folder in (saved, Path(scratch, "unbroken"))]
        torch.testing.assert_close(*weights, rtol=0, atol=0)
    in_saves = sum(moment["in_a_save"] for moment in moments)
    print(f"{len(moments)} of {kills} kills left files that load, {in_saves} of them during a save.")
    print("The run ended with the weights and losses of an unbroken one.")
    store(output, {"seed": seed, "kills": moments, "restarts": len(resumed.restarts or [])}, on_cpu=True)


def _kill_once(options: dict[str, object], result: Path, writes: int, delay: float) -> None:
    def version() -> int | None:
        return result.stat().st_mtime_ns if result.exists() else None

    seen = version()
    line = [sys.executable, "-m", "ignite_bench", "run", *(f"--{name}={value}" for name, value in options.items())]
    with subprocess.Popen(line) as process:
        for _ in range(writes):
            while version() == seen and process.poll() is None:
                time.sleep(0.005)
            seen = version()
        time.sleep(delay)
        assert process.poll() is None, f"the run ended by itself, with {process.returncode}"
        process.kill()


def _check_files(saved: Path, result: Path) -> int:
    """The last epoch that is saved."""
    epoch = max((len(torch.load(path, weights_only=True)["run"]["epochs"]) for path in saved.glob("*.pt")), default=0)
    stored = ignite_bench.load(result)
    assert stored.status == "running"
    assert epoch - 1 <= len(stored.epochs) <= epoch
    return epoch


def _traces_of_saving(saved: Path, result: Path) -> set[Path]:
    """Files that are half written, and an old checkpoint beside a new one."""
    checkpoints = sorted(saved.glob("*.pt"), key=lambda path: path.stat().st_mtime_ns)
    return {*result.parent.rglob("*.tmp"), *checkpoints[:-1]}


if __name__ == "__main__":
    fire.Fire(main)
