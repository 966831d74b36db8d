"""The command that unpacks a download which cannot be read in place."""

import tarfile
from contextlib import suppress
from itertools import islice
from pathlib import Path
from shlex import quote

from ignite_bench.workloads.vision.datasets.archives import ARCHIVE_ENDINGS

PACKED_ENDINGS = (*ARCHIVE_ENDINGS, ".tar.bz2", ".tar.xz", ".zip")
MANY_ARCHIVES = 4  # from here on, each is taken for a class


def unpacking_advice(archives: list[Path]) -> str:
    """They lie in one folder."""
    folder = archives[0].parent
    if len(archives) >= MANY_ARCHIVES and all(path.suffix == ".tar" for path in archives):
        command = _each_into_its_own_folder(folder)
    else:
        command = " && ".join(map(_command, archives))
    return (
        f"Of archives, only CIFAR's and WebDataset shards are read in place. Unpack it, and give {folder}:\n  {command}"
    )


def _command(archive: Path) -> str:
    name, folder = quote(str(archive)), quote(str(archive.parent))
    if archive.suffix.lower() == ".zip":
        return f"python -m zipfile -e {name} {folder}"
    members: list[str] = []
    with suppress(OSError, EOFError, tarfile.TarError), tarfile.open(archive) as tar:
        members = [member.name.removeprefix("./") for member in islice(tar, 5) if member.isfile()]
    if not members or any("/" in member for member in members):
        return f"tar -xf {name} -C {folder}"
    inner = archive.parent / archive.name.partition(".")[0]
    command = f"mkdir -p {quote(str(inner))} && tar -xf {name} -C {quote(str(inner))}"
    holds_archives = any(member.endswith(".tar") for member in members)
    return f"{command} && {_each_into_its_own_folder(inner)}" if holds_archives else command


def _each_into_its_own_folder(folder: Path) -> str:
    return f'for f in {quote(str(folder))}/*.tar; do mkdir -p "${{f%.tar}}" && tar -xf "$f" -C "${{f%.tar}}"; done'
