"""Saying why a file cannot be read."""

from pathlib import Path

from ignite_bench.common.errors import DataError

LFS_POINTER = b"version https://git-lfs"


class UnreadableFile(DataError):
    @classmethod
    def because(
        cls, path: Path | str, cause: object, remedy: str = "Replace it with an intact copy."
    ) -> "UnreadableFile":
        start = _start_of(path)
        if start == LFS_POINTER:
            cause, remedy = "it is a Git LFS pointer, not the data", "Run git lfs pull."
        elif start == b"":
            cause = "it is empty"
        elif isinstance(cause, EOFError):
            cause = "it ends too early"
        return cls(f"Cannot read {path}: {getattr(cause, 'strerror', None) or str(cause).rstrip('.')}. {remedy}")


def _start_of(path: Path | str) -> bytes | None:
    try:
        with Path(path).open("rb") as file:
            return file.read(len(LFS_POINTER))
    except OSError:
        return None
