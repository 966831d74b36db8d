import sys

from ignite_bench.cli.main import run_as_program

if __name__ == "__main__":
    sys.exit(run_as_program())
