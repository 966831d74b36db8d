"""A TCPStore whose calls give up. Its own wait for ever on a link that is cut, and hear no signal meanwhile."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from torch.distributed import DistError, TCPStore  # type: ignore[attr-defined]


class ImpatientStore:
    """Each call runs in a thread of its own, and raises DistError if it has no answer after `patience` seconds."""

    def __init__(self, store: TCPStore, patience: float) -> None:
        self._store, self.patience, self.port = store, patience, store.port
        self._is_lost = False

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def _call(self, method: str, *arguments: object) -> Any:
        answer: Future[Any] = Future()

        def ask() -> None:
            try:
                answer.set_result(getattr(self._store, method)(*arguments))
            except Exception as error:
                answer.set_exception(error)

        if not self._is_lost:
            (thread := threading.Thread(target=ask, daemon=True)).start()
            thread.join(self.patience)
            self._is_lost = not answer.done()
        if self._is_lost:
            raise DistError(f"no answer within {self.patience:g} s")
        return answer.result()
