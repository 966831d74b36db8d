"""A script whose passes are cut short gets further than under `watch`. This stops it where that could do harm."""

import socket
import sys
import traceback
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any

from ignite_bench.common.errors import first_line
from ignite_bench.machine.private import COMPILER_MODULES
from ignite_bench.probe.learning.source import Loop

# These write from compiled code, which neither the file protection nor an audit hook sees.
UNSEEN_WRITERS = ("lmdb", "tensorstore", "duckdb", "rocksdb", "plyvel", "psycopg", "psycopg2", "netCDF4", "tables")
PROGRAMS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn")
REQUESTS = ("http.client.send", "socket.getaddrinfo", "smtplib.send", "ftplib.sendcmd")
SOCKETS = ("socket.connect", "socket.sendto", "socket.sendmsg")
COMPILERS = (*COMPILER_MODULES, "triton")


def can_be_fenced() -> bool:
    return not any(name in sys.modules for name in UNSEEN_WRITERS)


class Fence:
    def __init__(self, loop: Loop, at_the_end: Callable[[str | None], None], at_an_exit: Callable[[], None]) -> None:
        """Neither may return. One is called before a line after the loop, with the error that led there if one did.

        The other is called before the script starts a program or uses the network.
        """
        self._loop, self._at_the_end, self._at_an_exit = loop, at_the_end, at_an_exit
        self._error: str | None = None
        self._thread, self._is_open = get_ident(), False
        self._earlier_trace = sys.gettrace()
        sys.addaudithook(self._audit)
        loop.frame.f_trace = self._trace
        sys.settrace(getattr)  # it gives None for each new frame, and has no frame that torch.compile could meet

    def open(self) -> None:
        """An audit hook cannot be removed."""
        self._is_open, self._loop.frame.f_trace = True, None
        sys.settrace(self._earlier_trace)

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and not isinstance(argument[1], StopIteration | SystemExit):
            self._error = first_line(argument[1])
        elif event == "return" or not self._loop.holds(frame.f_lineno or self._loop.node.lineno):
            self._at_the_end(self._error)
        elif frame.f_lineno == self._loop.node.body[0].lineno:  # the script has dealt with it
            self._error = None
        return self._trace

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._is_open:  # first, as it is still called once Python's exit has cleared this module
            return
        is_outward = event in PROGRAMS + REQUESTS or (event in SOCKETS and arguments[0].family != socket.AF_UNIX)
        if not is_outward:
            return
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
        if any(name.startswith(COMPILERS) and event in PROGRAMS for name in callers):
            return
        if get_ident() != self._thread:
            raise PermissionError("ignite_bench lets nothing out of a script whose epochs it has shortened")
        self._at_an_exit()
