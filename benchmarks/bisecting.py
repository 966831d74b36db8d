"""Does `bisect` name the commits that were made slower, and no others? Does a kill leave the repository as it was?

python benchmarks/bisecting.py searches 1 --count 10 --output benchmarks/results/bisecting.json
python benchmarks/bisecting.py searches 0 --steps 100 --output benchmarks/results/bisecting.json
python benchmarks/bisecting.py kills --output benchmarks/results/bisecting.json

The number is that of the planted slowdowns: 0, 1 or 2. The `python` on PATH must have torch.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from json import loads
from pathlib import Path
from typing import NamedTuple

import fire
import psutil
from stored import add
from turns import bursty_load

COMMITS, FIRST_DATE = 64, 1_790_000_000
# A search starts it about a hundred times, so it does without the imports for the compiler, which take half of a run.
TRAIN = """\
import atexit, gc, os, sys, types

gc.disable()
sys.modules["torch._meta_registrations"] = types.ModuleType("torch._meta_registrations")
atexit.register(os._exit, 0)
import torch
from model import Net

torch._dynamo = sys.modules["torch._dynamo"] = types.ModuleType("torch._dynamo")
vars(torch._dynamo).update(disable=lambda function, *_, **__: function, graph_break=lambda: None)
torch.set_num_threads(1)
model, inputs = Net(), torch.randn(128, 256)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
while True:
    optimizer.zero_grad()
    model(inputs).square().mean().backward()
    optimizer.step()
"""
# Each slowdown is one more layer's work beside nine, and so takes a tenth of the speed.
MODEL = """\
import torch


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(256, 256)

    def forward(self, x):
        for _ in range(9):
            x = self.layer(x).tanh()
{}        return x
"""
SLOWDOWN = "        x = self.layer(x).tanh()  # slowdown {}\n"


class History(NamedTuple):
    commits: list[str]  # the first is the good one, and the last the bad one
    ancestors: dict[str, set[str]]  # each with itself
    planted: list[str]
    broken: list[str]


def git(folder: Path, *words: str, given: str = "") -> str:
    done = subprocess.run(["git", "-C", folder, *words], input=given, capture_output=True, text=True, check=True)
    return done.stdout


def parents_of(draws: random.Random) -> list[list[int]]:
    """A main line, into which branches of 3 to 6 commits are merged."""
    parents, main = [[]], [0]
    while len(parents) <= COMMITS:
        for _ in range(min(draws.randint(4, 8), COMMITS + 1 - len(parents))):
            parents.append([main[-1]])
            main.append(len(parents) - 1)
        if (length := draws.randint(3, 6)) + len(parents) < COMMITS:
            parents += [[main[-draws.randint(2, 4)]], *([len(parents) + place] for place in range(length - 1))]
            parents.append([main[-1], len(parents) - 1])
            main.append(len(parents) - 1)
    return parents


def make_history(folder: Path, seed: int, slowdowns: int) -> History:
    """A culprit and its parent are never among the two broken commits, as no search could then name it."""
    draws = random.Random(seed)
    parents = parents_of(draws)
    planted = sorted(draws.sample([each for each in range(1, COMMITS + 1) if len(parents[each]) == 1], slowdowns))
    spared = {*planted, *(parents[each][0] for each in planted)}
    broken = draws.sample([each for each in range(1, COMMITS) if each not in spared], 2)
    ancestors, stream = [], []
    for number, own in enumerate(parents):
        ancestors.append({number}.union(*(ancestors[each] for each in own)))
        model = MODEL.format("".join(SLOWDOWN.format(each) for each in planted if each in ancestors[number]))
        files = {"train.py": TRAIN, "model.py": model + ("import missing\n" if number in broken else "")}
        stream += [
            "commit refs/heads/main",
            f"mark :{number + 1}",
            f"committer A generator <> {FIRST_DATE + 3600 * number} +0000",
        ]
        stream += ["data <<END", f"Change {number}", "END"]
        stream += [f"{'merge' if place else 'from'} :{each + 1}" for place, each in enumerate(own)]
        for name, text in files.items():
            stream += [f"M 644 inline {name}", f"data {len(text)}", text]
    folder.mkdir()
    git(folder, "init", "--initial-branch=main")
    git(folder, "fast-import", given="\n".join(stream) + "\n")
    git(folder, "reset", "--hard")
    commits = git(folder, "log", "--date-order", "--reverse", "--format=%H").split()
    return History(
        commits,
        {commit: {commits[each] for each in own} for commit, own in zip(commits, ancestors, strict=True)},
        [commits[each] for each in planted],
        [commits[each] for each in broken],
    )


def line_for(history: History, steps: int) -> list[str]:
    ends = [f"--good={history.commits[0]}", "--bad=main", f"--steps={steps}", "--warmup_steps=3"]
    return [sys.executable, "-m", "ignite_bench", "bisect", "python train.py", *ends]


def search(seed: int, slowdowns: int, steps: int) -> dict:
    with tempfile.TemporaryDirectory() as parent:
        history = make_history(folder := Path(parent, "project"), seed, slowdowns)
        done = subprocess.run([*line_for(history, steps), "--json"], cwd=folder, capture_output=True, text=True)
        print(done.stderr, flush=True)
        answer, runs = loads(done.stdout), len(list(folder.glob("runs/*/*/*.json")))
        printed = "".join(path.read_text() for path in folder.glob("runs/*/answer.txt"))
    named = {each["commit"]: each for each in answer["slowdowns"] if each["commit"]}
    found = [named[commit] for commit in history.planted if commit in named]
    figures = {
        "seed": seed,
        "steps": steps,
        "found": len(found),
        "wrongly_named": len(named) - len(found),
        "ranges": len(answer["slowdowns"]) - len(named),
        "verdict": answer["verdict"],
        "losses": [each["loss"] for each in found],
        "lines_named": sum(any("slowdown" in sentence for sentence in each["causes"]) for each in found),
        "in_branches": sum(bool(each["merges"]) for each in found),
        "skipped": len(answer["skipped"]),
        "runs": runs,
        "seconds": answer["seconds"],
        "printed": printed.rstrip(),
    }
    print(figures, flush=True)
    return figures


def searches(slowdowns: int, count: int = 10, steps: int = 200, busy: bool = True, output: str | None = None) -> None:
    """With `busy`, they run beside a bursty neighbour. It goes on from those that `output` has."""
    earlier = loads(Path(output).read_text())["scripts"] if output and Path(output).exists() else {}
    found = earlier.get(str(slowdowns), [])
    seeds = range(100 * slowdowns + len(found), 100 * slowdowns + count)
    with bursty_load() if busy else nullcontext():
        for seed in seeds:
            found.append(search(seed, slowdowns, steps))
            add(output, str(slowdowns), found)


def state_of(folder: Path) -> list[str]:
    asked = ("status", "stash list", "worktree list", "for-each-ref", "diff", "diff --cached", "reflog")
    return [
        (folder / ".git/index").read_bytes().hex(),
        *(git(folder, "--no-optional-locks", *each.split()) for each in asked),
    ]


def kills(count: int = 20, longest: float = 8, output: str | None = None) -> None:
    """Every other time, all of its processes are killed with it. Each command goes on from the one before."""
    draws, intact = random.Random(0), 0
    with tempfile.TemporaryDirectory() as parent:
        history = make_history(folder := Path(parent, "project"), 0, 1)
        (folder / "model.py").write_text("# stashed\n")
        git(folder, "-c", "user.name=test", "-c", "user.email=test", "stash")
        git(folder, "worktree", "add", "--detach", "../other")
        (folder / "staged.txt").touch()
        git(folder, "add", "staged.txt")
        (folder / "notes.txt").touch()
        before = state_of(folder)
        for number in range(count):
            line = [*line_for(history, 20), "--setup=echo built > build.txt"]
            process = psutil.Popen(line, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            time.sleep(draws.uniform(0.3, longest))
            for each in [process, *(process.children(recursive=True) if number % 2 else [])]:
                if each.is_running():
                    os.kill(each.pid, signal.SIGKILL)
            assert process.wait() == -signal.SIGKILL
            intact += state_of(folder) == before
    add(output, "kills", {"kills": count, "intact": intact})


if __name__ == "__main__":
    fire.Fire({"searches": searches, "kills": kills})
