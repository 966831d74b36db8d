"""The life of one rank's process."""

import faulthandler
import os
import pickle
import signal
import socket
import sys
import threading
from datetime import timedelta
from functools import partial

import ignite.distributed as idist

from ignite_bench.common.errors import Hang
from ignite_bench.common.text import drop_unwritten
from ignite_bench.launch.failures import Failure
from ignite_bench.launch.mailbox import Mailbox
from ignite_bench.machine.watchdog import Watchdog

TEAR_DOWN_SECONDS = 10


def main(mailbox_descriptor: int) -> None:
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    with os.fdopen(mailbox_descriptor, "r+b") as file:
        mailbox = Mailbox.of_this_rank = Mailbox(file)
        [order] = mailbox.messages()
        Watchdog.last_resort, Watchdog.sign_of_life = partial(_end_with, mailbox), mailbox.touch
        faulthandler.register(signal.SIGUSR1, all_threads=True)
        try:
            job, config = pickle.loads(order)
            if config.backend:
                idist.initialize(config.backend, timeout=timedelta(seconds=config.timeout))
            outcome = job(config)
        except Exception as error:
            outcome = Failure.raised(int(os.environ["RANK"]), socket.gethostname(), error)
        mailbox.post(outcome)
    if not isinstance(outcome, Failure):
        # Tear-down can hang, and by now nothing depends on it.
        tear_down = threading.Thread(target=idist.finalize, daemon=True)
        tear_down.start()
        tear_down.join(TEAR_DOWN_SECONDS)
    drop_unwritten(sys.stdout)
    drop_unwritten(sys.stderr)
    os._exit(0)


def _end_with(mailbox: Mailbox, hang: Hang) -> None:
    mailbox.post(Failure.raised(int(os.environ["RANK"]), socket.gethostname(), hang))
    os._exit(0)


def _end_with_supervisor() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)
