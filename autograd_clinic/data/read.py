"""Turning CIFAR-10's files into tensors."""

import gzip
import io
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np
import torch

from .dataset import CLASSES, Cifar10, Split
from .decoded import Part, remembered
from .errors import DataError, damaged
from .find import BINARY, PARQUET, PYTHON
from .unpickle import unpickle_batch

PIXELS = 3 * 32 * 32
FULL_BATCH = 10_000


def read_copy(files: list[Path]) -> Cifar10:
    """Read one archive, or the files of one layout in their order."""
    parts = _read_archive(files[0]) if len(files) == 1 else {str(file): _read_file(file) for file in files}
    sizes = {where: len(labels) for where, (_, labels) in parts.items()}
    # A small extract is welcome, but one short batch among full ones has been cut off.
    shortest = min(sizes, key=sizes.__getitem__)
    if len(parts) == len(PYTHON) and sizes[shortest] < FULL_BATCH == max(sizes.values()):
        raise damaged(shortest, f"it holds {sizes[shortest]:,} images instead of {FULL_BATCH:,}")
    *train, test = parts.values()
    return Cifar10(_join(train), _join([test]))


def _read_file(path: Path) -> Part:
    with _blame(path):
        return _parse(path.name.lower(), path.read_bytes())


def _read_archive(path: Path) -> dict[str, Part]:
    """Stream through the archive in memory. Nothing is unpacked to disk."""
    if path.name.lower() in PYTHON + BINARY + PARQUET:
        raise DataError(f"{path} is only one file of CIFAR-10. Name the folder that holds it instead.")
    parts = {}
    with _blame(path), path.open("rb") as file:
        for member, content in _members(file):
            if (name := PurePosixPath(member).name.lower()) in PYTHON + BINARY:
                with _blame(f"{path} ({name})"):
                    parts[name] = _parse(name, content.read())
    layout = max(PYTHON, BINARY, key=lambda names: len(parts.keys() & names))
    if missing := [name for name in layout if name not in parts]:
        raise damaged(path, f"the archive lacks {', '.join(missing)}")
    return {f"{path} ({name})": parts[name] for name in layout}


def _members(file: io.BufferedReader) -> Iterator[tuple[str, IO[bytes]]]:
    _refuse_placeholder(start := file.peek(512))
    if start.startswith(b"PK") and zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as zipped:
            yield from ((one.filename, zipped.open(one)) for one in zipped.infolist() if not one.is_dir())
        return
    compressed = start.startswith(b"\x1f\x8b")
    if not compressed and start[257:262] != b"ustar":
        raise ValueError("it is not a tar archive, plain or gzipped, nor a whole zip")
    stream = gzip.GzipFile(fileobj=file) if compressed else file
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            if member.isfile() and (content := archive.extractfile(member)):
                yield member.name, content
    while stream.read(2**20):  # gzip compares its checksum only at the very end
        pass


def _refuse_placeholder(start: bytes) -> None:
    """Recognise, by its first bytes, what a failed download leaves under the right name."""
    if not start:
        raise ValueError("the file is empty")
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is only a Git LFS pointer, which `git lfs pull` turns into the data")
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise ValueError("it is a web page that was saved in place of the data")


def _parse(name: str, content: bytes) -> Part:
    _refuse_placeholder(content[:512])
    if name in BINARY:
        pixels, labels = _parse_binary(content)
    elif name in PARQUET:
        pixels, labels = remembered(content, _parse_parquet)
    else:
        pixels, labels = unpickle_batch(content)
    if pixels.dtype != np.uint8 or pixels.shape[1:] != (PIXELS,):
        raise ValueError(f"its pixels are {pixels.dtype} of shape {pixels.shape}, not uint8 of (N, {PIXELS})")
    if len(pixels) == 0:
        raise ValueError("it holds no images")
    if labels.shape != (len(pixels),):
        raise ValueError(f"it has {len(pixels):,} images but labels of shape {labels.shape}")
    if labels.dtype.kind not in "iu" or labels.min() < 0 or labels.max() >= len(CLASSES):
        raise ValueError("its labels are not all whole numbers from 0 to 9")
    return pixels, labels.astype(np.int64)


def _parse_binary(content: bytes) -> Part:
    if len(content) % (1 + PIXELS):
        raise ValueError(f"its {len(content):,} bytes are not a whole number of {1 + PIXELS:,}-byte records")
    records = np.frombuffer(content, np.uint8).reshape(-1, 1 + PIXELS)
    return records[:, 1:], records[:, 0]


def _parse_parquet(content: bytes) -> Part:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content)).read(use_threads=False)
    if not {"img", "label"} <= set(table.column_names):
        raise ValueError(f"its columns are {table.column_names}, not 'img' and 'label'")
    pixels = np.empty((len(table), 3, 32, 32), np.uint8)
    for row, cell in enumerate(table["img"]):
        try:
            pixels[row] = _decode(cell["bytes"].as_py())
        except (OSError, SyntaxError, TypeError, KeyError, ValueError) as error:
            cause = error if isinstance(error, ValueError) else "it holds no intact encoded image"
            raise ValueError(f"in row {row}, {cause}") from error
    return pixels.reshape(-1, PIXELS), np.array(table["label"].to_pylist())


def _decode(encoded: bytes) -> np.ndarray:
    from PIL import Image

    formats = ["PNG", "JPEG", "BMP", "WEBP"]
    Image.open(io.BytesIO(encoded), formats=formats).verify()  # decoding alone skips a PNG's checksums
    image = Image.open(io.BytesIO(encoded), formats=formats)
    if image.size != (32, 32):
        raise ValueError(f"the image is {image.width} x {image.height}, not 32 x 32")
    return np.asarray(image.convert("RGB")).transpose(2, 0, 1)


def _join(parts: list[Part]) -> Split:
    pixels, labels = (torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*parts, strict=True))
    return Split(pixels.contiguous().view(-1, 3, 32, 32), labels)


@contextmanager
def _blame(where: object) -> Iterator[None]:
    """Damage can make a decoder raise almost anything. Report it all in one way, with the path."""
    try:
        yield
    except (DataError, ImportError):
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise damaged(where, cause.rstrip(".")) from error
