"""The sockets and addresses at which nodes meet."""

import socket

import psutil

from ignite_bench.common.errors import ConfigError, DeviceError


def is_loopback(address: str) -> bool:
    return address in ("localhost", "::1") or address.startswith("127.")


def listen(address: str, port: int) -> socket.socket:
    """The store has no password, so it listens beyond this machine only when other nodes may need it."""
    try:
        if is_loopback(address):
            return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server(("", port))
    except OSError as error:
        raise DeviceError(f"Cannot listen on port {port}: {error.strerror}. Use another --master_port.") from error


def reach(host: str, port: int) -> str | None:
    """The numeric address that answered, if any did."""
    try:
        with socket.create_connection((host, port), timeout=5) as connection:
            return str(connection.getpeername()[0])
    except socket.gaierror as error:
        if error.errno == socket.EAI_AGAIN:
            return None
        raise ConfigError(f"Cannot find the host {host}: {error.strerror}. Check --master_addr.") from error
    except OSError:
        return None


def interface_towards(address: str) -> str | None:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((address, 1))  # sends nothing, but makes the kernel choose a route
        except OSError:
            return None
        own = probe.getsockname()[0]
    return next((name for name, found in psutil.net_if_addrs().items() if any(a.address == own for a in found)), None)
