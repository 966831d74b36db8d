"""From files of tokens or text to a training and a held-out split. Tokens stay on the disk until they are needed."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ignite_bench.common.errors import DataError, first_line
from ignite_bench.common.files import expanded
from ignite_bench.common.text import few
from ignite_bench.machine.watchdog import note_progress
from ignite_bench.options.config import RunConfig
from ignite_bench.workloads.language.hugging_face import find_tokenizer
from ignite_bench.workloads.vision.datasets.names import HELD_OUT, first_split, words

TOKEN_ENDINGS, TEXT_ENDINGS = (".bin", ".npy"), (".txt", ".text", ".raw", ".tokens")
NO_DATA = {"readme", "license", "licence", "merges", "vocab"}
NO_TOKENS = {"label", "labels", "mask", "masks", "offsets", "lengths", "idx", "index", "model", "tokenizer"}
LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by the first of the 256 numbers in the header of llm.c's files
LARGEST_ID, LOWEST_MASK = 2**21, -100
SAMPLED_TOKENS = 2**16  # at each of a file's ends, and in its middle
MOST_TEXT_BYTES = 2**26  # for a tokenizer, which every rank runs anew
HELD_OUT_SHARE = 0.05


@dataclass(frozen=True)
class Tokens:
    """A stretch of one file."""

    path: Path
    format: str
    dtype: np.dtype[Any]
    length: int
    offset: int = 0  # in bytes
    values: NDArray[Any] | None = None  # from a tokenizer

    def read(self, start: int, count: int) -> NDArray[Any]:
        """A memory map would keep a descriptor open for each file, and count to the peak memory."""
        count, offset = min(count, self.length - start), self.offset + start * self.dtype.itemsize
        if self.values is not None:
            return np.frombuffer(self.values, self.dtype, count, offset)
        try:
            tokens = np.fromfile(self.path, self.dtype, count, offset=offset)
        except OSError as error:
            raise DataError(f"Cannot read {self.path}: {error.strerror}. Check the file and its disk.") from error
        if len(tokens) < count:
            raise DataError(f"{self.path} has become shorter. Leave it as it is during a run.")
        return tokens

    def sample(self) -> NDArray[Any]:
        starts = sorted({0, self.length // 2, max(0, self.length - SAMPLED_TOKENS)})
        return np.concatenate([self.read(start, SAMPLED_TOKENS) for start in starts])

    def cut(self, at: int) -> tuple["Tokens", "Tokens"]:
        rest = replace(self, length=self.length - at, offset=self.offset + at * self.dtype.itemsize)
        return replace(self, length=at), rest


@dataclass(frozen=True)
class Corpus:
    name: str
    train: list[Tokens]
    test: list[Tokens]
    held_out: str  # in words

    @property
    def format(self) -> str:
        return " and ".join(dict.fromkeys(each.format for each in (*self.train, *self.test)))

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for each in (*self.train, *self.test):
            digest.update(np.append(each.sample().astype("<i8"), each.length).astype("<i8").tobytes())
        return digest.hexdigest()[:16]


def count_tokens(split: Sequence[Tokens]) -> int:
    return sum(each.length for each in split)


def open_tokens(config: RunConfig) -> Corpus | None:
    """None without a path."""
    if config.dataset_path is None:
        return None
    root = expanded(config.dataset_path)
    paths = _files_in(root, bool(config.tokenizer))
    try:
        files = _tokenized(paths, config.tokenizer) if config.tokenizer else list(map(_opened, paths))
    except OSError as error:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}. Check the file and its disk.") from error
    by_split: dict[str | None, list[Tokens]] = {}
    for each in files:
        split = first_split(each.path.relative_to(root).parts) if len(files) > 1 else None
        by_split.setdefault(split if split in ("train", *HELD_OUT) else None, []).append(each)
    if len(widths := {each.format: each.path.name for each in files if each.format.startswith("raw")}) > 1:
        found = " and ".join(f"{name} as {format}" for format, name in widths.items())
        raise DataError(f"In {root}, the ids differ in width: {found}. Save them as .npy, which names its type.")
    if not (train := by_split.get("train") or by_split.get(None)):
        raise DataError(f"{root} has only held-out files, such as {files[0].path.name}. Add the training files.")
    if others := [each.path.name for each in by_split.get(None, []) if "train" in by_split]:
        raise DataError(
            f"{root} has {few(others)} beside its training files, which may be the same data or more. Put train or "
            "val in the name, or move it away."
        )
    if test := next((by_split[split] for split in HELD_OUT if split in by_split), None):
        return Corpus(root.absolute().name, train, test, few([each.path.name for each in test]))
    held_out = min(round(HELD_OUT_SHARE * count_tokens(train)), train[-1].length // 2)
    kept, last = train[-1].cut(train[-1].length - held_out)
    return Corpus(root.absolute().name, [*train[:-1], kept], [last], f"the end of {last.path.name}")


def _files_in(root: Path, wants_text: bool) -> list[Path]:
    """Of a folder that has both, the tokens: the text is what they were made from."""
    if not root.exists():
        raise DataError(
            f"{root} does not exist. Give a file or folder of tokens or text, or no path to generate tokens."
        )
    paths = [root]
    if root.is_dir():
        paths = [
            path
            for path in sorted(root.rglob("*"))
            if not (path.is_dir() or any(part.startswith(".") for part in path.relative_to(root).parts))
            and "".join(words(path.stem)) not in NO_DATA
        ]
    for endings in [TEXT_ENDINGS] if wants_text else [TOKEN_ENDINGS, TEXT_ENDINGS]:
        if found := [path for path in paths if path.suffix.lower() in endings]:
            if others := [path for path in found if len(found) > 1 and NO_TOKENS.intersection(words(path.stem))]:
                raise DataError(f"By its name, {others[0]} holds no tokens to train on. Move it away, or rename it.")
            return found
    if wants_text:
        raise DataError(f"{root} holds no text ({', '.join(TEXT_ENDINGS)}) for --tokenizer. Leave that out.")
    raise DataError(
        f"{root} holds neither tokens ({', '.join(TOKEN_ENDINGS)}) nor text ({', '.join(TEXT_ENDINGS)}). Unpack or "
        "rename it; for other formats, use --workload."
    )


def _opened(path: Path) -> Tokens:
    if not (size := path.stat().st_size):
        raise DataError(f"{path} is empty. Write it again, or remove it.")
    if path.suffix.lower() in TEXT_ENDINGS:
        return Tokens(path, "text as bytes", np.dtype("u1"), size)
    with path.open("rb") as file:
        start = file.read(SAMPLED_TOKENS)
    if path.suffix.lower() == ".npy" or start.startswith(b"\x93NUMPY"):
        return _from_npy(path)
    if size >= 1024 and (name := LLM_C_TYPES.get(int.from_bytes(start[:4], "little"))):
        dtype, length = np.dtype(name), int.from_bytes(start[8:12], "little")
        if size != 1024 + length * dtype.itemsize:
            raise DataError(f"By its header, {path} has {length:,} tokens, which is not its size. Get it again.")
        return Tokens(path, f"llm.c's {dtype}", dtype, length, 1024)
    dtype = _type_of(path, start, size)
    return Tokens(path, f"raw {dtype}", dtype, size // dtype.itemsize)


def _type_of(path: Path, start: bytes, size: int) -> np.dtype[Any]:
    """A raw file does not say. Ids are small, so the upper bytes of a wider type are zero, or nearly."""
    if start.startswith((b"PK\x03\x04", b"\x1f\x8b\x08", b"\x80\x02\x8a", b"\x80\x04\x95", b"\x80\x05\x95")):
        raise DataError(f"{path} is an archive or a pickle, and no raw tokens. Save the ids as .npy.")
    for dtype in map(np.dtype, ("<i8", "<i4")):
        if size % dtype.itemsize:
            continue
        values = np.frombuffer(start, dtype)
        ids = values[(values < LOWEST_MASK) | (values >= 0)]  # a mask's -100 is refused later, by its value
        # Pairs of uint16 from a vocabulary of a few symbols are small too.
        is_pairs = (ids >> 16).any() and (ids & 0xFFFF).max() < 256
        if not (ids // LARGEST_ID).any() and not is_pairs:
            return dtype
    # Ids that need a second byte use all values of the first.
    if (max(start) < 128 and any(start[1::2])) or all(byte >= 32 or byte in b"\t\n\r\f" for byte in start):
        raise DataError(
            f"{path} may hold one byte for each token, or uint16. For bytes, give it the ending .txt; else save it "
            "as .npy."
        )
    if size % 2:
        raise DataError(f"{path} has an odd number of bytes, so it holds no uint16. Get it again, or save it as .npy.")
    return np.dtype("<u2")


def _from_npy(path: Path) -> Tokens:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise DataError(f"Cannot read {path}: {first_line(error)}. Save one array of whole numbers.") from error
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not (array.flags.c_contiguous and array.size):
        raise DataError(
            f"{path} holds {array.dtype} of the shape {array.shape}. Save token ids as whole numbers, in one row or "
            "several, and not in Fortran order."
        )
    return Tokens(path, f"{array.dtype.name} in .npy", array.dtype, array.size, array.offset)


def _tokenized(paths: Sequence[Path], name: str) -> list[Tokens]:
    if sum(path.stat().st_size for path in paths) > MOST_TEXT_BYTES:
        raise DataError(
            f"--tokenizer takes at most {MOST_TEXT_BYTES >> 20} MiB of text. Save the tokens as .npy first."
        )
    tokenizer, files = find_tokenizer(name), []
    for path in paths:
        try:
            text = path.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise DataError(f"{path} is not UTF-8. Save it as that.") from error
        ids = np.array(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], np.int32)
        files.append(Tokens(path, f"text by {name}", ids.dtype, len(ids), values=ids))
        note_progress()
    return files
