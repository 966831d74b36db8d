"""Fetching an official CIFAR archive. Its files appear under their real names only once they are whole."""

import hashlib
import http.client
import shlex
import shutil
import sys
import tarfile
import tempfile
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import IO

from tqdm import tqdm

from ignite_bench.common.errors import DataError
from ignite_bench.workloads.vision.datasets.cifar import Cifar

TIMEOUT_SECONDS = 30
CHUNK_BYTES = 2**16
DRAFT_PREFIX = ".ignite_bench-download-"


def download(cifar: Cifar, path: Path, quiet: bool) -> None:
    """Download into the missing or empty `path`."""
    release = cifar.release
    folder = (path if path.name == release.base_folder else path / release.base_folder).resolve()
    new_folders = [parent for parent in folder.parents if not parent.exists()]
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=folder.parent) as scratch:
            draft = Path(scratch, release.base_folder)
            with tempfile.TemporaryFile(dir=scratch) as archive:
                _fetch(release.url, release.tgz_md5, archive, quiet)
                _unpack(cifar, archive, draft)
            _publish(draft, folder, cifar)
    except (OSError, ValueError, http.client.HTTPException, tarfile.TarError) as error:
        parent = shlex.quote(str(folder.parent))
        raise DataError(
            f"Could not download {cifar.name} into {path}: {getattr(error, 'reason', error)}.\n"
            f"Fetch {release.url} another way, then unpack it:\n"
            f"  mkdir -p {parent} && tar -xzf {release.filename} -C {parent}"
        ) from error
    finally:
        for created in new_folders:
            with suppress(OSError):  # not empty: the download succeeded
                created.rmdir()


def _fetch(url: str, md5: str, archive: IO[bytes], quiet: bool) -> None:
    if not quiet:
        print(f"Downloading {url}", file=sys.stderr, flush=True)
    digest = hashlib.md5(usedforsecurity=False)
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
        size = response.length
        interval = 0.1 if sys.stderr.isatty() else 30
        with tqdm(total=size, unit="B", unit_scale=True, mininterval=interval, maxinterval=30, disable=quiet) as bar:
            while chunk := response.read(CHUNK_BYTES):
                archive.write(chunk)
                digest.update(chunk)
                bar.update(len(chunk))
    if size and archive.tell() < size:
        raise ValueError(f"the connection ended after {archive.tell():,} of {size:,} bytes")
    if digest.hexdigest() != md5:
        raise ValueError(f"its checksum is {digest.hexdigest()}, not {md5}")
    archive.seek(0)


def _unpack(cifar: Cifar, archive: IO[bytes], draft: Path) -> None:
    """Copies only the files that we know, so that no name in the archive decides where anything goes."""
    draft.mkdir()
    wanted = {f"{cifar.release.base_folder}/{name}": draft / name for name in (*cifar.data_files(), cifar.meta_file)}
    with tarfile.open(fileobj=archive, mode="r|gz") as tar:
        for member in tar:
            if member.name in wanted and (source := tar.extractfile(member)):
                with wanted[member.name].open("wb") as target:
                    shutil.copyfileobj(source, target)


def _publish(draft: Path, folder: Path, cifar: Cifar) -> None:
    try:
        draft.rename(folder)
    except OSError:
        if not cifar.is_in(folder):  # else another job has just done the same download
            raise
