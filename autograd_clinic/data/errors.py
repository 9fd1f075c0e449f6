"""What can go wrong between asking for CIFAR-10 and having it."""


class DataError(OSError):
    """The data is missing, incomplete or damaged. The message names the path and the remedy."""


class DownloadError(DataError):
    """There is no copy on disk, and none could be fetched."""

    advice = ""  # the cause and the remedy without the path, fit for a notebook that will be shared


def not_downloaded(folder: object, advice: str) -> DownloadError:
    error = DownloadError(f"There is no CIFAR-10 in {folder}. {advice}")
    error.advice = advice
    return error


def damaged(path: object, cause: object) -> DataError:
    return DataError(
        f"Cannot read CIFAR-10 from {path}: {cause}. Replace it with a good copy, move the whole set away "
        "so that a fresh one is downloaded, or name another folder with root= or CLINIC_DATA."
    )
