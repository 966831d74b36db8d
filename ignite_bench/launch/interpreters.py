"""Running ranks in another Python environment: our own code, with that environment's libraries."""

import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ignite_bench.common.errors import ConfigError, DeviceError
from ignite_bench.common.files import expanded

PROBE = """
import sys
if sys.version_info < (3, 10):
    sys.exit("it is older than Python 3.10")
sys.path[0] = sys.argv[1]
try:
    import cloudpickle, ignite_bench.launch.start
except ModuleNotFoundError as error:
    sys.exit("it lacks the package " + error.name)
print(*sys.version_info[:2], sep=".")
"""


@dataclass(frozen=True)
class Interpreter:
    executable: str
    package_folder: str  # holds a link to this ignite_bench and nothing else, so that one harness measures every side


@contextmanager
def other_interpreter(name: str, needs_same_version: bool) -> Iterator[Interpreter]:
    """`name` is a Python or its environment's folder. Bytecode, as of a callable, runs only in the same version."""
    path = expanded(name)
    if not (executable := shutil.which(str(path / "bin/python") if path.is_dir() else str(path))):
        raise ConfigError(f"--python {name} is not a program. Give an environment's folder, or the python in it.")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "ignite_bench").symlink_to(Path(__file__).resolve().parents[1])
        probe = subprocess.run([executable, "-c", PROBE, folder], capture_output=True, text=True, check=False)
        if probe.returncode:
            cause = (probe.stderr.strip().splitlines() or ["it fails"])[-1]
            raise DeviceError(
                f"--python {name} cannot run ignite_bench: {cause}. In a clone of ignite_bench, run: "
                f"{shlex.join([executable, '-m', 'pip', 'install', '.'])}"
            )
        if needs_same_version and probe.stdout.split()[-1:] != ["{}.{}".format(*sys.version_info)]:
            raise ConfigError(
                f"--python {name} is another version, which cannot run a callable from this one. "
                "Give package.module:factory."
            )
        yield Interpreter(executable, folder)
