"""Runs a watched command, and kills all that came from it once our standard input closes: keeper.py FOLDER COMMAND.

That happens however `watch` ends, also by SIGKILL. It is run as a file, and prints the command's exit code.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

PR_SET_CHILD_SUBREAPER = 36
MOST_SECONDS = 5  # a process that is stuck in a driver does not even die


def main(folder: str, command: str) -> None:
    if sys.platform == "linux":  # orphans come to us, also those that have left the session
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit())
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")])),
        "PATH": os.pathsep.join([f"{folder}/bin", os.environ.get("PATH", os.defpath)]),
    }
    line = [shutil.which("bash") or "/bin/sh", "-c", command]
    try:
        shell = subprocess.Popen(line, env=variables, stdin=subprocess.DEVNULL, stdout=2, start_new_session=True)
        threading.Thread(target=_collect, args=(shell.pid,), daemon=True).start()
        os.read(0, 1)
    finally:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        _kill_descendants()
        shutil.rmtree(folder, ignore_errors=True)


def _collect(shell: int) -> None:
    with suppress(ChildProcessError):
        while True:
            process_id, status = os.wait()
            if process_id == shell:
                with suppress(OSError):
                    os.write(1, b"%d\n" % os.waitstatus_to_exitcode(status))


def _kill_descendants() -> None:
    deadline = time.monotonic() + MOST_SECONDS
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)


if __name__ == "__main__":
    main(*sys.argv[1:])
