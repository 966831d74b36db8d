"""The name under which this machine appears in results."""

import os
import socket

HOST_VARIABLE = "IGNITE_BENCH_HOST"


def host_name() -> str | None:
    """The variable gives another name, as a container's is random, or leaves it out if it is empty."""
    return os.environ.get(HOST_VARIABLE, socket.gethostname()) or None
