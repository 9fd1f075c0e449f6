"""The order of attempts: a copy on disk, then a download, then the stand-in."""

from pathlib import Path

from .dataset import Cifar10
from .download import download
from .errors import DataError, DownloadError
from .find import find_copy
from .folders import Root, download_folder, named_folder, search_folders
from .read import read_copy
from .stand_in import generate

_AHEAD_OF_TIME = "The command `autograd-clinic data` fetches it ahead of time."


def load_cifar10(root: Root = None) -> Cifar10:
    """Load CIFAR-10 into memory, downloading it if there is no copy on disk.

    `root` is a folder that holds the data or should receive it, or a `.tar.gz` archive. It defaults to
    `CLINIC_DATA`; without either, `./data`, the repository's `data/` and a per-user cache are searched.

    When there is no data to be had, a call without `root` returns a generated stand-in, whose `source`
    is "generated", and a call with `root` raises `DataError`. A damaged copy always raises.
    """
    try:
        return read_copy(obtain(root))
    except DownloadError as error:
        if root is not None:
            raise
        where = "in the folder that CLINIC_DATA names" if named_folder(None) else "on disk"
        note = f"There is no copy of CIFAR-10 {where}. {error.advice} {_AHEAD_OF_TIME}"
    return generate(note)


def find_on_disk(root: Root = None) -> list[Path] | None:
    """The files of the first copy in the places that are searched. Nothing is downloaded."""
    return next(filter(None, map(find_copy, search_folders(root))), None)


def obtain(root: Root = None) -> list[Path]:
    """The files of a copy on disk, after downloading one if need be."""
    if files := find_on_disk(root):
        return files
    folder = download_folder(root)
    if folder.name.endswith((".tar.gz", ".tgz", ".tar")) and not folder.is_dir():
        raise DataError(f"The archive {folder} does not exist. Check the path, or name a folder instead.")
    return download(folder)
