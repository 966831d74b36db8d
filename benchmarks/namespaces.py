"""Nodes in network namespaces on this machine, joined by a bridge that leads nowhere else. It needs root."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

PREFIX, SUBNET = "ignite-bench-", "10.231.0"


def _run(line: str) -> None:
    subprocess.run(line.split(), check=True)


@contextmanager
def nodes(count: int) -> Iterator[None]:
    with ExitStack() as cleanup:
        for name in ("switch", *range(count)):
            _run(f"ip netns add {PREFIX}{name}")
            cleanup.callback(_run, f"ip netns delete {PREFIX}{name}")
        switch = f"ip -n {PREFIX}switch link"
        _run(f"{switch} add bridge up type bridge")
        for node in range(count):
            _run(f"{switch} add port{node} up master bridge type veth peer name eth0 netns {PREFIX}{node}")
            for line in (f"address add {SUBNET}.{node + 1}/24 dev eth0", "link set eth0 up", "link set lo up"):
                _run(f"ip -n {PREFIX}{node} {line}")
        yield


def shape(node: int, gbps: float) -> None:
    """Limits what that node sends."""
    _run(f"tc -n {PREFIX}{node} qdisc replace dev eth0 root tbf rate {gbps}gbit burst 256kb latency 100ms")


def on_each(count: int, arguments: Sequence[str]) -> str:
    """Runs a command of ours with a rank on each node, and gives what the first prints."""
    processes = []
    for node in range(count):
        line = ["ip", "netns", "exec", f"{PREFIX}{node}", sys.executable, "-m", "ignite_bench", *arguments]
        line += ["--backend=gloo", f"--nnodes={count}", f"--node_rank={node}", f"--master_addr={SUBNET}.1"]
        variables = os.environ | {"IGNITE_BENCH_HOST": f"node{node}"}
        processes.append(subprocess.Popen(line, env=variables, stdout=subprocess.PIPE, text=True))
    printed = [process.communicate(timeout=600)[0] for process in processes]
    return printed[0]
