"""baseline.py with nothing of ours but the allocator's settings."""

import fire
from baseline import main

from ignite_bench.machine.heap import retained_heap

if __name__ == "__main__":
    with retained_heap():
        fire.Fire(main)
