"""`autograd-clinic data`: have CIFAR-10 on disk before the first lesson asks for it."""

import shutil
import sys
from pathlib import Path

from autograd_clinic.cli.errors import CommandError


def run() -> list[Path]:
    """Find or download CIFAR-10, read it as a lesson would, and say where it is. Returns its files."""
    from autograd_clinic.data import DataError
    from autograd_clinic.data.folders import place_of
    from autograd_clinic.data.load import obtain
    from autograd_clinic.data.read import read_copy

    try:
        files = obtain()
        data = read_copy(files)
    except DataError as error:
        raise CommandError(str(error).replace("root= or ", "")) from error  # a command has no root=
    print(f"CIFAR-10 is ready in {place_of(files)}")
    print(f"It holds {len(data.train):,} training and {len(data.test):,} test images.")
    return files


def copy_to(folder: Path) -> None:
    """Put a copy under `folder`, for `start.py pack`. It comes into view only when it is whole."""
    from autograd_clinic.data.load import find_on_disk

    if find_on_disk(folder):
        return
    files = run()
    draft = folder / ".cifar-10-copy"
    draft.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copyfile(file, draft / file.name)
    if not find_on_disk(draft):
        shutil.rmtree(draft)
        raise CommandError(f"{files[0]} would not be found by that name. Call it cifar-10-python.tar.gz.")
    draft.replace(folder / "cifar-10")


if __name__ == "__main__":
    try:
        copy_to(Path(sys.argv[1]))
    except (CommandError, OSError) as error:
        sys.exit(str(error))
